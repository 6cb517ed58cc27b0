"""The metric for scores of labels that do not exclude each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.sources import source_of
from qcore.errors import InputError
from qcore.pipeline.metric import Claim, Example, Metric

#: No threshold is set this near to 0 or 1, so scores beyond it count as this.
_SURE = 0.01
#: Labels below this on both sides are left out of the mean, which hundreds of absent ones would dilute.
_POSSIBLE = 0.05


@dataclass
class MultiLabel(Metric):
    """The labels that stay above a threshold, and the KL divergence of each possible label's yes or no.

    It takes probabilities, or logits if any value lies outside 0 to 1. The floor on SQNR always holds as well.
    """

    #: The largest mean divergence of a label, in nats.
    tolerance: float = 0.02
    #: The probability from which the summary counts a label.
    threshold: float = 0.5
    _are_logits: bool = field(default=False, init=False, repr=False)
    _counts: Counter[str] = field(default_factory=Counter, init=False, repr=False)

    title = "KL divergence"
    leniency = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.threshold < 1:
            raise InputError(f"the threshold must lie between 0 and 1, not {self.threshold}")

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            source = source_of(example.graph, name)
            if source and source.kind == "Sigmoid" and sample.ndim == 2 and len(sample) == 1:
                yield Claim(name, 0.25)

    @property
    def suffices(self) -> bool:
        """A few dozen samples rarely hold a close call for each label."""
        return False

    def _probabilities(self, reference: Tensor, found: Tensor) -> Tensor:
        self._are_logits |= bool(((reference < 0) | (reference > 1)).any())
        both = torch.stack([reference, found]).float()
        return both.sigmoid() if self._are_logits else both

    def error(self, reference: Tensor, found: Tensor) -> float:
        wanted, there = self._probabilities(reference, found) > self.threshold
        self._counts.update(
            wanted=int(wanted.sum()), kept=int((wanted & there).sum()), new=int((there & ~wanted).sum())
        )
        return max(float(self.loss(reference, found)), 0.0)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._counts += other._counts

    def _outcomes(self, reference: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        """On each side, the probabilities of yes and of no, over the number of possible labels."""
        both = self._probabilities(reference, found).flatten(1)
        possible = both[:, ~(both < _POSSIBLE).all(0)].clamp(_SURE, 1 - _SURE)
        expected, given = torch.cat([possible, 1 - possible], 1) / max(possible.shape[1], 1)
        return expected, given

    def loss(self, reference: Tensor, found: Tensor) -> Tensor:
        expected, given = self._outcomes(reference, found)
        return (expected * (expected / given).log()).sum()

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """Near zero, the divergence is twice the squared distance between the roots of the probabilities."""
        expected, given = self._outcomes(reference, found)
        return (2 * given).sqrt() - (2 * expected).sqrt()

    def describe(self) -> str:
        counts = self._counts
        if not (counts["wanted"] or counts["new"]):
            return f"no label reaches {self.threshold:g}, {super().describe()}"
        return f"{counts['kept']:,} of {counts['wanted']:,} labels kept, {counts['new']:,} new, {super().describe()}"
