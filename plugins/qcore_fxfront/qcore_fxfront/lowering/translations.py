"""ONNX forms of the operators that no rewrite can reach: those on sizes, and those that stand for writes in place.

Each takes the operator's arguments, with a symbolic value for a tensor or for a size that is open.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

Value = Any
op: Any = opset18
#: "To the end" in a Slice.
_END = 2**63 - 1


def floor_divide(size: Value, divisor: Value) -> Value:
    """The exporter's rounds towards zero, and `-(-a // b)` is how many round up."""
    return op.Div(op.Sub(size, op.Mod(size, divisor)), divisor)


def copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    """The exporter's does not broadcast."""
    return op.Expand(op.CastLike(source, x), op.Shape(x))


def write_slice(x: Value, part: Value, dim: int = 0, start: Value = None, end: Value = None, step: int = 1) -> Value:
    """A Concat where that will do, since a scatter has no integer kernel."""
    axis = dim % len(x.shape)
    first, last = op.Reshape(0 if start is None else start, [1]), op.Reshape(_END if end is None else end, [1])
    if step != 1:
        places = op.Slice(op.Range(0, op.Gather(op.Shape(x), axis), 1), first, last, [0], [step])
        column = op.Reshape(places, [-1, *[1] * (len(x.shape) - 1 - axis)])
        return op.ScatterElements(x, op.Expand(column, op.Shape(part)), part, axis=axis)
    before = [] if start is None or (isinstance(start, int) and start == 0) else [op.Slice(x, [0], first, [axis])]
    after = [] if end is None or (isinstance(end, int) and end == _END) else [op.Slice(x, last, [_END], [axis])]
    return op.Concat(*before, part, *after, axis=axis) if before or after else op.Identity(part)


def write_item(x: Value, item: Value, dim: int, index: Value) -> Value:
    end = (index + 1 or _END) if isinstance(index, int) else op.Where(op.Equal(index, -1), _END, op.Add(index, 1))
    return write_slice(x, op.Unsqueeze(op.CastLike(item, x), [dim]), dim, index, end)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.floordiv: floor_divide,
    torch.ops.aten.copy.default: copy,
    torch.ops.aten.slice_scatter.default: write_slice,
    torch.ops.aten.select_scatter.default: write_item,
}
