"""Choosing scales by trial: the weights under a scale are rounded with feedback on several grids, and the best stays.

A grid that is chosen beforehand fits weights that feedback then moves. Among a few dozen weights, some grids also
happen to lie closer to them than others, which only the rounding itself shows.

Weights are [groups, features, channels]. A run is the features that share a scale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qcore import QuantSpec
from qcore.quant import PAIR_LIMIT
from qcore_blocktune.feedback import FactoredHessian, round_with_feedback

#: Over more weights than this luck evens out, while the work grows with their square.
_LONGEST_RUN = 128
#: The same for a whole channel below 8 bits. A longer one may need far more clipping than is tried here.
_LONGEST_COARSE_CHANNEL = 32
#: The shares of the range that are tried, from four bits on and below that.
_MILD, _HARSH = torch.linspace(0.8, 1.15, 16), torch.linspace(0.4, 1.1, 16)
#: The same for 6 and 7 bits.
_FINE = torch.linspace(0.92, 1.12, 16)
#: The same where weights are coded as vectors. Each trial is then a search through a table.
_VECTORS = torch.linspace(0.8, 1.25, 5)
_TWO_BIT_VECTORS = torch.linspace(0.75, 1.05, 4)
#: The same for each end of a grid that has a whole zero point.
_ENDS = torch.linspace(0, 1, 4)
#: In steps of the grid: how far each end moves outwards where the offset can be any number.
_FREE_ENDS = torch.linspace(-0.9, 0.45, 5)
#: With only four levels, a step is a third of the range, and the best ends lie closer together.
_TWO_BIT_FREE_ENDS = torch.linspace(-0.6, 0.1, 5)
#: The most channels that are tried together. All the trials of a head's would take gigabytes.
_PIECE = 2048
#: So many weights stay in the processor's cache while they are rounded on all the grids.
_CACHED = 1 << 17


def run_length(spec: QuantSpec, shape: torch.Size, output_axis: int) -> int | None:
    """How many neighbouring features share a scale that can be chosen by itself. None where trials do not serve."""
    if spec.format.couples_scales():
        return None
    along_outputs = spec.axis % len(shape) == output_axis
    if spec.granularity == "channel" and along_outputs:
        run, longest = shape.numel() // shape[output_axis], _LONGEST_RUN if spec.bits >= 8 else _LONGEST_COARSE_CHANNEL
    elif spec.granularity == "block" and not along_outputs and len(shape) == 2:
        run, longest = spec.block, _LONGEST_RUN
    else:
        return None
    return run if run <= longest else None


def round_by_trial(
    weight: Tensor,
    factored: FactoredHessian,
    spec: QuantSpec,
    run: int,
    least: Tensor | None = None,
    *,
    quick: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The scales and zero points, as [groups, runs, channels], and the codes. No scale is below `least`.

    With `quick`, the grids are compared without feedback.
    """
    pieces = weight.split(_PIECE, 2)
    limits = [None] * len(pieces) if least is None else least.expand(-1, -1, weight.shape[2]).split(_PIECE, 2)
    results = [
        _round_runs(piece, factored, spec, run, limit, quick) for piece, limit in zip(pieces, limits, strict=True)
    ]
    scales, zero_points, codes = (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    return scales, zero_points, codes


def _round_runs(
    weight: Tensor, factored: FactoredHessian, spec: QuantSpec, run: int, least: Tensor | None, quick: bool
) -> tuple[Tensor, Tensor, Tensor]:
    order, root = factored.order, factored.root
    weight = weight.contiguous()
    ordered = weight[:, order]
    errors, chosen = torch.empty_like(ordered), {}
    numbers, lengths = (order // run).unique_consecutive(return_counts=True)
    start = 0
    for number, length in zip(numbers.tolist(), lengths.tolist(), strict=True):
        places = slice(start, start + length)
        own = FactoredHessian(order[places] - number * run, root[:, places, places], factored.damping)
        # These weights would make up for all earlier errors, if they needed no rounding themselves.
        inherited = root[:, :start, places].mT @ errors[:, :start]
        ideal = ordered[:, places] + torch.linalg.solve_triangular(own.root.mT, inherited, upper=False)
        ideal = ideal[:, own.order.argsort()]
        grids = spec.format.fit_block(spec, *_ranges(ideal, spec), weight[0], number)
        if least is not None:
            grids = spec.format.storable(spec, grids[0].maximum(least), grids[1])
        choose = _best_without_feedback if quick and spec.format.vector == 1 else _best_grid
        scale, zero_point, codes = chosen[number] = choose(ideal, own, spec, *grids)
        errors[:, places] = ordered[:, places] - spec.format.decode(spec, codes, scale, zero_point)[:, own.order]
        start += length
    scales, zero_points, all_codes = zip(*(chosen[number] for number in sorted(chosen)), strict=True)
    return torch.cat(scales, 1), torch.cat(zero_points, 1), torch.cat(all_codes, 1)


def _best_without_feedback(
    weight: Tensor, factored: FactoredHessian, spec: QuantSpec, scale: Tensor, zero_point: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `_best_grid`, in half the time: only the winner is rounded with feedback."""
    costs = factored.stiffness()
    step = max(_CACHED // (weight.shape[:2].numel() * scale.shape[1]), 1) if weight.is_cpu else weight.shape[2]
    losses = []
    for piece, steps, zeros in zip(*(part.split(step, 2) for part in (weight, scale, zero_point)), strict=True):
        piece, steps, zeros = piece[:, :, None], steps[:, None], zeros[:, None]
        errors = spec.format.decode(spec, spec.format.encode(spec, piece, steps, zeros), steps, zeros).sub_(piece)
        losses.append((costs.mT @ errors.square_().flatten(2)).unflatten(2, errors.shape[2:])[:, 0])
    best = torch.cat(losses, 2).min(1, keepdim=True).indices
    scale, zero_point = scale.gather(1, best), zero_point.gather(1, best)
    codes = round_with_feedback(weight, factored, scale.expand_as(weight), zero_point.expand_as(weight), spec)
    return scale, zero_point, codes


def _best_grid(
    weight: Tensor, factored: FactoredHessian, spec: QuantSpec, scale: Tensor, zero_point: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For one run. The trials stand side by side, as further channels."""
    groups, features, channels = weight.shape
    trials = scale.shape[1]
    tiled = weight.repeat(1, 1, trials)
    steps, zeros = (part.reshape(groups, 1, -1) for part in (scale, zero_point))
    codes = round_with_feedback(tiled, factored, steps.expand_as(tiled), zeros.expand_as(tiled), spec)
    errors = tiled.sub_(spec.format.decode(spec, codes, steps, zeros))[:, factored.order]
    losses = (factored.root.mT @ errors).square_().sum(1)
    best = losses.view(groups, trials, channels).min(1, keepdim=True).indices
    of_each_feature = best[:, None].expand(-1, features, -1, -1)
    codes = codes.view(groups, features, trials, channels).gather(2, of_each_feature).squeeze(2)
    return scale.gather(1, best), zero_point.gather(1, best), codes


def _ranges(weight: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """The low and high ends to try, as [groups, trials, channels]."""
    low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
    if spec.pair_bound and (even := weight.shape[1] // 2 * 2):
        pairs = (weight[:, 0:even:2] + weight[:, 1:even:2]).abs().amax(1, keepdim=True)
        high = high.maximum(pairs * (spec.highest / (PAIR_LIMIT - 1)))
    below, above = _shares(spec)
    low, high = low * below.to(low)[:, None], high * above.to(high)[:, None]
    if spec.symmetric and spec.format.levels(spec) is not None:  # an uneven codebook may fit better upside down
        low, high = torch.cat([low, -high[:, 3::2]], 1), torch.cat([high, -low[:, 3::2]], 1)
    return low.clamp(max=0), high.clamp(min=0)


def _shares(spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """Of the low end and of the high end, for each trial."""
    if spec.format.vector > 1:
        shares = _TWO_BIT_VECTORS if spec.bits == 2 else _VECTORS
        return shares, shares
    shares = _MILD if spec.bits >= 4 else _HARSH
    if spec.symmetric:
        shares = _FINE if spec.bits in (6, 7) else shares
        return shares, shares
    if spec.format.uniform:
        ends = shares[0] + _ENDS * (1 - shares[0])
    else:
        steps = _TWO_BIT_FREE_ENDS if spec.bits == 2 else _FREE_ENDS
        ends = 1 + steps / ((spec.highest - spec.lowest) / 2)
    below, above = torch.cartesian_prod(ends, ends).unbind(1)
    return below, above
