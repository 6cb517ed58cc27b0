"""Where labels go under the operators that move, select or pool elements. None means that they cannot follow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from qcore import Operation
from qcore.onnx import Shapes
from qcore_equalize.labels import compact, ranked, varying

Move = Callable[[Shapes, Operation, Tensor], Sequence[Tensor] | None]


def reshaped(labels: Tensor, before: Sequence[int | str], after: Sequence[int | str]) -> Tensor | None:
    """The labels of a value after a reshape. A size may be a symbol, and equal symbols are equal."""
    labels = ranked(labels, len(before))
    lead = trail = 0
    shorter = min(len(before), len(after))
    while lead < shorter and before[lead] == after[lead]:
        lead += 1
    while lead + trail < shorter and before[-1 - trail] == after[-1 - trail]:
        trail += 1
    stop = len(before) - trail
    head, tail, middle = labels.shape[:lead], labels.shape[stop:], after[lead : len(after) - trail]
    # From the first axis along which they vary, the labels repeat with a period that the last new axes must hold.
    start = next((axis for axis in range(lead, stop) if labels.shape[axis] > 1), stop)
    sizes = [size for size in before[start:stop] if isinstance(size, int)]
    if len(sizes) < stop - start or not (period := math.prod(sizes)):
        return None
    held: list[int] = []
    while math.prod(held) % period:
        size = middle[-1 - len(held)] if len(held) < len(middle) else None
        if not isinstance(size, int):
            return None
        held.insert(0, size)
    pattern = labels.expand((*labels.shape[:start], *sizes, *tail)).reshape(head.numel(), period, tail.numel())
    repeated = pattern.repeat(1, math.prod(held) // period, 1)
    return repeated.reshape((*head, *[1] * (len(middle) - len(held)), *held, *tail))


def _reshape(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    before, after = shapes.shape(operation.inputs[0]), shapes.shape(operation.outputs[0])
    result = None if before is None or after is None else reshaped(labels, before, after)
    return None if result is None else [result]


def _transpose(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    order = operation.attributes.get("perm") or range(shapes.rank(operation.inputs[0]) or 0)[::-1]
    return [ranked(labels, len(order)).permute(*order)] if order else None


def _pool(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    rank = shapes.rank(operation.inputs[0])
    return [labels] if rank and all(axis + rank < 2 for axis in varying(labels)) else None


def _resize(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    before, after = shapes.shape(operation.inputs[0]), shapes.shape(operation.outputs[0])
    crops = operation.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not before or not after or any(before[axis] != after[axis] for axis in varying(labels)):
        return None
    # A scale a little above 1 keeps an axis's size, and still mixes its neighbours.
    scales = shapes.graph.constant(operation, 1 if shapes.graph.opset < 11 else 2)
    if scales is not None and len(scales) == len(before) and (scales[varying(labels)] != 1).any():
        return None
    return [labels]


def _pad(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    amounts = operation.attributes.get("pads") or shapes.numbers(operation.input(1))
    fill, rank = shapes.graph.constant(operation, 2), shapes.rank(operation.inputs[0])
    if operation.attributes.get("value") or (operation.input(2) and (fill is None or fill.any())):
        return None
    axes = shapes.numbers(operation.input(3)) if operation.input(3) else range(rank or 0)
    if not amounts or not axes or not rank:
        return None
    padded = {axis % rank - rank for axis, amount in zip([*axes, *axes], amounts, strict=True) if amount}
    return [labels] if padded.isdisjoint(varying(labels)) else None


def _reduce(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    axes, rank = operation.attributes.get("axes") or shapes.numbers(operation.input(1)), shapes.rank(operation.input(0))
    if not axes or not rank or any(axis % rank - rank in varying(labels) for axis in axes):
        return None
    return [labels if operation.attributes.get("keepdims", 1) else ranked(labels, rank).squeeze(tuple(axes))]


def _slice(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    cuts, rank = shapes.cuts(operation), shapes.rank(operation.inputs[0])
    if cuts is None or not rank:
        return None
    labels = ranked(labels, rank)
    for axis, cut in cuts.items():
        if labels.shape[axis] > 1:
            if any(isinstance(part, str) for part in cut) or int(cut[2]) < 0:
                return None
            labels = labels[(*[slice(None)] * axis, slice(*cut))]
    return [labels]


def _split(shapes: Shapes, operation: Operation, labels: Tensor) -> Sequence[Tensor] | None:
    parts = [shapes.shape(name) for name in operation.outputs]
    if not parts[0] or not all(parts):
        return None
    axis = operation.attributes.get("axis", 0) % len(parts[0]) - len(parts[0])
    if axis not in varying(labels):
        return [labels] * len(parts)
    sizes = [size for part in parts if part and isinstance(size := part[axis], int)]
    return list(labels.split(sizes, axis)) if len(sizes) == len(parts) else None


def _gather(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    rank, index_rank = shapes.rank(operation.inputs[0]), shapes.rank(operation.inputs[1])
    if not rank or index_rank is None:
        return None
    labels, axis = ranked(labels, rank), operation.attributes.get("axis", 0) % rank
    if labels.shape[axis] == 1:
        return [labels.reshape((*labels.shape[:axis], *[1] * index_rank, *labels.shape[axis + 1 :]))]
    indices = shapes.graph.constant(operation, 1)
    return None if indices is None else [labels[(slice(None),) * axis + (indices.long().cpu(),)]]


POOLS = ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")

MOVES: dict[str, Move] = {
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(VIEWS, _reshape),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Transpose": _transpose,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
}


def follow(shapes: Shapes, operation: Operation, labels: Tensor) -> list[Tensor] | None:
    """The labels of the first outputs of one of `MOVES`, from those of its first input."""
    results = MOVES[operation.kind](shapes, operation, labels)
    return [compact(result) for result in results] if results and all(map(Tensor.numel, results)) else None
