"""Chips without multipliers for scales: every change of grid is a shift, and the shifter has limits.

A value's fix position is its number of fraction bits, so its scale is 2 ** -position.
The shifts are named as in Vitis AI.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import qcore
from qcore_targets.chip import BIAS_BITS, Chip

SHIFTS = {
    "cut": "input + weight - output",
    "bias": "input + weight - bias",
    "read": "finest input - coarsest input",
    "write": "coarsest input - output",
}
#: Coarsening one grid can break a neighbour's limit, and grids that feed each other may never settle.
_SWEEPS = 64


def position(scale: Tensor | None) -> int:
    assert scale is not None
    return -round(math.log2(float(scale)))


def bias_shift(steps: Tensor, bits: int) -> int:
    """The least left shift with which a bias, in steps of the accumulator, fits its bits."""
    return math.ceil(math.log2(max(float(steps.abs().max()) / (2 ** (bits - 1) - 1), 1)))


def output_quantizer(
    chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig, operation: qcore.Operation
) -> qcore.Quantizer | None:
    """The grid that a kernel gives its result on, after the activations that it fuses."""
    # Formats with fewer codes than their type are written with a Clip in front.
    fused = {"Clip", *chip.fusions.get(operation.kind, ())}
    while not config.output(operation):
        follower = graph.sole_consumer(operation.outputs[0], *fused)
        if follower is None or config.input(follower):
            return None
        operation = follower
    return config.output(operation)


@dataclass(frozen=True)
class _Shift:
    name: str
    operation: qcore.Operation
    size: int
    #: The grids to coarsen if it is too large, and if it is too small. To refine one would clip.
    above: qcore.Quantizer
    below: qcore.Quantizer | None


def _shifts(
    chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig, operation: qcore.Operation, headroom: float
) -> Iterator[_Shift]:
    first, second = config.input(operation, 0), config.input(operation, 1)
    output = output_quantizer(chip, graph, config, operation)
    if not first or not second:
        return
    if operation.kind in chip.operators.layers:
        product = position(first.scale) + position(second.scale)
        if output:
            yield _Shift("cut", operation, product - position(output.scale), second, output)
        if (bias := graph.constant(operation, 2)) is not None:
            steps = bias.double() * headroom * 2.0**product
            yield _Shift("bias", operation, bias_shift(steps, BIAS_BITS[chip.bias] or 32), second, None)
    elif operation.kind in ("Add", "Sub") and output:
        coarse, fine = sorted((first, second), key=lambda quantizer: position(quantizer.scale))
        yield _Shift("read", operation, position(fine.scale) - position(coarse.scale), fine, None)
        yield _Shift("write", operation, position(coarse.scale) - position(output.scale), coarse, output)


def _faults(
    chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig, operation: qcore.Operation, headroom: float
) -> Iterator[tuple[_Shift, int]]:
    """The shifts that are past a limit, each with that limit."""
    for shift in _shifts(chip, graph, config, operation, headroom):
        low, high = chip.shifts.get(shift.name, (shift.size, shift.size))
        if shift.size > high or (shift.size < low and shift.below):
            yield shift, high if shift.size > high else low


def broken_shifts(chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig) -> Iterator[tuple[str, str]]:
    """Each operation whose fix positions the chip cannot shift between, with the rule."""
    if not chip.shifts:
        return
    for operation in graph.walk():
        for shift, _ in _faults(chip, graph, config, operation, headroom=1):
            low, high = chip.shifts[shift.name]
            rule = f"{chip.name} takes a {shift.name} shift ({SHIFTS[shift.name]}) from {low} to {high}"
            yield operation.name, f"{rule}, not {shift.size}"


def fit_shifts(chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig) -> None:
    """Coarsen grids until every shift is within its limits."""
    for _ in range(_SWEEPS):
        changed = ""
        for operation in graph.walk():
            # A bias may yet double when it is corrected.
            for shift, limit in _faults(chip, graph, config, operation, headroom=2):
                quantizer, changed = shift.above if shift.size > limit else shift.below, operation.name
                assert quantizer is not None
                scale = 2.0 ** (abs(shift.size - limit) - position(quantizer.scale))
                quantizer.scale, quantizer.codes = torch.tensor(scale), None
                break  # the operation's other shifts have changed with it
        if not changed:
            return
    raise qcore.InputError(f'no fix positions keep the shifts of {chip.name} around "{changed}"; keep it in float')
