"""Operators that pick elements by indices, constant or computed. All become GATHER, and keep their input's grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from qcore_litert.file.program import Program, Tensor, Unsupported, constant, integers
from qcore_litert.lowering.layout import Value, arranged, reshaped
from qcore_litert.lowering.node import Node


def gather(node: Node) -> Value:
    program, axis = node.program, node.attribute("axis", 0) % node.example(0).ndim
    indices = _from_start(program, arranged(program, node.input(1)), node.example(0).shape[axis])
    if node.executor.weights(node.operation) and node.config.input(node.operation):
        table = node.weight(0, lambda rows: rows)
        flat = program.reshape(indices, [math.prod(indices.shape)])
        rows = program.emit("EMBEDDING_LOOKUP", [flat, table], (*flat.shape, table.shape[1]), torch.float32)
        return Value.plain(program.reshape(rows, node.shape))
    x = node.input()
    if indices.data is not None and indices.data.numel() == 1:
        index = int(indices.data.item())
        picked = program.slice(x.tensor, {x.place(axis): range(index, index + 1)})
        return reshaped(program, x.holding(picked), node.shape)
    # The axes of the indices take the place of the axis that they index.
    count = len(indices.shape)
    axes = (range(axis, axis + count) if old == axis else [old + (count - 1) * (old > axis)] for old in x.order)
    return Value(program.gather(x.tensor, indices, x.place(axis)), tuple(itertools.chain(*axes)))


def gather_elements(node: Node) -> Value:
    """Each index becomes a position among all the elements, as they are stored."""
    program, x = node.program, node.input()
    axis, indices = node.attribute("axis", 0) % x.rank, arranged(program, node.input(1))
    strides = [_strides(x.tensor.shape)[x.place(other)] for other in range(x.rank)]
    along = _times(program, _from_start(program, indices, x.shape[axis]), strides[axis])
    strides[axis] = 0
    positions = _sum(program, along, constant(_offsets(indices.shape, strides)))
    return Value.plain(program.gather(program.reshape(x.tensor, [math.prod(x.shape)]), positions, 0))


def gather_nd(node: Node) -> Value:
    """The batch axes and the indexed ones are merged into the rows of a table."""
    program, batch = node.program, node.attribute("batch_dims", 0)
    x, indices = (arranged(program, value) for value in node.inputs())
    *picks, depth = indices.shape
    merged, row = x.shape[: batch + depth], x.shape[batch + depth :]
    strides, count = _strides(merged), math.prod(picks)
    starts = _offsets(picks, [*strides[:batch], *[0] * (len(picks) - batch)])
    indices, positions = program.reshape(indices, [count, depth]), constant(starts.expand(picks).reshape(count, 1))
    for column, (size, stride) in enumerate(zip(merged[batch:], strides[batch:], strict=True)):
        index = _from_start(program, _column(program, indices, column), size)
        positions = _sum(program, positions, _times(program, index, stride))
    table = program.reshape(x, [math.prod(merged), math.prod(row)])
    return Value.plain(program.reshape(program.gather(table, program.reshape(positions, [count]), 0), node.shape))


def scatter(node: Node) -> Value:
    """Running it on the elements' own positions shows where each output comes from."""
    indices = node.constant(1, "indices")
    if node.attribute("reduction", "none") != "none":
        raise Unsupported("it must have no reduction")
    program, (data, updates) = node.program, (node.example(0), node.example(2))
    old, new = torch.arange(data.numel() + updates.numel()).split([data.numel(), updates.numel()])
    sources = node.apply(old.reshape(data.shape), indices, new.reshape(updates.shape))
    parts = [program.reshape(arranged(program, node.input(index)), [node.example(index).numel()]) for index in (0, 2)]
    return Value.plain(program.gather(program.concatenate(parts, 0), constant(sources.int()), 0))


def one_hot(node: Node) -> Value:
    program, (depth,), (off, on) = node.program, node.numbers(1, "depth"), node.numbers(2, "values")
    indices = _from_start(program, arranged(program, node.input()), int(depth))
    column = program.reshape(indices, [*indices.shape, 1])
    is_hot = program.compute("EQUAL", column, integers(range(int(depth))), like=torch.bool)
    filled = program.compute("SELECT_V2", is_hot, *(constant(torch.tensor(v, dtype=node.dtype)) for v in (on, off)))
    rank = len(node.shape)
    axis = node.attribute("axis", -1) % rank
    return Value(filled, (*(other for other in range(rank) if other != axis), axis))


def _from_start(program: Program, indices: Tensor, size: int) -> Tensor:
    """In ONNX a negative index counts from the end."""
    if indices.data is not None:
        return constant((indices.data % size).int())
    indices = program.cast(indices, torch.int32)
    negative = program.compute("LESS", indices, 0, like=torch.bool)
    return program.compute("SELECT_V2", negative, program.compute("ADD", indices, size), indices)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The sum of coordinate × stride at each place of a shape. An axis whose stride is 0 is left to broadcast."""
    offsets = torch.zeros([1] * len(shape), dtype=torch.int32)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if stride:
            steps = torch.arange(size, dtype=torch.int32) * stride
            offsets = offsets + steps.reshape(size, *[1] * (len(shape) - 1 - axis))
    return offsets


def _column(program: Program, matrix: Tensor, index: int) -> Tensor:
    if matrix.data is not None:
        return constant(matrix.data[:, index : index + 1])
    return program.slice(matrix, {1: range(index, index + 1)})


def _times(program: Program, indices: Tensor, factor: int) -> Tensor:
    if indices.data is not None:
        return constant(indices.data * factor)
    return indices if factor == 1 else program.compute("MUL", indices, factor)


def _sum(program: Program, left: Tensor, right: Tensor) -> Tensor:
    """Of indices. One that is constant broadcasts to the other."""
    if left.data is not None and right.data is not None:
        return constant(left.data + right.data)
    for computed, other in ((left, right), (right, left)):
        if other.data is not None and not other.data.any():
            return computed
    return program.compute("ADD", left, right)
