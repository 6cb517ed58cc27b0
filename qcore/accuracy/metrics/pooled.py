"""Metrics that count what was lost, of things of which each sample holds another number."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from qcore.pipeline.metric import Metric


@dataclass
class Pooled(Metric):
    """The error is a share of the things in all samples together, so a sample with few of them counts little."""

    #: By sample: how much was lost, and of how much.
    _amounts: dict[int, tuple[float, float]] = field(default_factory=dict, init=False, repr=False)

    # Things are lost where noise crosses a threshold, so their number grows with its amplitude.
    power = 2.0

    def count(self, sample: int, lost: float, total: float) -> None:
        self._amounts[sample] = lost, total
        if total:
            self.errors[sample] = lost / total

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._amounts |= other._amounts

    @property
    def lost(self) -> float:
        return sum(lost for lost, _ in self._amounts.values())

    @property
    def total(self) -> float:
        return sum(total for _, total in self._amounts.values())

    @property
    def mean(self) -> float:
        if math.inf in self.errors.values():  # an output of another shape
            return 1.0
        return self.lost / self.total if self.total else 0.0

    @property
    def chance(self) -> float:
        return 1.0

    @property
    def uncertainty(self) -> float:
        """That of a ratio estimator."""
        if not self.total:
            return 0.0
        share = self.lost / self.total
        return math.hypot(*(lost - share * total for lost, total in self._amounts.values())) / self.total

    def flip_residuals(self, expected: Tensor, given: Tensor, own_total: float) -> Tensor:
        """For choices among the classes of the last axis, from their log probabilities.

        The choices that flip are about sqrt(doubt * divergence), where the doubt is the sum of p(1 - p).
        """
        probabilities = expected.detach().exp()
        doubt = float((probabilities * (1 - probabilities)).sum())
        total = self.total / len(self._amounts) if self.total else max(own_total, 1)
        return ((given / 2).exp() - (expected / 2).exp()) * math.sqrt(max(doubt, 1) / self.tolerance) / total
