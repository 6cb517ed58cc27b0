"""From an exported program to a graph, through torch's ONNX exporter."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from torch.export import ExportedProgram

from qcore import Graph
from qcore_fxfront import dropouts, trees
from qcore_fxfront.lowering import layers, sequences, tensors, weights  # noqa: F401  (the first three register)
from qcore_fxfront.lowering.detaching import mark_detached
from qcore_fxfront.lowering.exporter import export
from qcore_fxfront.lowering.interface import declare
from qcore_fxfront.lowering.naming import copy_named
from qcore_fxfront.lowering.rewriting import rewrite
from qcore_fxfront.lowering.tidying import tidy

__all__ = ["lower"]


def lower(
    program: ExportedProgram,
    graph: Graph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    batch: tuple[int, int] = (0, 0),
    prefix: str = "",
) -> None:
    """Fill an empty graph, and use the program up.

    `batch` is an input's index and its batch axis; `prefix` is cut from every path.
    """
    names = weights.take(graph, program, prefix)
    parameters = {names[key] for key in program.graph_signature.parameters}
    shapes = sorted((name, list(graph.constants[name].shape)) for name in parameters)
    trees.note(graph, fingerprint=hashlib.sha256(repr(shapes).encode()).hexdigest()[:16])

    mark_detached(program)
    rewrite(program)
    exported, origins = export(program, names)
    declare(graph, program, inputs, outputs, batch)  # only now, as the exporter may have fixed a size
    given = [name for name in exported.inputs if name not in names]
    exported.inputs |= zip(given, graph.inputs.values(), strict=True)
    names |= zip([*given, *exported.outputs], [*inputs, *outputs], strict=True)
    copies = copy_named(tidy(exported), graph, names, origins, prefix)
    parameters |= weights.pack_recurrent(graph)
    weights.transpose_linear(graph, copies)
    graph.prune()
    classes = {operation.name: origin.layer for operation, origin in copies.items() if origin.layer}
    trees.note(graph, parameters=_learned(graph, parameters), dropout_layers=classes)
    dropouts.remember(graph)


def _learned(graph: Graph, parameters: set[str]) -> list[str]:
    """The parameters, and the values computed from them and other constants, which folding makes constants."""
    learned, constant = set(parameters), set(graph.constants)
    for operation in graph.walk():
        if constant.issuperset(operation.reads):
            constant.update(operation.outputs)
            learned.update(operation.outputs if learned.intersection(operation.reads) else ())
    return sorted(learned)
