"""Giving a weight the source's scales, under which its nearest codes are the source's codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcore.execute.layer import Layer
from qcore.graph.annotations import WeightGrid
from qcore.quant.formats import usable_scale
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import Format
from qcore.quant.spec import PAIR_LIMIT, QuantSpec

#: In steps, how far float16 or a folded factor may move a weight off its code.
_SLACK = 0.1


def by_channel(layer: Layer, tensor: Tensor) -> Tensor:
    """A tensor in the weight's shape, as a row for each output channel."""
    return QuantSpec(axis=layer.layout.axis, groups=layer.layout.channel_groups).rows(tensor)


def is_exact(quantizer: Quantizer, weight: Tensor) -> bool:
    """Whether its codes decode to the weight."""
    if quantizer.spec.pair_bound and quantizer.spec.pair_sums(quantizer.encode(weight).short()).max() > PAIR_LIMIT:
        return False
    return bool(((quantizer(weight) - weight).abs() <= _SLACK * quantizer.grid(weight)[0].abs()).all())


def take_scales(layer: Layer, grid: WeightGrid, wider: Sequence[Format]) -> Quantizer:
    """The layer's quantizer with its codes, if need be in one of the `wider` formats; or else the nearest to them."""
    assert layer.quantizer is not None
    placed, weight = layer.quantizer.spec, layer.weight.float()
    peaks = by_channel(layer, weight).abs().amax(1)
    if not placed.format.uniform or placed.granularity == "block" or len(peaks) != len(grid["peaks"]):
        return layer.quantizer
    # A factor that was folded into a channel, such as a BatchNormalization's, has changed its scale but not its codes.
    scales = usable_scale(torch.tensor(grid["scales"]) * (peaks / torch.tensor(grid["peaks"])).nan_to_num(1))
    zero_points = torch.tensor(grid["zero_points"])
    unbounded = replace(placed, pair_bound=False)
    specs = [format.spec(unbounded) for format in wider if format.symmetric is not False or zero_points.any()]
    for spec in (placed, unbounded, *specs):
        if is_exact(kept := _with_grid(spec, scales, zero_points), weight):
            return kept
    return _nearer(kept, Quantizer(kept.spec).fit(weight), weight)


def _with_grid(spec: QuantSpec, scales: Tensor, zero_points: Tensor) -> Quantizer:
    """`zero_points` count from the middle code."""
    middle = 0 if spec.signed else 2 ** (spec.bits - 1)
    zero_points = (torch.zeros_like(scales) if spec.symmetric else zero_points) + middle
    if spec.granularity == "tensor":
        scales, zero_points = scales.max(), zero_points[scales.argmax()]
    return Quantizer(spec, *spec.format.storable(spec, scales, zero_points))


def _nearer(one: Quantizer, other: Quantizer, weight: Tensor) -> Quantizer:
    """The better scale for each channel. To clip a code of -128 costs far less than to round all the rest again."""
    errors = [one.spec.sums((quantizer(weight) - weight).square()) for quantizer in (one, other)]
    is_better = errors[0] <= errors[1]

    def choose(mine: Tensor | None, theirs: Tensor | None) -> Tensor:
        assert mine is not None
        assert theirs is not None
        return torch.where(is_better, mine, theirs)

    return Quantizer(one.spec, choose(one.scale, other.scale), choose(one.zero_point, other.zero_point))
