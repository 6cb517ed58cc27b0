"""A program's weights as constants, laid out as ONNX has them, since only a constant can be quantized."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from qcore import Graph, Operation
from qcore_fxfront.lowering.exporter import Origin
from qcore_fxfront.lowering.naming import own_path


def take(graph: Graph, program: ExportedProgram) -> dict[str, str]:
    """Make the program's tensors constants, and give the name of each by its key there. A tied weight is one constant.

    The keys become plain words: the exporter writes them into Python source as they are.
    """
    signature, stored = program.graph_signature, {**program.constants, **program.state_dict}
    keys = {path: f"stored_{index}" for index, path in enumerate(stored)}
    names: dict[str, str] = {}
    added: dict[int, str] = {}
    for path in (spec.target for spec in signature.input_specs):
        if path and isinstance(tensor := stored.get(path), Tensor):
            if id(tensor) not in added:
                real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
                added[id(tensor)] = graph.add_constant(own_path(path), real)
            names[keys[path]] = added[id(tensor)]
    _rekey(program, keys)
    return names


def _rekey(program: ExportedProgram, keys: Mapping[Any, str]) -> None:
    specs: list[Any] = [*program.graph_signature.input_specs, *program.graph_signature.output_specs]
    for spec in specs:
        spec.target = keys.get(spec.target, spec.target)
    for table in (program.state_dict, program.constants):
        renamed = {keys[path]: tensor for path, tensor in table.items()}
        table.clear()
        table.update(renamed)


def transpose_linear(graph: Graph, origins: Mapping[Operation, Origin]) -> None:
    """Turn the weight of each Linear that became a MatMul. It stays a view, by which tied weights are known later."""
    views: dict[str, str] = {}
    for operation, origin in origins.items():
        weight = operation.input(0)
        if (operation.kind, origin.operator) == ("Transpose", "aten.linear.default") and weight in graph.constants:
            if weight not in views:
                views[weight] = graph.add_constant(f"{weight}.T", graph.constants[weight].t())
            graph.bypass(operation, views[weight])
    for weight, view in views.items():
        if not graph.is_used(weight):  # so the view can have its name
            graph.constants[weight] = graph.constants.pop(view)
            graph.replace_uses(view, weight)


def pack_recurrent(graph: Graph) -> set[str]:
    """Stack the directions and reorder the gates of each recurrent weight, and name the constants that this makes."""
    packed = set()
    for layer in [operation for operation in graph.walk() if operation.kind in ("LSTM", "GRU", "RNN")]:
        biases = graph.producer(layer.input(3))
        for value in (*layer.inputs[1:3], *(biases.inputs if biases else ())):
            gather = graph.producer(value)
            concat = graph.producer(gather.inputs[0]) if gather else None
            if gather and concat and all(name in graph.constants for name in concat.inputs):
                rows = graph.constants[gather.inputs[1]].squeeze(-1)
                stacked = torch.cat([graph.constants[name] for name in concat.inputs])[rows]
                packed.add(name := graph.add_constant(f"{concat.inputs[0]}_packed", stacked))
                graph.bypass(gather, name)
    return packed
