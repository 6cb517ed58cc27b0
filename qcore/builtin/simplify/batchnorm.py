"""Folding BatchNormalization into the layer before it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qcore.builtin.simplify.affine import absorb, fold_affine, fold_arithmetic, foldable_layer
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.shapes import Shapes
from qcore.pipeline.job import Job


@dataclass(frozen=True)
class FoldBatchNorm:
    """Fold each BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul that feeds only it.

    A MatMul must have two dimensions.
    """

    def run(self, job: Job) -> None:
        graph, shapes = job.graph, Shapes(job.graph)
        folded: set[Operation] = set()
        for operation in graph.walk():
            if operation.kind == "BatchNormalization":
                _fold(graph, shapes, operation, folded)
            elif any(graph.producer(name) in folded for name in operation.inputs):
                fold_arithmetic(graph, operation)  # Caffe's scale and shift are operations of their own
        graph.prune()


def _as_affine(graph: Graph, norm: Operation) -> tuple[Tensor, Tensor] | None:
    """The factor and shift of each channel, unless it is training or its statistics are computed."""
    given = [graph.constants[name].double() for name in norm.inputs[1:] if name in graph.constants]
    if len(given) != 4 or any(norm.outputs[1:]) or norm.attributes.get("training_mode"):
        return None
    scale, shift, mean, variance = given
    factor = scale / (variance + norm.attributes.get("epsilon", 1e-5)).sqrt()
    return factor, shift - mean * factor


def _fold(graph: Graph, shapes: Shapes, norm: Operation, folded: set[Operation]) -> None:
    layer, affine = foldable_layer(graph, graph.producer(norm.inputs[0])), _as_affine(graph, norm)
    if layer is None or affine is None or graph.sole_consumer(norm.inputs[0]) is not norm:
        return
    operation, (factor, shift) = layer.operation, affine
    if factor.shape != (layer.output_channels,):
        return
    if operation.kind == "MatMul":
        # BatchNormalization works along axis 1, which holds a MatMul's channels only in a matrix.
        if shapes.rank(layer.input) != 2:
            return
        graph.replace(operation, "Gemm", [*operation.inputs, torch.zeros_like(factor, dtype=layer.weight.dtype)])
    if fold_affine(layer, factor, shift):
        absorb(graph, operation, norm)
        folded.add(operation)
