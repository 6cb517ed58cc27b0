"""Reductions, and the normalizations that are built from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from qcore_litert.file.program import Program, Tensor, Unsupported, constant, integers
from qcore_litert.lowering.elementwise import combine, output_grid
from qcore_litert.lowering.layout import Value, reshaped, with_last
from qcore_litert.lowering.node import Node

#: The reductions whose kernels only pick a code, and so keep its grid.
_PICKING = ("REDUCE_MAX", "REDUCE_MIN")


def _reduced(node: Node, code: str, x: Value, axes: Sequence[int]) -> Value:
    if x.tensor.dtype == torch.bool:
        raise Unsupported("its input must be numbers")
    grid = None if code in _PICKING else node.grid
    return x.holding(node.program.reduce(code, x.tensor, [x.place(axis) for axis in axes], grid))


def reduction(code: str, before: str = "", after: str = "") -> Callable[[Node], Value]:
    """With an elementwise operator before it, after it, or both."""

    def lower(node: Node) -> Value:
        x, axes = node.input(), node.numbers(1, "axes")
        if before:
            x = x.holding(node.program.compute(before, x.tensor))
        if x.rank and (axes or not node.attribute("noop_with_empty_axes")):
            x = _reduced(node, code, x, axes or range(x.rank))
        if after:
            x = x.holding(node.program.compute(after, x.tensor))
        return reshaped(node.program, x, node.shape)

    return lower


def global_pool(code: str) -> Callable[[Node], Value]:
    return lambda node: _reduced(node, code, node.input(), range(2, len(node.shape)))


def _comparable(node: Node) -> Value:
    """An input whose order alone matters. Codes in int8 have that of their values, and the kernels take them."""
    stored = node.stored(0)
    return stored if stored.tensor.dtype == torch.int8 else node.input()


def position(code: str) -> Callable[[Node], Value]:
    def lower(node: Node) -> Value:
        x, program = _comparable(node), node.program
        place, tensor = x.place(node.attribute("axis", 0)), x.tensor
        shape = list(tensor.shape)
        size = shape.pop(place)
        if from_end := node.attribute("select_last_index"):
            tensor = program.slice(tensor, {place: range(size)[::-1]})
        found = program.emit(code, [tensor, integers(place)], shape, torch.int64, outputType=torch.int64)
        if from_end:
            found = program.compute("SUB", size - 1, found)
        shape.insert(place, 1)
        return reshaped(program, x.holding(program.reshape(found, shape)), node.shape)

    return lower


def top_k(node: Node) -> list[Value]:
    """The smallest values are the largest of their negatives."""
    program, (count,), largest = node.program, node.numbers(1, "count"), node.attribute("largest", 1)
    x = with_last(program, node.input(), node.attribute("axis", -1))
    values, indices = (Tensor((*x.tensor.shape[:-1], count), dtype) for dtype in (x.tensor.dtype, torch.int32))
    keys = x.tensor if largest else program.compute("NEG", x.tensor)
    program.add("TOPK_V2", [keys, integers(count)], [values, indices])
    values = values if largest else program.compute("NEG", values)
    return [x.holding(values), x.holding(program.cast(indices, torch.int64))]


def cumulative_sum(node: Node) -> Value:
    (axis,), x = node.numbers(1, "axis"), node.input()
    options = {name: bool(node.attribute(name)) for name in ("exclusive", "reverse")}
    return x.holding(
        node.program.emit("CUMSUM", [x.tensor, integers(x.place(axis))], x.tensor.shape, x.tensor, **options)
    )


def softmax(node: Node) -> Value:
    x = with_last(node.program, node.input(), node.attribute("axis", -1))
    return x.holding(node.program.emit("SOFTMAX", [x.tensor], x.tensor.shape, output_grid(node) or x.tensor, beta=1.0))


def log_softmax(node: Node) -> Value:
    x = with_last(node.program, node.input(), node.attribute("axis", -1))
    return x.holding(node.program.compute("LOG_SOFTMAX", x.tensor, like=output_grid(node)))


def _standardized(node: Node, x: Value, axes: Sequence[int], *, centre: bool = True) -> Value:
    program, places, tensor = node.program, [x.place(axis) for axis in axes], x.tensor
    if any(node.operation.outputs[1:]):
        raise Unsupported("it must not give its statistics")
    if centre:
        tensor = program.compute("SUB", tensor, program.reduce("MEAN", tensor, places))
    variance = program.reduce("MEAN", program.compute("SQUARE", tensor), places)
    factor = program.compute("RSQRT", program.compute("ADD", variance, node.attribute("epsilon", 1e-5)))
    return x.holding(program.compute("MUL", tensor, factor))


def _affine(node: Node, x: Value, scale: Value, shift: Value | None) -> Value:
    x = combine(node, "MUL", [x, scale])
    return combine(node, "ADD", [x, shift]) if shift else x


def _per_channel(program: Program, vector: Value, rank: int) -> Value:
    return reshaped(program, vector, (*vector.shape, *[1] * (rank - 2)))


def layer_normalization(node: Node) -> Value:
    x = node.input()
    axes = range(node.attribute("axis", -1) % x.rank, x.rank)
    x = _standardized(node, x, axes, centre=node.operation.kind == "LayerNormalization")
    return _affine(node, x, node.input(1), node.input(2) if node.has(2) else None)


def group_normalization(node: Node) -> Value:
    """Also InstanceNormalization, where each channel is a group."""
    x, program = node.input(), node.program
    batch, channels, *space = x.shape
    groups = node.attribute("num_groups", channels)
    if groups == channels:
        x = _standardized(node, x, range(2, x.rank))
    else:
        grouped = reshaped(program, x, (batch, groups, channels // groups, torch.Size(space).numel()))
        x = reshaped(program, _standardized(node, grouped, (2, 3)), x.shape)
    # Before opset 21 there is one scale for each group.
    vectors = (node.constant(index, "scale and bias") for index in (1, 2))
    scale, shift = (Value.plain(constant(vector.repeat_interleave(channels // len(vector)))) for vector in vectors)
    return _affine(node, x, _per_channel(program, scale, x.rank), _per_channel(program, shift, x.rank))


def batch_normalization(node: Node) -> Value:
    if node.attribute("training_mode"):
        raise Unsupported("it must not be in training mode")
    x, (gain, bias, mean, variance) = node.input(), (node.constant(index, "statistics") for index in range(1, 5))
    factor = gain / (variance + node.attribute("epsilon", 1e-5)).sqrt()
    scale, shift = (
        _per_channel(node.program, Value.plain(constant(v)), x.rank) for v in (factor, bias - mean * factor)
    )
    return _affine(node, x, scale, shift)
