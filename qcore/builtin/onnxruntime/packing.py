"""Matrices that stay as codes in memory, for ONNX Runtime's MatMulNBits.

Its fast kernels round the float input to int8, with a scale for each block. Without that it is exact and slower, and
with 8-bit weights so slow that decoding them as the file loads is better.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qcore.calibration.channels import observe_inputs
from qcore.execute.layer import Layer
from qcore.execute.layouts import columns_axis
from qcore.execute.samples import Feed
from qcore.graph import paging
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.quantizer import Quantizer, round_in_blocks
from qcore.quant.spec import QuantSpec

_BLOCKS = (16, 32, 64, 128, 256)
#: For weights that have no blocks of their own. It is llama.cpp's, and short enough to fence in an outlying channel.
_DEFAULT_BLOCK = 32
#: A matrix of this many weights takes 1 MB in float. Smaller ones keep the file free of ONNX Runtime's own operators.
_LARGE = 1 << 18
#: Four-bit blocks stay packed at any size. Up to this one, the time to be gained is not worth any accuracy.
_LARGE_IN_BLOCKS = 1 << 16
#: Rounding the input is harmless if its noise is this small against the weights' (1 dB), or the output (36 dB).
_SHARE_OF_NOISE, _SHARE_OF_SIGNAL = 0.25, 10**-3.6
_SAMPLES, _ROWS = 4, 64


def kernel_block(graph: Graph, operation: Operation, spec: QuantSpec) -> int | None:
    """The block in which MatMulNBits would hold a layer's weight; None if it cannot."""
    layer = Layer.of(graph, operation)
    if layer is None or not layer.is_dense or layer.gain != 1 or operation.attributes.get("beta", 1) != 1:
        return None
    if spec.kind != "int" or spec.bits > 8:
        return None
    along_inputs = spec.axis % 2 == layer.feature_axis
    if spec.granularity == "block":
        return spec.block if along_inputs and spec.block in _BLOCKS else None
    return None if spec.granularity == "channel" and along_inputs else _DEFAULT_BLOCK


def is_four_bit_blocks(spec: QuantSpec) -> bool:
    """Whether the exact kernel is fast enough for a format."""
    return spec.granularity == "block" and spec.bits <= 4


def unsigned(quantizer: Quantizer, weight: Tensor) -> Quantizer:
    """The same values in codes from 0 up, of 4 or 8 bits."""
    spec = quantizer.spec
    assert quantizer.scale is not None
    bits = 4 if spec.bits <= 4 else 8
    offset = 1 << (bits - 1) if spec.signed else 0
    zero_point = torch.zeros_like(quantizer.scale) if quantizer.zero_point is None else quantizer.zero_point
    codes = (quantizer.encode(weight).short() + offset).to(torch.uint8).cpu()
    paging.release(weight)
    spec = replace(spec, bits=bits, signed=False, narrow=False, pair_bound=False)
    return Quantizer(spec, quantizer.scale.detach().cpu(), zero_point.detach().cpu() + offset, codes)


def by_output(operation: Operation, tensor: Tensor) -> Tensor:
    """A weight's codes, scales or zero points, with a row for each output channel or one for all."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    return tensor.movedim(columns_axis(operation), 0)


def pack_rows(codes: Tensor, bits: int, block: int = 1) -> Tensor:
    """Rows filled up to whole blocks and bytes. Of two 4-bit codes, the first is in the low half of their byte."""
    codes = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % max(block, 8 // bits)))
    return (codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


@dataclass(frozen=True)
class PackMatrices:
    """For ONNX Runtime: keep weight-only matrices as codes in memory, on kernels that round their input to 8 bits.

    With samples, a layer that this rounding would harm keeps exact arithmetic.

    The kernel is MatMulNBits, and the summary's figures include its rounding. Other weights are decoded as the file
    loads. The summary names them, and the release of ONNX Runtime that the file needs if that is above 1.22.
    """

    def run(self, job: Job) -> None:
        self.repeat(job, set(job.layers()))

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        if job.target.name != "onnxruntime" or job.target.max_opset:  # a cap is for a runtime that may lack the kernel
            return
        blocks = {}
        for layer in job.executor().layers(operations):
            quantizer = layer.quantizer
            if quantizer is None or job.config.mode(job.graph, layer.operation) != "weight-only":
                continue
            quantizer.input_block, block = 0, kernel_block(job.graph, layer.operation, quantizer.spec)
            large = _LARGE_IN_BLOCKS if is_four_bit_blocks(quantizer.spec) else _LARGE
            if block and layer.weight.numel() > large:
                blocks[layer] = quantizer, block
        harmed = _harmed(job, blocks) if blocks and job.data else set()
        for layer, (quantizer, block) in blocks.items():
            quantizer.input_block = 0 if layer in harmed else block


@torch.no_grad()
def _harmed(job: Job, blocks: dict[Layer, tuple[Quantizer, int]]) -> set[Layer]:
    rows: dict[Layer, list[Tensor]] = defaultdict(list)
    harmed, feeds = set(), job.fitting(_SAMPLES)

    def keep_some(layer: Layer, value: Tensor, _: Feed) -> None:
        seen = value.reshape(-1, value.shape[-1])
        rows[layer].append(seen[:: math.ceil(len(seen) * len(feeds) / _ROWS)].clone())

    observe_inputs(job, feeds, {layer.operation: partial(keep_some, layer) for layer in blocks})
    for layer, parts in rows.items():
        (quantizer, block), x = blocks[layer], torch.cat(parts).cpu()
        exact, rounded = layer.matrix[0], layer.to_matrix(quantizer(layer.weight))[0]
        products = (x @ exact, x @ (rounded - exact), (round_in_blocks(x, block) - x) @ exact)
        signal, of_weights, of_inputs = (float(product.square().sum()) for product in products)
        paging.release(layer.weight)
        if of_inputs > max(_SHARE_OF_NOISE * of_weights, _SHARE_OF_SIGNAL * signal):
            harmed.add(layer)
    return harmed
