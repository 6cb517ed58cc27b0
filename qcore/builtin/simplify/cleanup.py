"""Local rewrites that leave fewer and plainer operations."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from qcore.builtin.simplify.constants import Folder
from qcore.builtin.simplify.fused import expand_fused
from qcore.builtin.simplify.rewrites import activations, idle, layers, movement, selection, slicing
from qcore.builtin.simplify.rewrites.duplicates import merge_duplicates
from qcore.builtin.simplify.rewrites.rewriter import Rewrite, Rewriter, Table
from qcore.onnx.shapes import Shapes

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
    """Remove and merge operations that do no work, and write the rest in the forms that quantize well.

    The rewrites are repeated until none applies, at most eight times. Logging at DEBUG names each one. They keep the
    float function up to rounding, and the names of layers, inputs and outputs.

    - These are removed: Identity, inference Dropout, `x + 0` and `x * 1`; a Cast, Pad, Slice, Expand, reshape or
      Transpose that changes nothing; an Expand that broadcasting would do anyway; a recurrent layer's all-zero initial
      state; the second of two equal operations, unless they are layers.
    - A run of Reshape, Squeeze, Unsqueeze, Flatten and Transpose becomes the shortest equal run, with at most one
      Transpose.
    - A Reshape's target that is computed from shapes becomes a constant with 0 and -1, where that is right at every
      size.
    - A channel shuffle that is then split becomes strided Slices.
    - A Slice or Gather of a Slice or Concat, and a Concat of Concats, become one operation on the original values.
    - A ScatterND that assigns to a slice becomes Slices and a Concat.
    - A zero Pad before a Conv becomes the Conv's `pads`.
    - An Add, Sub, Mul, Div or Neg by channel after a Conv, ConvTranspose or Gemm, and a scalar factor after a MatMul,
      go into the weight and bias, unless that would copy a shared weight.
    - A 2-D MatMul with an Add, and a Gemm with `alpha` or `beta`, become a plain Gemm with a bias of shape `[N]`.
    - A Gather of one token moves in front of layers that treat each token alone, as in a classifier's last block. They
      then compute one row.
    - A one-hot vector times a matrix becomes a Gather.
    - A ReduceMean over a convolution's image becomes GlobalAveragePool.
    - An AveragePool loses `dilations` of 1, so that ONNX Runtime loads its integer form.
    - `Clip(0, inf)` becomes Relu. Hard-swish in any spelling becomes `x * HardSigmoid(x)`, and Gelu the form that ONNX
      Runtime fuses. Decomposed LayerNorm and attention keep the forms that it fuses.
    - `Where(IsNaN(p), 0, p)` after attention's Softmax becomes `p`, if the mask is finite.

    The rewrites assume three things:

    - Inputs have their declared shapes. Two inputs' axes of one name are equal, as ONNX specifies, unless the name
      repeats within one shape, as in `[None, 3, None, None]`. Shapes declared on other values are ignored.
    - A Slice that ends at 10⁹ or beyond runs to the end of a symbolic axis.
    - Attention scores are finite.
    """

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
