"""The source's grids of activations: which values have one, and how a quantizer takes it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from qcore.graph.annotations import Grid
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec

#: Operators that only move or pick elements, and so do the same to codes as to floats.
MOVING = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Concat"),
    *("Expand", "Tile", "DepthToSpace", "SpaceToDepth", "MaxPool", "GlobalMaxPool"),
)
#: To round their input is the same as to round their output.
_COMMUTING = (*MOVING, "Relu", "Clip", "Min", "Pad")
#: Their output stays within their input's range.
BOUNDED = (*_COMMUTING, "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize")


def data_inputs(operation: Operation) -> tuple[str, ...]:
    return operation.inputs if operation.kind in ("Concat", "Add", "Mul") else operation.inputs[:1]


def spread_grids(graph: Graph) -> dict[str, list[Grid]]:
    """The noted grids, and for values without any those of a neighbour that serve as well."""
    grids = dict(graph.annotations.grids)
    for operation in reversed(graph.walk()):
        if operation.kind in _COMMUTING and len(operation.outputs) == 1 and operation.outputs[0] in grids:
            for name in filter(graph.sole_consumer, data_inputs(operation)):
                grids.setdefault(name, grids[operation.outputs[0]])
    for operation in graph.walk():
        if operation.kind in BOUNDED and all(name in grids for name in data_inputs(operation)):
            for name in operation.outputs:
                grids.setdefault(name, distinct([grid for value in data_inputs(operation) for grid in grids[value]]))
    return grids


def distinct(grids: Sequence[Grid]) -> list[Grid]:
    return list({tuple(grid.values()): grid for grid in grids}.values())


def of_width(grids: Sequence[Grid], bits: int) -> list[Grid]:
    """Those with so many bits, or else all."""
    return distinct([grid for grid in grids if grid["bits"] == bits] or grids)


def lowest_code(spec: QuantSpec) -> float:
    """That of its type, whether or not it is used."""
    return spec.lowest - spec.narrow


def grid_of(quantizer: Quantizer) -> Grid:
    scale, zero_point = quantizer.grid(torch.empty(()))
    return Grid(bits=quantizer.spec.bits, scale=float(scale), offset=int(zero_point - lowest_code(quantizer.spec)))


def ends(grid: Grid) -> tuple[float, float]:
    return -grid["offset"] * grid["scale"], (2 ** grid["bits"] - 1 - grid["offset"]) * grid["scale"]


def take_grids(quantizer: Quantizer, grids: Sequence[Grid]) -> None:
    """Give a quantizer the one grid of its values if its format can hold that, and else a range that spans them all."""
    spec = quantizer.spec
    first, *others = grids = of_width(grids, spec.bits)
    if others or not _holds(spec, first):
        lows, highs = zip(*map(ends, grids), strict=True)
        quantizer.set_range(min(lows), max(highs))
    else:
        quantizer.scale = torch.tensor(first["scale"])
        quantizer.zero_point = torch.tensor(float(first["offset"] + lowest_code(spec)))


def _holds(spec: QuantSpec, grid: Grid) -> bool:
    if not spec.format.uniform or spec.bits != grid["bits"]:
        return False
    if spec.symmetric and grid["offset"] != 2 ** (spec.bits - 1):
        return False
    return not spec.power_of_two or math.frexp(grid["scale"])[0] == 0.5
