"""Computing only the row that is used: a classifier reads one token, so its last layers need not see the others."""

from __future__ import annotations

import torch

from qcore.builtin.simplify.rewrites.rewriter import REACH, Rewriter
from qcore.graph.operation import Operation
from qcore.onnx.shapes import BROADCASTING

_ELEMENTWISE = frozenset(
    {*BROADCASTING, "Cast", "Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Neg", "Reciprocal"}
    | {"Relu", "Sigmoid", "Sqrt", "Tanh"}
)
#: The most operations that one selection moves across. The bound keeps the pass linear.
_LARGEST = 6 * REACH


def _keeps_rows(at: Rewriter, operation: Operation, axis: int) -> bool:
    """Whether each index of the output's `axis`, counted from the end, depends on only that index of the inputs."""
    rank = at.shapes.rank(operation.inputs[0]) if operation.inputs else None
    if not rank or len(operation.outputs) > 1:
        return rank == 0 and operation.kind in _ELEMENTWISE
    if operation.kind == "MatMul":
        weight = at.graph.constant(operation, 1)
        return weight is not None and weight.ndim == 2
    if operation.kind in ("LayerNormalization", "RMSNormalization"):
        return bool(operation.attributes.get("axis", -1) % rank - rank > axis)
    if operation.kind == "ReduceMean":
        axes = operation.attributes.get("axes") or at.shapes.numbers(operation.input(1))
        return bool(axes and operation.attributes.get("keepdims", 1) and all(a % rank - rank > axis for a in axes))
    return operation.kind in _ELEMENTWISE


def _inputs_with_rows(at: Rewriter, operation: Operation, axis: int) -> list[int] | None:
    """Which inputs have the output's rows; the others broadcast. None if that cannot be told."""
    output, found = at.shapes.shape(operation.outputs[0]), []
    if output is None or not _keeps_rows(at, operation, axis):
        return None
    for index, name in enumerate(operation.inputs[:1] if operation.kind == "MatMul" else operation.inputs):
        shape = at.shapes.shape(name) if name else ()
        if shape is not None and (len(shape) < -axis or shape[axis] == 1):
            continue
        if shape is None or shape[axis] != output[axis]:
            return None
        found.append(index)
    return found


def _region(at: Rewriter, gather: Operation, axis: int) -> dict[Operation, list[int]]:
    """The operations that only serve the Gather, each after all its readers, with their `_inputs_with_rows`."""
    graph, region, pending = at.graph, dict[Operation, list[int]](), [gather.inputs[0]]
    while pending and len(region) < _LARGEST:
        source = graph.producer(value := pending.pop())
        if not source or source in region or graph.is_output(value) or graph.owner(source) is not graph.owner(gather):
            continue
        private = graph.fan_out(value) <= REACH and all(
            reader is gather or all(i in region.get(reader, ()) for i, n in enumerate(reader.inputs) if n == value)
            for reader in graph.consumers(value)
        )
        if private and (inputs := _inputs_with_rows(at, source, axis)):
            region[source] = inputs
            pending += (source.inputs[index] for index in inputs)
    return region


def select_early(at: Rewriter, gather: Operation) -> bool:
    graph, shape, index = at.graph, at.shapes.shape(gather.inputs[0]), at.graph.constant(gather, 1)
    if not shape or index is None or index.ndim > 1 or index.numel() != 1:
        return False
    axis = gather.attributes.get("axis", 0) % len(shape) - len(shape)
    region = _region(at, gather, axis) if axis < -1 and shape[axis] != 1 else {}
    if not any(operation.kind == "MatMul" for operation in region):
        return False
    # The narrow values get new names, since their shapes are new.
    narrow: dict[str, str] = {}
    for operation, positions in reversed(region.items()):
        inputs = list(operation.inputs)
        for position in positions:
            if (name := inputs[position]) not in narrow:
                own_axis = (at.shapes.rank(name) or 0) + axis
                narrow[name] = at.before(gather, "Gather", name, index.reshape(1), axis=own_axis)
            inputs[position] = narrow[name]
        result = narrow[operation.outputs[0]] = graph.unique_name(f"{operation.outputs[0]}_row")
        graph.rewire(operation, inputs, [result])
        graph.move(operation, before=gather)
    return at.become(gather, "Gather", narrow[gather.inputs[0]], torch.zeros_like(index), **gather.attributes)
