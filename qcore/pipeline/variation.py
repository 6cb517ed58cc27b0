"""How much a value varies between samples. The rest of it is an offset, which a constant would give as well."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

#: A value whose variation is this far below its energy is a constant, but for the rounding of float32.
CONSTANT = 1e-11
#: A larger sample gets a mean for each channel in place of one for each element, to bound the memory.
_MOST_MEANS = 1 << 21
#: A single sample with this many elements shows its offset as their mean.
_ENOUGH_ELEMENTS = 16


class _Moments(NamedTuple):
    """For each element, of the values that it has had. Along an axis that is pooled, the length is 1."""

    values: int
    mean: Tensor
    #: The sum of the squared distances from the mean.
    squares: Tensor

    def pooled(self, axes: list[int]) -> _Moments:
        if not axes:
            return self
        mean = self.mean.mean(axes, keepdim=True)
        squares = (self.squares + self.values * (self.mean - mean).square()).sum(axes, keepdim=True)
        return _Moments(self.values * self.mean.numel() // mean.numel(), mean, squares)

    def flat(self) -> _Moments:
        return _Moments(self.values, self.mean.flatten(), self.squares.flatten()).pooled([0])

    def joined(self, other: _Moments) -> tuple[_Moments, float]:
        """The moments of both (Chan et al. 1979), and what `other` adds to the squares.

        An axis whose length differs is pooled.
        """
        if self.mean.ndim != other.mean.ndim:
            return self.flat().joined(other.flat())
        axes = [axis for axis, length in enumerate(self.mean.shape) if length != other.mean.shape[axis]]
        first, second = self.pooled(axes), other.pooled(axes)
        values, shift = first.values + second.values, second.mean - first.mean
        added = second.squares + shift.square() * (first.values * second.values / values)
        mean = first.mean + shift * (second.values / values)
        return _Moments(values, mean, first.squares + added), float(added.sum())


def standard_error_db(sums: Tensor, products: Tensor) -> float:
    """Of a ratio of signal to noise, from the `sums` of the two over the samples, and those of their `products`."""
    if not sums.all():
        return 0.0
    slope = torch.tensor([1.0, -1.0], dtype=torch.float64) / sums
    return 10 / math.log(10) * math.sqrt(max(float(slope @ products @ slope), 0))


class Variation:
    """The energy of the samples so far around their mean, which is taken for each element."""

    def __init__(self) -> None:
        self._moments: _Moments | None = None
        #: Of what each sample after the first has added to the energy, and of its noise.
        self._sums = torch.zeros(2, dtype=torch.float64)
        self._products = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, sample: Tensor, noise: float) -> None:
        """Take in one sample, and the energy of its error."""
        if not sample.numel():
            return
        sample = torch.atleast_1d(sample)
        moments = _Moments(1, sample, torch.zeros_like(sample))
        if sample.numel() > _MOST_MEANS:  # tokens come before their channels, and pixels after
            moments = moments.pooled([1] if sample.ndim == 3 else list(range(2, sample.ndim)))
        if self._moments is None:
            self._moments = moments._replace(mean=moments.mean.clone())  # a runtime may write to its output again
            return
        self._moments, added = self._moments.joined(moments)
        pair = torch.tensor([added, noise], dtype=torch.float64)
        self._sums, self._products = self._sums + pair, self._products + pair.outer(pair)

    def merge(self, other: Variation) -> None:
        if self._moments is None or other._moments is None:
            self._moments = self._moments or other._moments
        else:
            self._moments = self._moments.joined(other._moments)[0]
        self._sums, self._products = self._sums + other._sums, self._products + other._products

    @property
    def energy(self) -> float:
        """An unbiased estimate, summed over the samples. It is 0 where no offset can be told."""
        moments = self._moments
        if moments and moments.values == 1 and moments.mean.numel() >= _ENOUGH_ELEMENTS:
            moments = moments.flat()
        if moments is None or moments.values == 1:
            return 0.0
        return float(moments.squares.sum()) * moments.values / (moments.values - 1)

    def by_slice(self, axis: int) -> Tensor | None:
        """The energy of each slice along an axis, or None if that is pooled."""
        moments = self._moments
        if moments is None or moments.values == 1 or axis >= moments.mean.ndim or moments.mean.shape[axis] == 1:
            return None
        squares = moments.squares.movedim(axis, 0)[..., None].flatten(1).sum(1).double()
        return squares * moments.values / (moments.values - 1)

    @property
    def uncertainty_db(self) -> float:
        """The standard error of the ratio of `energy` to the noise."""
        return standard_error_db(self._sums, self._products)
