"""Four ways to choose the range of an activation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.calibration.histogram import Histogram, finite_extremes
from qcore.errors import InputError
from qcore.quant.quantizer import fake_quantize, span
from qcore.quant.spec import QuantSpec

#: The factors that are tried on an end of the whole range, and then on the best so far.
_COARSE, _FINE = 2 ** -torch.arange(0, 6, 0.25), 2 ** torch.arange(0.2, -0.21, -0.04)


@dataclass
class MinMax:
    """Everything that was seen."""

    low: float = field(default=0.0, init=False)
    high: float = field(default=0.0, init=False)

    def observe(self, tensor: Tensor) -> None:
        low, high = finite_extremes(tensor.detach())
        self.low, self.high = min(self.low, low), max(self.high, high)

    def merge(self, other: Self) -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def range(self, spec: QuantSpec) -> tuple[float, float]:
        return self.low, self.high


@dataclass
class _Counting:
    histogram: Histogram = field(default_factory=Histogram, init=False, repr=False)

    def observe(self, tensor: Tensor) -> None:
        self.histogram.add(tensor)

    def merge(self, other: Self) -> None:
        self.histogram.merge(other.histogram)

    def range(self, spec: QuantSpec) -> tuple[float, float]:
        """Shrink one end and then the other, twice over, to where `loss` is least."""
        values, counts = self._used_bins()
        ends = torch.tensor([self.histogram.low, self.histogram.high])
        if not len(values):
            return self.histogram.low, self.histogram.high
        together = spec.symmetric or not ends.all()
        moves = [slice(2)] if together else [1, 0, 1]
        best = ends
        for moving in moves:
            for factors in (_COARSE, _FINE):
                centre = ends if factors is _COARSE else best
                candidates = best.repeat(len(factors), 1)
                candidates[:, moving] = (factors[:, None] * centre).clamp(*ends)[:, moving]
                grid = spec.format.fit(spec, candidates[:, :1], candidates[:, 1:])
                best = candidates[self.loss(spec, values, counts, *grid).argmin()]
        return float(best[0]), float(best[1])

    def losses(self, spec: QuantSpec, ranges: Sequence[tuple[float, float]]) -> list[float]:
        low, high = torch.tensor(ranges).split(1, 1)
        return self.loss(spec, *self._used_bins(), *spec.format.fit(spec, low, high)).tolist()

    def _used_bins(self) -> tuple[Tensor, Tensor]:
        used = self.histogram.counts > 0
        return self.histogram.centres()[used].float(), self.histogram.counts[used].float()

    def loss(self, spec: QuantSpec, values: Tensor, counts: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """For each candidate grid, one to a row, how badly it serves the bins."""
        raise NotImplementedError


@dataclass
class Percentile(_Counting):
    """The range that leaves out a small share of the values at each end."""

    #: The share of the values, in percent, that lie within each end.
    percentile: float = 99.999

    def __post_init__(self) -> None:
        if not 50 < self.percentile <= 100:
            raise InputError(f"the percentile must be above 50 and at most 100, not {self.percentile}")

    def range(self, spec: QuantSpec) -> tuple[float, float]:
        histogram = self.histogram
        spare = (float(histogram.counts.sum()) + histogram.zeros) * (1 - self.percentile / 100)
        half = len(histogram.counts) // 2
        below, above = histogram.counts[:half], histogram.counts[half:].flip(0)
        low, high = (int((tail.cumsum(0) > spare).sum()) * histogram.width for tail in (below, above))
        return max(-low, histogram.low), min(high, histogram.high)


@dataclass
class MeanSquaredError(_Counting):
    """The range with the least squared error, from rounding and from clipping."""

    def loss(self, spec: QuantSpec, values: Tensor, counts: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        inside = values.clamp(*span(spec, scale, zero_point))
        clipped = (values - inside).square()
        if spec.format.uniform:  # the mean for an even spread: bins are too coarse to round one by one
            rounded = torch.minimum(scale.square() / 12, values.square())
        else:
            rounded = (fake_quantize(spec, inside, scale, zero_point) - inside).square()
        return (clipped + rounded) @ counts


@dataclass
class KullbackLeibler(_Counting):
    """The range under which the coded distribution diverges least from the clipped one (Migacz 2017)."""

    def loss(self, spec: QuantSpec, values: Tensor, counts: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        codes = spec.format.encode(spec, values, scale, zero_point)
        inside = values == values.clamp(*span(spec, scale, zero_point))
        kept = counts * inside
        # The reference piles what is clipped onto the last bins inside; the coded one spreads each code's share evenly.
        positions = torch.arange(len(values)).expand_as(codes)
        first, last = inside.int().argmax(1, keepdim=True), inside.cumsum(1).argmax(1, keepdim=True)
        reference = torch.zeros_like(kept).scatter_add_(1, positions.clamp(first, last), counts.expand_as(kept))
        cells = (codes.diff(prepend=codes[:, :1]) != 0).cumsum(1)
        mass, bins = (
            torch.zeros_like(kept).scatter_add_(1, cells, part).gather(1, cells) for part in (kept, inside.float())
        )
        coded = mass / bins.clamp(min=1) / kept.sum(1, keepdim=True)
        reference /= counts.sum()
        divergence = torch.where(reference > 0, reference * (reference / coded).log(), 0).sum(1)
        # With fewer bins than codes, or most values outside, both sides are trivially alike.
        sound = (kept.sum(1) >= 0.9 * counts.sum()) & (scale[:, 0] >= self.histogram.width * spec.format.uniform)
        return divergence.nan_to_num(torch.inf).where(sound, torch.inf)
