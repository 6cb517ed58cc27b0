"""A histogram that grows with its data, and is the same for any order and size of batches."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

#: On each side of zero.
BINS = 4096
#: A sample with more elements is counted on an even spread of about this many, and its two extremes.
_SPREAD = 8192
#: Fewer values than this are quicker to count one by one than by a walk over all bins.
_FEW = 64
#: Past this size a value is a mask, not data.
MASK = 1e18


def finite_extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and greatest value, masks aside. NaN is an error, as it would make any range meaningless."""
    low, high = (float(bound) for bound in in_memory_order(tensor).aminmax()) if tensor.numel() else (0.0, 0.0)
    if math.isnan(low):
        raise FloatingPointError
    return (low, high) if max(-low, high) < MASK else finite_extremes(tensor[tensor.abs() < MASK])


def in_memory_order(tensor: Tensor) -> Tensor:
    """One row for each sample, without copying a channels-last tensor."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    return tensor.permute(0, *sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)).flatten(1)


def _stride(length: int) -> int:
    """A step that shares no factor with the length, and so visits every channel, row and column."""
    stride = max(length // _SPREAD, 1)
    while math.gcd(stride, length) > 1:
        stride += 1
    return stride


class Histogram:
    """Bins have a power of two as their width and an edge at zero, so that widening only ever adds neighbours."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self.width = 2.0**-100
        self.counts = torch.zeros(2 * BINS, dtype=torch.float64)
        #: Exact zeros, which every grid holds and no bin does.
        self.zeros = 0.0

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        rows = in_memory_order(tensor.detach())
        stride = _stride(rows.shape[1])
        if stride == 1:
            self._cover(*finite_extremes(rows))
            self._count(rows, 1)
            return
        extremes = torch.cat([rows.amin(1), rows.amax(1)])
        ends = extremes.tolist()
        is_plain = all(abs(end) < MASK for end in ends)
        self._cover(*((min(ends), max(ends)) if is_plain else finite_extremes(rows)))
        self._count(rows[:, ::stride], stride)
        self._count(extremes, 1)

    def merge(self, other: Histogram) -> None:
        self._cover(other.low, other.high)
        self.counts += _widened(other.counts, self.width / other.width)
        self.zeros += other.zeros

    def centres(self) -> Tensor:
        return ((torch.arange(-BINS, BINS, dtype=torch.float64) + 0.5) * self.width).clamp(self.low, self.high)

    def _cover(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        if peak := max(-self.low, self.high):
            width = max(self.width, 2.0 ** math.frexp(peak)[1] / BINS)
            self.counts, self.width = _widened(self.counts, width / self.width), width

    def _count(self, values: Tensor, weight: int) -> None:
        """In NumPy, whose calls cost a tenth of torch's: there are hundreds for each feed, on few values each."""
        steps = values.float().cpu().numpy().flatten()
        zeros = int(np.count_nonzero(steps == 0))
        # Masks land in one spare bin at each end.
        steps = steps.clip(-(BINS + 1) * self.width, BINS * self.width) / self.width
        bins = np.floor(steps, out=steps).astype(np.intp) + BINS
        counts = self.counts.numpy()
        if len(bins) < _FEW:
            np.add.at(counts, bins[(bins >= 0) & (bins < 2 * BINS)], weight)
        else:
            counts += np.bincount(bins + 1, minlength=2 * BINS + 2)[1:-1] * float(weight)
        counts[BINS] -= zeros * weight
        self.zeros += zeros * weight


def _widened(counts: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return counts
    merged = counts.reshape(-1, int(min(factor, BINS))).sum(1)
    return torch.nn.functional.pad(merged, [BINS - len(merged) // 2] * 2)
