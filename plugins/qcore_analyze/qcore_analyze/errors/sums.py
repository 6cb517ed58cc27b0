"""The mathematics: running sums that describe a tensor."""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: From this size a value is a mask's "lowest float", and not data.
_MASK = 1e18
BINS = 96


def decibels(share: float) -> float | None:
    """The SQNR of a noise that is this share of its signal, within ±200 dB; None where there is no noise."""
    return round(min(max(-10 * math.log10(share), -200), 200), 2) if share > 0 else None


class Distribution:
    """Ranges from a first look at every batch, and a histogram from a second."""

    def __init__(self) -> None:
        #: For each channel; as one, where their number varies.
        self.lows = self.highs = torch.empty(0)
        self.counts = torch.zeros(BINS, dtype=torch.float64)
        self._clipped = 0

    def widen(self, values: Tensor, axis: int) -> None:
        if not values.numel():
            return
        if not all(abs(float(bound)) < _MASK for bound in values.aminmax()):
            values = values.where(values.abs() < _MASK, 0)
        values = torch.atleast_1d(values).movedim(axis, 0).unsqueeze(-1)
        others = list(range(1, values.ndim))
        lows, highs = values.amin(others).float().cpu(), values.amax(others).float().cpu()
        if self.lows.shape == lows.shape:
            lows, highs = torch.minimum(lows, self.lows), torch.maximum(highs, self.highs)
        elif self.lows.numel():
            lows, highs = torch.cat([lows, self.lows]).amin(0, True), torch.cat([highs, self.highs]).amax(0, True)
        self.lows, self.highs = lows, highs

    @property
    def range(self) -> tuple[float, float]:
        return (float(self.lows.min()), float(self.highs.max())) if self.lows.numel() else (0.0, 0.0)

    @property
    def span(self) -> tuple[float, float]:
        """What the bins cover."""
        low, high = self.range
        return (low, high) if high > low else (low - max(abs(low), 1) / 2, high + max(abs(low), 1) / 2)

    def count(self, values: Tensor, limits: tuple[float, float] | None) -> None:
        """What lies beyond the `limits` counts as clipped."""
        self.counts += values.float().histc(BINS, *self.span).cpu()
        if limits and limits[0] > self.range[0]:
            self._clipped += int(((values < limits[0]) & (values > -_MASK)).count_nonzero())
        if limits and limits[1] < self.range[1]:
            self._clipped += int((values > limits[1]).count_nonzero())

    @property
    def clipped(self) -> float:
        return min(self._clipped / max(float(self.counts.sum()), 1), 1.0)

    @property
    def spread(self) -> float | None:
        """The largest channel's peak over the median one's. Channels that are always zero do not count."""
        peaks = torch.maximum(-self.lows, self.highs)
        return float(peaks.max() / peaks[peaks > 0].median()) if peaks.any() else None
