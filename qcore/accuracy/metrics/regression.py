"""The metric for quantities that a model estimates."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.sources import has_offset, source_of
from qcore.pipeline.metric import Claim, Example, Metric
from qcore.pipeline.requirement import FEWEST_CHECKED
from qcore.pipeline.variation import CONSTANT, Variation

_NAME = re.compile("forecast|regress", re.IGNORECASE)


@dataclass
class Regression(Metric):
    """R² against the float model's estimates: the share of their variance over the samples that is kept.

    Targets lie along the last axis, and each counts alike, whatever its unit. Those that never vary are left out.
    """

    #: The largest mean of one minus R².
    tolerance: float = 0.01
    _variation: Variation = field(default_factory=Variation, init=False, repr=False)
    #: For each target, the sums of its squared values and of its squared errors. One, once their number has varied.
    _sums: Tensor | None = field(default=None, init=False, repr=False)
    _samples: int = field(default=0, init=False, repr=False)
    _values: int = field(default=0, init=False, repr=False)

    title = "R²"
    leniency = 10.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            source = source_of(example.graph, name)
            is_linear = source is not None and source.kind in ("Gemm", "MatMul")
            if _NAME.search(name) and sample.ndim <= 3:
                yield Claim(name, 0.65)
            elif is_linear and sample.ndim <= 3 and (sample.shape[-1] == 1 or has_offset(sample)):
                yield Claim(name, 0.2)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        if reference.shape != found.shape:
            self.errors[sample] = math.inf
        elif reference.numel():
            known = reference.isfinite()
            reference, found = (_rows(side.float().where(known, 0)) for side in (reference, found))
            squares = torch.stack([reference, found - reference]).double().square().sum(1)
            self._variation.add(reference, float(squares[1].sum()))
            self._add_sums(squares)
            self._samples += 1
            self._values += reference.numel()

    def _add_sums(self, sums: Tensor) -> None:
        if self._sums is None:
            self._sums = sums
        elif self._sums.shape == sums.shape:
            self._sums = self._sums + sums
        else:
            self._sums = self._sums.sum(1, keepdim=True) + sums.sum(1, keepdim=True)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._variation.merge(other._variation)
        self._samples += other._samples
        self._values += other._values
        if other._sums is not None:
            self._add_sums(other._sums)

    def _by_target(self) -> tuple[Tensor, Tensor]:
        """The energy of each target's variation, which is 0 if it has none; and that of its error."""
        if self._sums is None:
            return torch.zeros(1), torch.zeros(1)
        variation, sums = self._variation.by_slice(1), self._sums
        if variation is None or self._samples < FEWEST_CHECKED:  # a few samples cannot show each target's spread
            variation, sums = sums.new_tensor([self._variation.energy]), sums.sum(1, keepdim=True)
        return variation.where(variation > sums[0] * CONSTANT, 0), sums[1]

    @property
    def suffices(self) -> bool:
        """A target that never varies has no R², and only the floor on SQNR judges it."""
        return self._samples > 1 and bool(self._by_target()[0].all())

    @property
    def chance(self) -> float:
        return 1.0

    @property
    def mean(self) -> float:
        variation, noise = self._by_target()
        if self.errors or not noise.isfinite().all():
            return math.inf
        return float((noise / variation)[variation > 0].mean()) if variation.any() else 0.0

    @property
    def uncertainty(self) -> float:
        return self.mean * self._variation.uncertainty_db * math.log(10) / 10 if math.isfinite(self.mean) else 0.0

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """In units of each target's spread on the samples so far."""
        variation = self._by_target()[0].to(reference)
        if not variation.all():
            return super().residuals(reference, found)
        return _rows(found - reference) / (variation * len(variation) / self._samples).sqrt()

    def show(self, error: float) -> str:
        return f"{1 - error:.4f}" if error < 10 else f"{1 - error:.3g}"

    def _root_mean_square(self) -> float:
        return math.sqrt(float(self._by_target()[1].sum()) / max(self._values, 1))

    def describe(self) -> str:
        if self.mean == math.inf:
            return "R² cannot be computed"
        fit = super().describe() if self._by_target()[0].any() else "nothing varies to give an R²"
        return f"RMS error {self._root_mean_square():.3g}, {fit}"

    def figures(self) -> dict[str, float]:
        figures = {"r2": round(1 - self.mean, 6), "rms_error": self._root_mean_square()}
        return figures if math.isfinite(self.mean) and self._by_target()[0].any() else {}


def _rows(sample: Tensor) -> Tensor:
    return sample.reshape(-1, sample.shape[-1] if sample.ndim else 1)
