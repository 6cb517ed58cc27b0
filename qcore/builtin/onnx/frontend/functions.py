"""Inlining a model's local functions, so that the layers in them can be quantized."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx.inliner
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto
from torch import Tensor

from qcore import limits
from qcore.errors import InputError, first_line
from qcore.graph.reading import nested_graphs
from qcore.graph.tensors import TORCH_TYPES

ReadTensor = Callable[[TensorProto], Tensor]
_STUB = "qcore.stub"


def inline_functions(model: ModelProto, read: ReadTensor, subject: str) -> tuple[ModelProto, ReadTensor]:
    """The model without calls, and how to read its tensors. The inliner copies its input, so it gets no weights."""
    if not model.functions:
        return model, read
    _check_size(model, subject)
    skeleton = ModelProto(**_fields(model, "graph"), graph=GraphProto(**_fields(model.graph, "initializer")))
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, tensor in weights.items():
        if tensor.data_type in TORCH_TYPES:
            skeleton.graph.initializer.add(name=name, data_type=tensor.data_type, dims=tensor.dims, doc_string=_STUB)
        else:
            skeleton.graph.initializer.append(tensor)
    imported = {item.domain for item in skeleton.opset_import}
    extra = {item.domain: item for function in model.functions for item in function.opset_import}
    skeleton.opset_import.extend(item for domain, item in extra.items() if domain not in imported)
    try:
        inlined = onnx.inliner.inline_local_functions(skeleton, convert_version=True)
    except Exception as error:  # onnx's C++ exceptions share no base class
        raise InputError(f"the functions of {subject} cannot be inlined: {first_line(error)}") from error
    return inlined, lambda tensor: read(weights[tensor.name] if tensor.doc_string == _STUB else tensor)


def _fields(message: ModelProto | GraphProto, without: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != without}


def _calls(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
    found = list(nodes)
    bodies = [item.g for node in found for item in node.attribute if item.type == AttributeProto.GRAPH]
    found += [node for body in bodies for graph in nested_graphs(body) for node in graph.node]
    return [(node.domain, node.op_type, node.overload) for node in found]


def _check_size(model: ModelProto, subject: str) -> None:
    """Count the nodes that inlining would make: a few functions that each call the next twice make billions."""
    calls = {(item.domain, item.name, item.overload): _calls(item.node) for item in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[callee] for callee in calls[key]) if key in calls else 1
    except CycleError as error:
        raise InputError(f'the function "{error.args[1][0][1]}" of {subject} calls itself') from error
    limits.NODES.check(sum(sizes.get(key, 1) for key in _calls(model.graph.node)), subject)
