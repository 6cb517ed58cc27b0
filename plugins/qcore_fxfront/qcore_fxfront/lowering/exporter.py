"""Running torch's ONNX exporter.

Its optimizer stays off. That would fold BatchNorm, drop Dropout and rename the weights that it changes, and a module
that is to be trained needs all three as they were.
"""

from __future__ import annotations

import ast
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from torch.export import ExportedProgram

from qcore import Graph, InputError
from qcore.onnx import from_onnx
from qcore_fxfront import failures
from qcore_fxfront.lowering.layers import LAYER
from qcore_fxfront.lowering.translations import TRANSLATIONS

#: The opset that the exporter's own translations are written in.
OPSET = 18


@dataclass(frozen=True)
class Origin:
    """Where in the module an operation comes from."""

    #: The paths of the modules that were running, the outermost first.
    paths: tuple[str, ...] = ()
    #: The operator that it is a part of, such as "aten.linear.default".
    operator: str = ""
    #: For a Dropout, the class of its layer.
    layer: str = ""


def export(program: ExportedProgram, weights: Collection[str]) -> tuple[Graph, dict[str, Origin]]:
    """A graph that takes the weights with these keys as inputs, and the origin of each operation by its name."""
    model = _translated(program)
    # As inputs, the weights are not copied, and are not held to protobuf's 2 GB.
    model.graph.inputs.extend([model.graph.initializers.pop(key) for key in weights if key in model.graph.initializers])
    return as_graph(model, _origin)


def as_graph(model: ir.Model, origin: Callable[[ir.Node], Origin]) -> tuple[Graph, dict[str, Origin]]:
    InlinePass()(model)
    RemoveUnusedNodesPass()(model)
    graph = model.graph
    for index, value in enumerate(graph.outputs):  # one value may be returned twice, or be an input
        graph.append(copy := ir.node("Identity", [value]))
        graph.outputs[index] = copy.outputs[0]
    origins = {}
    for index, node in enumerate(graph.all_nodes()):
        origins[f"node {index}"] = origin(node)
        node.name = f"node {index}"
        node.metadata_props.clear()
    return from_onnx(ir.to_proto(model)), origins


def _translated(program: ExportedProgram) -> ir.Model:
    # With an example, torch 2.9 compiles checks of the inputs that fail where a call's arguments are nested.
    program.example_inputs = None
    try:
        with failures.quiet():
            exported = torch.onnx.export(
                program,
                dynamo=True,
                optimize=False,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    except Exception as error:  # the exporter raises many kinds
        raise _refusal(error) from error
    assert exported is not None
    return exported.model


def _origin(node: ir.Node) -> Origin:
    """The exporter lists the modules around a node, and last the node itself."""
    notes = node.metadata_props
    paths = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "['']"))[:-1]
    operator = ast.literal_eval(notes.get("pkg.torch.onnx.class_hierarchy", "['']"))[-1]
    return Origin(tuple(paths), operator, notes.get(LAYER, ""))


def _refusal(error: BaseException) -> InputError:
    """The exporter's errors hold no node, but their frames do, and the node knows the user's line."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while error.__cause__:
        error = error.__cause__
        frames += [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [node for frame in frames if isinstance(node := frame.f_locals.get("node"), torch.fx.Node)]
    place = failures.traced_at(nodes[-1]) if nodes else ""
    if isinstance(error, InputError):
        return InputError(f"{error}{place}")
    return failures.UnsupportedError(
        f"an operator{place} has no ONNX form. Write that step with other operators, "
        f"or quantize the submodules around it. ({failures.summary(error)})"
    )
