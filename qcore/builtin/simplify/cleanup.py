"""Local rewrites that leave fewer and plainer operations."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from qcore.builtin.onnx.shapes import Shapes
from qcore.builtin.simplify.constants import Folder
from qcore.builtin.simplify.fused import expand_fused
from qcore.builtin.simplify.rewrites import activations, idle, layers, movement, selection, slicing
from qcore.builtin.simplify.rewrites.duplicates import merge_duplicates
from qcore.builtin.simplify.rewrites.rewriter import Rewrite, Rewriter, Table

if TYPE_CHECKING:
    from qcore.pipeline.job import Job

log = logging.getLogger(__name__)

_REWRITES = [
    *idle.REWRITES,
    *movement.REWRITES,
    *slicing.REWRITES,
    *activations.REWRITES,
    *layers.REWRITES,
    *selection.REWRITES,
]
#: The others read and write axes and bounds as inputs, which they are from opset 13, where every job starts.
_AT_ANY_OPSET = (idle.identity, idle.dropout, idle.cast, layers.arithmetic_into_layer, layers.matmul_bias)
#: One rewrite can open the way for another. Real models settle in four sweeps; the bound keeps the pass linear.
_SWEEPS = 8


@dataclass(frozen=True)
class CleanUp:
    """Remove and merge operations that do no work, and write the rest in the forms that quantize well."""

    def run(self, job: Job) -> None:
        graph = job.graph
        table = [row for row in _REWRITES if graph.opset >= 13 or row[1] in _AT_ANY_OPSET]
        expand_fused(graph)
        graph.prune()
        with torch.no_grad():
            for _ in range(_SWEEPS):
                rewritten = _sweep(Rewriter(graph, job.executor(quantized=False), Shapes(graph)), table)
                merged = merge_duplicates(graph, job.registry)
                graph.prune()
                if not (rewritten or merged):
                    break


def _sweep(at: Rewriter, table: Table) -> bool:
    by_kind: dict[str, list[Rewrite]] = defaultdict(list)
    for kinds, rewrite in table:
        for kind in kinds:
            by_kind[kind].append(rewrite)
    folder, changed = Folder(at.graph, at.executor, at.shapes), False
    for operation in at.graph.walk():
        if operation not in at.graph:
            continue
        if folder.fold(operation):
            changed = True
            continue
        kind = operation.kind
        for rewrite in by_kind[kind]:
            if operation in at.graph and operation.kind == kind and rewrite(at, operation):
                log.debug('%s rewrote the %s "%s"', rewrite.__name__, kind, operation.name)
                changed = True
    return changed
