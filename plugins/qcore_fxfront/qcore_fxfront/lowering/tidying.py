"""Tidying the exporter's graph. Its weights are inputs, so nothing here can change one."""

from __future__ import annotations

import torch
from onnx_ir.tensor_adapters import from_torch_dtype

import qcore
from qcore import Executor, Graph, Operation
from qcore.onnx import Shapes

_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")


def tidy(graph: Graph) -> Graph:
    job = qcore.start(graph, recipe="float")
    job.run_pass("fold-constants")
    graph, shapes, executor = job.graph, Shapes(job.graph), job.executor(quantized=False)
    for operation in graph.walk():
        dtype = shapes.dtype(operation.input(0))
        if dtype and _changes_nothing(operation, dtype, shapes):
            graph.bypass(operation)
        elif operation.kind in _NORMS:
            _fill_in(operation, executor)
        elif operation.kind == "Reshape" and _flattens(operation, shapes):
            graph.replace(operation, "Flatten", operation.inputs[:1], axis=1)
        elif operation.kind == "HardSwish":  # so that its product can have an integer kernel
            gate = graph.add("HardSigmoid", operation.inputs, before=operation, alpha=1 / 6, beta=0.5)
            graph.replace(operation, "Mul", [*operation.inputs, *gate.outputs])
        elif operation.kind in ("Add", "Where") and shapes.dtype(operation.inputs[1]) == torch.bool:
            _as_logic(graph, operation)
    graph.prune()
    return graph


def _changes_nothing(operation: Operation, dtype: torch.dtype, shapes: Shapes) -> bool:
    if operation.kind == "Slice":
        return shapes.cuts(operation) == {}
    if operation.kind == "Cast":
        return bool(operation.attributes["to"] == from_torch_dtype(dtype))
    if operation.kind in ("Floor", "Ceil", "Round"):
        return not dtype.is_floating_point
    return operation.kind == "Identity"


def _flattens(reshape: Operation, shapes: Shapes) -> bool:
    before, after = (shapes.shape(value) or () for value in (reshape.inputs[0], reshape.outputs[0]))
    return len(before) > len(after) == 2 and before[0] == after[0]


def _fill_in(norm: Operation, executor: Executor) -> None:
    """The ones and zeros of a norm without weights must be constants, for it to be a layer and to be folded."""
    graph = executor.graph
    for index, value in enumerate(norm.inputs):
        source = graph.producer(value)
        if source and source.kind == "Expand" and all(name in graph.constants for name in source.inputs):
            (filled,) = executor.apply(source, [graph.constants[name] for name in source.inputs])
            graph.set_constant(norm, index, filled.contiguous())


def _as_logic(graph: Graph, operation: Operation) -> None:
    """ONNX Runtime has neither Add nor Where for truth values."""
    terms = operation.inputs
    if operation.kind == "Where":
        condition, chosen, other = operation.inputs
        (opposite,) = graph.add("Not", [condition], before=operation).outputs
        pairs = ([condition, chosen], [opposite, other])
        terms = tuple(graph.add("And", pair, before=operation).outputs[0] for pair in pairs)
    graph.replace(operation, "Or", terms)
