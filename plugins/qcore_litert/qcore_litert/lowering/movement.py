"""Operators that move or copy elements. All of them keep their input's grid."""

from __future__ import annotations

import itertools

import torch

from qcore_litert.file.program import integers
from qcore_litert.lowering.layout import Value, aligned, arranged, channels_last, reshaped
from qcore_litert.lowering.node import Node


def reshape(node: Node) -> Value:
    if node.has(1):
        node.constant(1, "shape")
    return reshaped(node.program, node.input(), node.shape)


def transpose(node: Node) -> Value:
    x = node.input()
    return _permuted(x, node.attribute("perm", range(x.rank)[::-1]))


def _permuted(x: Value, permutation: list[int]) -> Value:
    return Value(x.tensor, tuple(permutation.index(axis) for axis in x.order))


def concat(node: Node) -> Value:
    parts = [node.input(index) for index in range(len(node.operation.inputs)) if node.example(index).numel()]
    order = aligned(node.program, parts)[1]
    tensors = [node.program.convert(arranged(node.program, part, order), node.grid) for part in parts]
    return Value(node.program.concatenate(tensors, order.index(node.attribute("axis") % len(order))), order)


def split(node: Node) -> list[Value]:
    node.numbers(1, "sizes")
    x, axis = node.input(), node.attribute("axis", 0)
    edges = itertools.accumulate((node.examples[name].shape[axis] for name in node.operation.outputs), initial=0)
    return [x.holding(node.program.slice(x.tensor, {x.place(axis): range(*cut)})) for cut in itertools.pairwise(edges)]


def slice_(node: Node) -> Value:
    x = node.input()
    starts, ends, axes, steps = (node.numbers(index, "bounds") for index in range(1, 5))
    cuts = {}
    for start, end, axis, step in zip(starts, ends, axes or range(x.rank), steps or itertools.repeat(1), strict=False):
        size = x.shape[axis]
        cuts[x.place(axis)] = range(size)[max(start, -size) : end : step]
    return x.holding(node.program.slice(x.tensor, cuts))


def pad(node: Node) -> Value:
    x, program, mode = node.input(), node.program, node.attribute("mode", "constant")
    sizes, axes = node.numbers(1, "amounts"), node.numbers(3, "axes") or range(x.rank)
    amounts = [(0, 0)] * x.rank
    for index, axis in enumerate(axes):
        amounts[x.place(axis)] = sizes[index], sizes[index + len(axes)]
    if mode == "constant":
        return x.holding(program.pad(x.tensor, amounts, *node.numbers(2, "value")))
    within = all(0 <= min(pair) <= max(pair) < size for pair, size in zip(amounts, x.tensor.shape, strict=True))
    if mode == "reflect" and within:
        shape = [node.shape[axis] for axis in x.order]
        return x.holding(program.emit("MIRROR_PAD", [x.tensor, integers(amounts)], shape, x.tensor, mode="REFLECT"))
    return gathered_by_axis(node, x)


def sources(node: Node, axis: int) -> torch.Tensor:
    """For an operator that treats each axis on its own: where along one it reads each of its outputs."""
    shape = node.example(0).shape
    ramp = torch.arange(shape[axis], dtype=torch.float32).reshape(-1, *[1] * (len(shape) - 1 - axis)).expand(shape)
    return node.apply(ramp).movedim(axis, -1)[(0,) * (len(shape) - 1)]


def gathered_by_axis(node: Node, x: Value) -> Value:
    tensor = x.tensor
    for axis, size in enumerate(x.shape):
        if (indices := sources(node, axis).long().tolist()) != list(range(size)):
            tensor = node.program.gather(tensor, integers(indices), x.place(axis))
    return x.holding(tensor)


def tile(node: Node) -> Value:
    x, program = node.input(), node.program
    tensor = x.tensor
    for axis, count in enumerate(node.numbers(1, "repeats")):
        tensor = program.concatenate([tensor] * count, x.place(axis))
    return x.holding(tensor)


def expand(node: Node) -> Value:
    node.constant(1, "shape")
    x = node.input()
    x = reshaped(node.program, x, (1,) * (len(node.shape) - x.rank) + x.shape)
    if x.shape == node.shape:
        return x
    shape = [node.shape[axis] for axis in x.order]
    return x.holding(node.program.emit("BROADCAST_TO", [x.tensor, integers(shape)], shape, x.tensor))


def depth_to_space(node: Node) -> Value:
    x, program, block = node.input(), node.program, node.attribute("blocksize")
    batch, channels, height, width = x.shape
    if node.attribute("mode", "DCR") == "DCR" or channels == block * block:
        return _in_blocks(node, "DEPTH_TO_SPACE", x)
    parts = reshaped(program, x, (batch, channels // block**2, block, block, height, width))
    return reshaped(program, _permuted(parts, [0, 1, 4, 2, 5, 3]), node.shape)


def space_to_depth(node: Node) -> Value:
    return _in_blocks(node, "SPACE_TO_DEPTH", node.input())


def _in_blocks(node: Node, code: str, x: Value) -> Value:
    order = channels_last(4)
    image, shape = arranged(node.program, x, order), [node.shape[axis] for axis in order]
    return Value(node.program.emit(code, [image], shape, image, blockSize=node.attribute("blocksize")), order)
