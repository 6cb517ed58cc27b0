"""The noise that a group's roundings put into the model's outputs, as a function of its factors, and its minimum.

A rounding errs by a twelfth of its step squared. The step follows the widest channel, and a channel that is enlarged
passes less of that error on. So each rounding costs (largest range)² × Σ sensitivity / factor².
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qcore_equalize.labels import PINNED

#: A norm of this order stands in for the largest range. It is smooth, and leaves room above the channels that matter
#: little, whose peaks on other data are not known.
_ORDER = 8
#: The most that a channel is scaled either way. The ratio of two factors then fits a constant of 8 bits.
_FURTHEST = 255**0.5
_ITERATIONS = 64
_TINY = 1e-200


@dataclass(frozen=True)
class RoundedValues:
    """Values on one grid. Each tensor has an entry for each label."""

    #: The sizes of the lowest and the highest value.
    below: Tensor
    above: Tensor
    #: The noise at the outputs for each unit of squared error.
    sensitivity: Tensor
    steps: int

    def noise(self, factors: Tensor, inverses: Tensor) -> Tensor:
        width = sum(((side * factors).pow(_ORDER).sum() + _TINY) ** (1 / _ORDER) for side in (self.below, self.above))
        return (width / self.steps) ** 2 / 12 * (self.sensitivity @ inverses.square())


@dataclass(frozen=True)
class RoundedWeight:
    """The weight of a consumer, with a symmetric grid for each output channel."""

    #: The largest sizes, as [groups, inputs, outputs].
    peaks: Tensor
    #: The label and the variance of each input, as [groups, inputs]. The variance is summed over a kernel.
    labels: Tensor
    variance: Tensor
    #: As [groups, outputs].
    sensitivity: Tensor
    steps: int

    @cached_property
    def _powers(self) -> Tensor:
        return self.peaks.pow(_ORDER)

    def noise(self, factors: Tensor, inverses: Tensor) -> Tensor:
        sums = (inverses[self.labels].pow(_ORDER)[:, None] @ self._powers)[:, 0]
        widths = 2 * (sums + _TINY) ** (1 / _ORDER)
        power = (self.variance * factors[self.labels].square()).sum(1)
        return ((widths / self.steps).square() / 12 * self.sensitivity).sum(1) @ power


Rounding = RoundedValues | RoundedWeight


def total_noise(roundings: Sequence[Rounding], factors: Tensor) -> float:
    return sum(float(rounding.noise(factors, 1 / factors)) for rounding in roundings)


@torch.inference_mode(False)
@torch.enable_grad()
def quietest_factors(roundings: Sequence[Rounding], size: int) -> Tensor:
    """At the minimum, the noise that grows with a factor balances that which grows with its inverse."""
    factors = torch.ones(size, dtype=torch.float64)
    for _ in range(_ITERATIONS):
        sides = factors.clone().requires_grad_(), (1 / factors).requires_grad_()
        noise = torch.stack([rounding.noise(*sides) for rounding in roundings]).sum()
        slopes = torch.autograd.grad(noise, sides)
        rising, falling = slopes[0] * factors + _TINY, slopes[1] / factors + _TINY
        factors = (factors * (falling / rising).pow(1 / (2 * _ORDER)).clamp(1 / 2, 2)).clamp(1 / _FURTHEST, _FURTHEST)
        factors[PINNED] = 1
    return factors
