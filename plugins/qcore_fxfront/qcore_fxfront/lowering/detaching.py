"""Marking where a program stops gradients, which ONNX has no word for.

A mark is a Dropout of the class `DETACH`. So passes go without it, and a module that is to be trained gets it back.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx
from torch._higher_order_ops.wrap import wrap_with_set_grad_enabled
from torch.export import ExportedProgram

from qcore_fxfront.dropouts import DETACH
from qcore_fxfront.lowering.layers import LAYER
from qcore_fxfront.lowering.rewriting import onnx


def mark_detached(program: ExportedProgram) -> None:
    """Put a mark before each reader of a value that was detached, or computed under `no_grad`.

    A view of such a value, or a write to it, must get the value itself. Its result counts as detached in turn.
    """
    sources = {*program.graph_signature.inputs_to_parameters, *program.graph_signature.user_inputs}
    flowing, stopped = set[fx.Node](), set[fx.Node]()
    for node in filter(_may_be_float, list(program.graph.nodes)):
        inputs = node.all_input_nodes
        has_gradient = node.name in sources or not flowing.isdisjoint(inputs)
        aliased = inputs[0] if _aliases_first_input(node) and not has_gradient else None
        for source in inputs:
            if source in stopped and source is not aliased:
                _mark(source, node)
        if has_gradient:
            (stopped if _stops_gradients(node) else flowing).add(node)
        elif aliased in stopped:
            stopped.add(node)
    program.graph_module.recompile()


def _may_be_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return node.op == "output" or isinstance(value, list | tuple)


def _aliases_first_input(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return True
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.arguments and schema.arguments[0].alias_info)


def _stops_gradients(node: fx.Node) -> bool:
    if node.target is wrap_with_set_grad_enabled:
        return not node.args[0]
    return node.target in (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


def _mark(source: fx.Node, reader: fx.Node) -> None:
    with source.graph.inserting_before(reader):
        mark = source.graph.call_function(_detached, (source,))
    mark.meta = dict(source.meta)
    reader.replace_input_with(source, mark)


def _detached(x: Tensor) -> Tensor:
    return x if x.is_complex() else onnx("Dropout", x, torch.scalar_tensor(0), shape=x.shape, notes={LAYER: DETACH})
