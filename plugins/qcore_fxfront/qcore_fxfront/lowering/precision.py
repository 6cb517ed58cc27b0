"""Modules in float64 or bfloat16. Runtimes lack most kernels for these types, and NumPy cannot feed the second."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace

import torch

import qcore
from qcore import Graph
from qcore_fxfront.notes import Notes

log = logging.getLogger(__name__)


def to_float32(graph: Graph, exported: Graph, parameters: Collection[str]) -> Graph:
    """Convert the weights and the interface in `graph`, and return the exporter's graph converted to match.

    A float32 module that computes one step in float64 means to, and is left so.
    """
    in_float64 = any(graph.constants[name].dtype == torch.float64 for name in parameters)
    unwanted = {torch.bfloat16, torch.float64} if in_float64 else {torch.bfloat16}
    found = unwanted & {item.dtype for part in (graph.constants, graph.inputs, graph.outputs) for item in part.values()}
    if not found:
        return exported
    names = sorted(str(dtype).removeprefix("torch.") for dtype in found)
    kinds = " and ".join(names)
    log.warning("%s is converted from %s to float32, and so are its inputs and outputs", graph.name, kinds)
    replace(Notes.of(graph), converted=names).store(graph)
    graph.source_bytes = graph.weight_bytes()
    graph.constants |= {name: tensor.float() for name, tensor in graph.constants.items() if tensor.dtype in unwanted}
    for types in (graph.inputs, graph.outputs, exported.inputs, exported.outputs):
        types |= {name: replace(kind, dtype=torch.float32) for name, kind in types.items() if kind.dtype in unwanted}
    job = qcore.start(exported, recipe="float")
    job.run_pass("widen-float16", float64=in_float64)
    return job.graph
