"""Local rewrites that leave fewer and plainer operations."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from qcore.builtin.simplify.affine import ARITHMETIC
from qcore.builtin.simplify.constants import ConstantFolder
from qcore.builtin.simplify.fused import expand_fused
from qcore.builtin.simplify.rewrites import activations, idle, layers, movement, selection, slicing
from qcore.builtin.simplify.rewrites.duplicates import merge_duplicates
from qcore.builtin.simplify.rewrites.rewriter import VIEWS, Rewriter
from qcore.graph.operation import Operation
from qcore.onnx.shapes import BROADCASTING, Shapes
from qcore.pipeline.job import Job

log = logging.getLogger(__name__)

#: Each rewrite, in the order in which they are tried, and the operators that it is for.
_REWRITES: dict[Callable[[Rewriter, Operation], bool], tuple[str, ...]] = {
    idle.identity: ("Identity",),
    idle.dropout: ("Dropout",),
    idle.cast: ("Cast",),
    idle.same_shape: ("Expand", "Tile", *VIEWS),
    idle.single_part: ("Concat", "Split", "Sum", "Mean", "Max", "Min"),
    idle.no_padding: ("Pad",),
    idle.neutral_operand: tuple(idle.NEUTRAL),
    idle.needless_expand: BROADCASTING,
    idle.zero_state: ("LSTM", "GRU", "RNN"),
    idle.nan_guard: ("Where",),
    movement.constant_target: ("Reshape",),
    movement.skip_view: VIEWS,
    movement.merge_transposes: ("Transpose",),
    movement.shorten_run: ("Transpose", *VIEWS),
    movement.pick_by_slicing: ("Gather",),
    slicing.whole_slice: ("Slice",),
    slicing.read_at_the_source: ("Slice", "Gather"),
    slicing.merge_concats: ("Concat",),
    slicing.assign_by_concat: ("ScatterND",),
    activations.clip_as_relu: ("Clip",),
    activations.known_activation: ("Mul", "Div"),
    layers.pad_into_conv: ("Conv",),
    layers.plain_gemm: ("Gemm",),
    layers.one_hot_lookup: ("MatMul",),
    layers.matmul_bias: ("Add",),
    layers.arithmetic_into_layer: ARITHMETIC,
    layers.scale_into_matmul: ("Mul", "Div"),
    layers.mean_as_pool: ("ReduceMean",),
    layers.undilated_pool: ("AveragePool",),
    selection.select_early: ("Gather",),
}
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
        expand_fused(graph)
        graph.prune()
        with torch.no_grad():
            for _ in range(_SWEEPS):
                rewritten = _sweep(Rewriter(graph, job.executor(quantized=False), Shapes(graph)))
                merged = merge_duplicates(graph, job.registry)
                graph.prune()
                if not (rewritten or merged):
                    break


def _sweep(at: Rewriter) -> bool:
    folder, changed = ConstantFolder(at.graph, at.executor, at.shapes), False
    for operation in at.graph.walk():
        if operation not in at.graph:
            continue
        if folder.fold(operation):
            changed = True
            continue
        kind = operation.kind
        for rewrite, kinds in _REWRITES.items():
            if kind not in kinds or (at.graph.opset < 13 and rewrite not in _AT_ANY_OPSET):
                continue
            if operation in at.graph and operation.kind == kind and rewrite(at, operation):
                log.debug('%s rewrote the %s "%s"', rewrite.__name__, kind, operation.name)
                changed = True
    return changed
