"""Where ONNX's own operators keep their weights."""

from __future__ import annotations

from collections.abc import Iterable

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.plugin.entries import WeightInput


def standard(operation: Operation, graph: Graph) -> list[WeightInput]:
    """The inputs that one of ONNX's own operators may take as weights."""
    return _DECLARATIONS[operation.kind](operation, graph) if operation.kind in _DECLARATIONS else []


def present(graph: Graph, operation: Operation, declared: Iterable[WeightInput]) -> list[WeightInput]:
    """The declared weights that are float constants here."""
    found = [(layout, graph.constant(operation, layout.index)) for layout in declared]
    return [layout for layout, w in found if w is not None and w.is_floating_point() and w.ndim and w.numel()]


def columns_axis(operation: Operation) -> int:
    """The axis of output channels in a product's second input, from the end. It also serves in a quantized file."""
    return -2 if operation.attributes.get("transB") else -1


def _rank(graph: Graph, operation: Operation, index: int) -> int:
    weight = graph.constant(operation, index)
    return 0 if weight is None else weight.ndim


def conv(operation: Operation, graph: Graph) -> list[WeightInput]:
    return [WeightInput(1, 0, bias=2, output_axis=1)]


def conv_transpose(operation: Operation, graph: Graph) -> list[WeightInput]:
    """The weight is [inputs, outputs per group, …], so a true output channel is a group and an index of axis 1."""
    weight, groups = graph.constant(operation, 1), operation.attributes.get("group", 1)
    if weight is not None and groups > 1 and tuple(weight.shape[:2]) == (groups, 1):
        return conv(operation, graph)
    return [WeightInput(1, 1, groups=groups, bias=2, output_axis=1)]


def gemm(operation: Operation, graph: Graph) -> list[WeightInput]:
    if not _rank(graph, operation, 1):
        return [WeightInput(0, operation.attributes.get("transA", 0), data=1)]
    axis, addend = columns_axis(operation) % 2, graph.constant(operation, 2)
    channels = graph.constants[operation.inputs[1]].shape[axis]
    plain = all(operation.attributes.get(factor, 1) == 1 for factor in ("alpha", "beta"))
    is_bias = plain and (not operation.input(2) or (addend is not None and addend.shape == (channels,)))
    return [WeightInput(1, axis, bias=2 if is_bias else None, output_axis=-1)]


def matmul(operation: Operation, graph: Graph) -> list[WeightInput]:
    if (rank := _rank(graph, operation, 1)) >= 2:
        return [WeightInput(1, rank - 1, output_axis=-1)]
    rank = _rank(graph, operation, 0)
    return [WeightInput(0, rank - 2, data=1)] if rank >= 2 else []


def einsum(operation: Operation, graph: Graph) -> list[WeightInput]:
    operands, _, result = operation.attributes["equation"].replace(" ", "").partition("->")
    return [
        WeightInput(index, max(letters.find(letter) for letter in result or letters), data=1 - index)
        for index, letters in enumerate(operands.split(","))
        if len(operation.inputs) == 2 and _rank(graph, operation, index) >= 2 and "." not in letters
    ]


def gather(operation: Operation, graph: Graph) -> list[WeightInput]:
    is_table = _rank(graph, operation, 0) == 2 and operation.attributes.get("axis", 0) == 0
    return [WeightInput(0, 0, data=None)] if is_table else []


def recurrent(operation: Operation, graph: Graph) -> list[WeightInput]:
    directions = 2 if operation.attributes.get("direction") == "bidirectional" else 1
    return [WeightInput(index, 1, groups=directions) for index in (1, 2)]


_DECLARATIONS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Gemm": gemm,
    "MatMul": matmul,
    "Einsum": einsum,
    "Gather": gather,
    "LSTM": recurrent,
    "GRU": recurrent,
    "RNN": recurrent,
}
