"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import torch

from qcore_litert.file.program import Grid, Program, Tensor, Unsupported, constant
from qcore_litert.lowering.layout import Value, aligned, arranged, channels_last
from qcore_litert.lowering.node import Node
from qcore_litert.target import FIXED_GRIDS

Lowering = Callable[[Node], Value]

#: Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7 of erf. The highest power comes first.
_ERF_P, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_CLAMPS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}
#: The finest grids that end at 1.
_UNIT_GRIDS = {torch.int8: Grid(torch.int8, 1 / 255, -128), torch.int16: Grid(torch.int16, 1 / 32767)}


def pointwise(function: Callable[[Node, Tensor], Tensor]) -> Lowering:
    """A function of one value. It goes before any reshaping, where the kernel that made the value may take it in."""

    def lower(node: Node) -> Value:
        x = node.input()
        return x.holding(node.program.reshape(function(node, x.tensor.unreshaped), x.tensor.shape))

    return lower


def unary(code: str) -> Lowering:
    def function(node: Node, x: Tensor) -> Tensor:
        _require_float(node, unless=code in ("LOGICAL_NOT", "NEG") or (code == "ABS" and x.dtype == torch.int32))
        return node.program.compute(code, x, like=output_grid(node))

    return pointwise(function)


def output_grid(node: Node) -> Grid | None:
    return node.grid and FIXED_GRIDS.get((node.operation.kind, node.grid.dtype), node.grid)


def _require_float(node: Node, *, unless: bool = False) -> None:
    if not (unless or node.example(0).is_floating_point()):
        raise Unsupported("its input must be float")


def combine(node: Node, code: str, values: list[Value], like: Grid | torch.dtype | None = None) -> Value:
    tensors, order = aligned(node.program, values)
    result = reduce(lambda left, right: node.program.compute(code, left, right, like=like), tensors)
    return Value(result, order)


def arithmetic(code: str) -> Lowering:
    def lower(node: Node) -> Value:
        if node.dtype not in (torch.float32, torch.int32, torch.int64):
            raise Unsupported("its inputs must be float32, int32 or int64")
        return combine(node, code, node.inputs(), node.grid)

    return lower


def extreme(code: str) -> Lowering:
    """Its kernel compares codes, so all are on the output's grid."""

    def lower(node: Node) -> Value:
        return combine(node, code, [x.holding(node.program.convert(x.tensor, node.grid)) for x in node.inputs()])

    return lower


def logical(code: str) -> Lowering:
    return lambda node: combine(node, code, node.inputs(), torch.bool)


def _in_int32(node: Node, code: str) -> Value:
    """For kernels that lack int64."""
    result = combine(node, code, [x.holding(node.program.cast(x.tensor, torch.int32)) for x in node.inputs()])
    return result.holding(node.program.cast(result.tensor, node.dtype))


def divide(node: Node) -> Value:
    return combine(node, "DIV", node.inputs()) if node.dtype.is_floating_point else _in_int32(node, "DIV")


def modulo(node: Node) -> Value:
    if node.attribute("fmod"):
        raise Unsupported("its result must have the sign of the divisor")
    return combine(node, "FLOOR_MOD", node.inputs())


def power(node: Node) -> Value:
    _require_float(node)
    x, program = node.input(), node.program
    exponent = node.example(1)
    if node.is_constant(1) and exponent.numel() == 1 and exponent.ndim <= x.rank and exponent.item() in (0.5, 2, 3):
        result = program.compute("SQRT" if exponent.item() == 0.5 else "SQUARE", x.tensor)
        return x.holding(program.compute("MUL", result, x.tensor) if exponent.item() == 3 else result)
    return combine(node, "POW", [x, node.input(1).holding(program.cast(node.input(1).tensor, torch.float32))])


def where(node: Node) -> Value:
    tensors, order = aligned(node.program, node.inputs())
    return Value(node.program.compute("SELECT_V2", *tensors), order)


def identity(node: Node) -> Value:
    return node.input()


def dropout(node: Node) -> Value:
    if any(node.operation.outputs[1:]) or any(node.numbers(2, "training mode")):
        raise Unsupported("it must not be in training mode")
    return node.input()


@pointwise
def cast(node: Node, x: Tensor) -> Tensor:
    return node.program.cast(x, node.dtype)


@pointwise
def is_nan(node: Node, x: Tensor) -> Tensor:
    return node.program.compute("NOT_EQUAL", x, x, like=torch.bool)


@pointwise
def clip(node: Node, x: Tensor) -> Tensor:
    (low,), (high,) = node.numbers(1, "bounds") or [-math.inf], node.numbers(2, "bounds") or [math.inf]
    return clamped(node.program, x, low, high, node.grid)


@pointwise
def relu(node: Node, x: Tensor) -> Tensor:
    return clamped(node.program, x, 0, math.inf, node.grid)


def clamped(program: Program, x: Tensor, low: float, high: float, grid: Grid | None = None) -> Tensor:
    """A bound at or beyond the end of the output's grid needs no operator."""
    if grid or x.dtype.is_floating_point:
        if (low, high) in _CLAMPS:
            return program.compute(_CLAMPS[low, high], x, like=grid)
        if low == 0:
            x, low = program.compute("RELU", x, like=grid), -math.inf
    x = program.convert(x, grid)
    for code, bound, end in (("MAXIMUM", low, -math.inf), ("MINIMUM", high, math.inf)):
        if bound != end and not (grid and grid.encode(torch.tensor(float(bound))) == grid.encode(torch.tensor(end))):
            x = program.compute(code, x, bound)
    return x


def exact_number(value: float, like: Grid | None) -> Tensor:
    """A scalar, on a grid that holds it exactly."""
    if like is None:
        return constant(torch.tensor(float(value)))
    grid = Grid(like.dtype, abs(value) / torch.iinfo(like.dtype).max or 1.0)
    return constant(grid.encode(torch.tensor(value)), grid)


@pointwise
def hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return _ramp(node.program, x, node.attribute("alpha", 0.2), node.attribute("beta", 0.5), node.grid)


@pointwise
def hard_swish(node: Node, x: Tensor) -> Tensor:
    """HARD_SWISH in float, and in int8 for an NPU or a microcontroller.

    There is no kernel for int16. XNNPACK has none for int8, where it makes one table of the parts instead.
    """
    program = node.program
    if x.grid is None or (x.dtype == torch.int8 and node.integer_io):
        return program.compute("HARD_SWISH", x, like=node.grid)
    gate = _ramp(program, x, 1 / 6, 0.5, _UNIT_GRIDS[x.dtype])
    return program.compute("MUL", x, gate, like=node.grid)


def _ramp(program: Program, x: Tensor, alpha: float, beta: float, grid: Grid | None) -> Tensor:
    total = program.compute("ADD", _scaled(program, x, alpha), exact_number(beta, x.grid), like=grid)
    return clamped(program, total, 0, 1, grid)


def _scaled(program: Program, x: Tensor, factor: float) -> Tensor:
    """The product keeps its input's codes, and so loses nothing. A MUL by a constant before it takes the factor in."""
    if x.grid is None:
        return program.compute("MUL", x, factor)
    grid = replace(x.grid, scale=x.grid.scale * factor)
    if factor > 0 and x.producer and x.producer.code == "MUL":
        source, other = x.producer.inputs
        if other.data is not None and other.grid:
            other = constant(other.data, replace(other.grid, scale=other.grid.scale * factor))
            return program.compute("MUL", source, other, like=grid)
    return program.compute("MUL", x, exact_number(factor, x.grid), like=grid)


@pointwise
def leaky_relu(node: Node, x: Tensor) -> Tensor:
    return node.program.emit("LEAKY_RELU", [x], x.shape, node.grid or x, alpha=node.attribute("alpha", 0.01))


def prelu(node: Node) -> Value:
    _require_float(node)
    x = node.input()
    if x.rank == 4:  # where the fast kernels expect the slopes
        x = Value(arranged(node.program, x, channels_last(4)), channels_last(4))
    tensors, order = aligned(node.program, [x, node.input(1)])
    return Value(node.program.compute("PRELU", *tensors, like=node.grid), order)


@pointwise
def gelu(node: Node, x: Tensor) -> Tensor:
    return node.program.emit("GELU", [x], x.shape, node.grid or x, approximate=node.attribute("approximate") == "tanh")


@pointwise
def reciprocal(node: Node, x: Tensor) -> Tensor:
    square = x.source("SQRT")
    return node.program.compute("RSQRT", square) if square else node.program.compute("DIV", 1, x)


@pointwise
def erf(node: Node, x: Tensor) -> Tensor:
    compute = node.program.compute
    t = compute("DIV", 1, compute("ADD", compute("MUL", compute("ABS", x), _ERF_P), 1))
    series = compute("MUL", t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = compute("MUL", compute("ADD", series, term), t)
    tail = compute("MUL", series, compute("EXP", compute("NEG", compute("SQUARE", x))))
    return compute("MUL", compute("SUB", 1, tail), compute("SIGN", x))


def _elu(program: Program, x: Tensor, alpha: float) -> Tensor:
    if alpha == 1:
        return program.compute("ELU", x)
    below = program.compute("MUL", program.compute("ELU", program.compute("MINIMUM", x, 0)), alpha)
    return program.compute("ADD", below, program.compute("RELU", x))


@pointwise
def elu(node: Node, x: Tensor) -> Tensor:
    return _elu(node.program, x, node.attribute("alpha", 1.0))


@pointwise
def selu(node: Node, x: Tensor) -> Tensor:
    alpha, gamma = node.attribute("alpha", 1.6732632), node.attribute("gamma", 1.0507010)  # ONNX's defaults
    return node.program.compute("MUL", _elu(node.program, x, alpha), gamma)


def _softplus(program: Program, x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    compute = program.compute
    rest = compute("LOG", compute("ADD", compute("EXP", compute("NEG", compute("ABS", x))), 1))
    return compute("ADD", compute("RELU", x), rest)


@pointwise
def softplus(node: Node, x: Tensor) -> Tensor:
    return _softplus(node.program, x)


@pointwise
def mish(node: Node, x: Tensor) -> Tensor:
    return node.program.compute("MUL", x, node.program.compute("TANH", _softplus(node.program, x)))
