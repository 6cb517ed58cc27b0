"""From an exported program to a graph, through torch's ONNX exporter."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn
from torch.export import ExportedProgram

from qcore import Graph
from qcore_fxfront import dropouts
from qcore_fxfront.lowering import jit, layers, sequences, tensors, weights  # noqa: F401  (some only register)
from qcore_fxfront.lowering.detaching import mark_detached
from qcore_fxfront.lowering.exporter import Origin, export
from qcore_fxfront.lowering.interface import declare
from qcore_fxfront.lowering.naming import copy_named, own_path
from qcore_fxfront.lowering.precision import to_float32
from qcore_fxfront.lowering.rewriting import rewrite
from qcore_fxfront.lowering.tidying import tidy
from qcore_fxfront.notes import Notes

__all__ = ["lower", "lower_by_tracing"]


def lower(
    program: ExportedProgram, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], batch: tuple[int, int]
) -> None:
    """Fill an empty graph, and use the program up. `batch` is an input's index and its batch axis."""
    names = weights.take(graph, program)
    parameters = {names[key] for key in program.graph_signature.parameters}
    mark_detached(program)
    rewrite(program)
    exported, origins = export(program, names)
    declare(graph, program, inputs, outputs, batch)  # only now, as the exporter may have fixed a size
    _fill(graph, exported, origins, names, parameters)


def lower_by_tracing(module: nn.Module, example: Sequence[Tensor], graph: Graph) -> None:
    """Fill a graph that has only its inputs and outputs, from one call of a module that takes and returns those."""
    exported, origins = jit.export(module, example, graph)
    stored = {key: tensor for key, tensor in module.state_dict(keep_vars=True).items() if key in exported.inputs}
    names = {key: graph.add_constant(own_path(key), tensor.detach()) for key, tensor in stored.items()}
    parameters = {names[key] for key, tensor in stored.items() if isinstance(tensor, nn.Parameter)}
    _fill(graph, exported, origins, names, parameters)
    replace(Notes.of(graph), traced=True).store(graph)


def _fill(
    graph: Graph, exported: Graph, origins: Mapping[str, Origin], keys: Mapping[str, str], parameters: set[str]
) -> None:
    """Copy an exporter's operations into a graph that has its interface and its weights, which `keys` name."""
    shapes = sorted((name, list(graph.constants[name].shape)) for name in parameters)
    fingerprint = hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
    given = [name for name in exported.inputs if name not in keys]
    exported.inputs |= zip(given, graph.inputs.values(), strict=True)
    names = {**keys, **dict(zip([*given, *exported.outputs], [*graph.inputs, *graph.outputs], strict=True))}
    exported = to_float32(graph, exported, parameters)
    copies = copy_named(tidy(exported), graph, names, origins)
    parameters = parameters | weights.pack_recurrent(graph)
    weights.transpose_linear(graph, copies)
    graph.prune()
    classes = {operation.name: origin.layer for operation, origin in copies.items() if origin.layer}
    learned = _learned(graph, parameters)
    replace(Notes.of(graph), parameters=learned, fingerprint=fingerprint, dropout_layers=classes).store(graph)
    dropouts.remember(graph)


def _learned(graph: Graph, parameters: set[str]) -> list[str]:
    """The parameters, and the values computed from them and other constants, which folding makes constants."""
    learned, constant = set(parameters), set(graph.constants)
    for operation in graph.walk():
        if constant.issuperset(operation.reads):
            constant.update(operation.outputs)
            learned.update(operation.outputs if learned.intersection(operation.reads) else ())
    return sorted(learned)
