"""Choosing how much of a weight's range its grid spans."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qcore import Quantizer, QuantSpec

_SHARES = [0.95**power for power in range(20)]
#: Feedback spreads the weights, so it does best on a slightly wider grid than nearest rounding does.
_WIDENING = 1.05
#: So many weights stay in the processor's cache while all the shares are tried.
_PIECE = 1 << 18


def searched_grid(spec: QuantSpec, weight: Tensor, importance: Tensor, least: Tensor | None = None) -> Quantizer:
    """For each scale, the share of its range with the least error, weighted by `importance`. None is below `least`."""
    grid = Quantizer(spec).fit(weight)
    if spec.bits < 8:  # from there on the best range is nearly the whole
        low, high = spec.extremes(weight)
        best = _best_shares(spec, weight, importance) * (1 if spec.power_of_two else _WIDENING)
        grid.set_range(low * best, high * best)
    assert grid.scale is not None
    assert grid.zero_point is not None
    if least is None:
        return grid
    return Quantizer(spec, *spec.format.storable(spec, grid.scale.maximum(least.to(weight.device)), grid.zero_point))


def _best_shares(spec: QuantSpec, weight: Tensor, importance: Tensor) -> Tensor:
    if spec.granularity != "block" or weight.ndim != 2:
        return _try_shares(spec, weight, importance)
    across = 1 - spec.axis % 2
    count = math.ceil(weight.numel() / _PIECE)
    pieces = zip(weight.chunk(count, across), importance.chunk(count, across), strict=True)
    return torch.cat([_try_shares(spec, part.contiguous(), own.contiguous()) for part, own in pieces], across)


def _try_shares(spec: QuantSpec, weight: Tensor, importance: Tensor) -> Tensor:
    grid, (low, high) = Quantizer(spec), spec.extremes(weight)
    errors = [
        spec.sums((grid.set_range(low * share, high * share)(weight) - weight).square_().mul_(importance))
        for share in _SHARES
    ]
    return weight.new_tensor(_SHARES)[torch.stack(errors).argmin(0)]
