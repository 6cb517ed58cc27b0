"""What a file shows, on any CPU, of integer kernels that give wrong numbers without an error."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from qcore.builtin.onnxruntime.verify.kernels import INTEGER, LayerKernel, input_quantizer
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.execute.layouts import columns_axis
from qcore.graph.operation import Operation
from qcore.quant.spec import PAIR_LIMIT

#: Scales are float32 products, or rounded to float16.
_SCALE_TOLERANCE = 1e-2


def saturating(file: QuantizedFile, layers: list[LayerKernel]) -> list[str]:
    """The integer layers in which two neighbouring weights can overflow the 16-bit sums of x86 without VNNI."""
    return [
        layer.operation.name
        for layer in layers
        if layer.mode == "integer" and any(map(_breaks_bound, _signed_rows(file, layer.operation)))
    ]


def _breaks_bound(rows: Tensor) -> bool:
    even = rows.shape[-1] // 2 * 2
    return bool(((rows[..., 0:even:2].short() + rows[..., 1:even:2]).abs() > PAIR_LIMIT).any())


def _signed_rows(file: QuantizedFile, operation: Operation) -> Iterator[Tensor]:
    """Each int8 weight, with its last axis in the order in which the kernel sums."""
    if operation.type in INTEGER:
        weights = [file.constant(operation.input(index)) for index in INTEGER[operation.type]]
    else:
        source = file.producer(operation.input(1), "DequantizeLinear")
        weights = [file.constant(source.input(0))] if source else []
    for codes in weights:
        if codes is None or codes.dtype != torch.int8 or codes.ndim < 2:
            continue
        if "Conv" not in operation.type:
            yield codes.movedim(columns_axis(operation), -2)
        elif codes.shape[:2] != (operation.attributes.get("group", 1), 1):  # depthwise kernels widen first
            yield codes.movedim(1, -1).flatten(1)


def mistakes(file: QuantizedFile, layers: list[LayerKernel]) -> list[str]:
    """Q/DQ patterns that the optimizer fuses into a kernel that computes something else."""
    found = []
    for operation in (layer.operation for layer in layers if layer.mode == "integer"):
        data, weight = (input_quantizer(file, operation, index) for index in range(2))
        if operation.type in INTEGER or not data or not weight or weight.codes is None:
            continue
        assert data.scale is not None
        assert weight.scale is not None
        bias, rank = file.producer(operation.input(2), "DequantizeLinear"), weight.codes.ndim
        axis = weight.spec.axis % rank
        channels = 0 if operation.type == "Conv" else columns_axis(operation) % rank
        if weight.scale.ndim and axis != channels:
            found.append(
                f'the weight of "{operation.name}" has scales along axis {axis}, but its integer kernel applies '
                f"them along the output channels, axis {channels}"
            )
        elif bias and (bias_scale := file.constant(bias.input(1))) is not None:
            ratio = bias_scale.double().flatten() / (data.scale.double() * weight.scale.double().flatten())
            if ((ratio - 1).abs() > _SCALE_TOLERANCE).any():
                found.append(
                    f'the bias of "{operation.name}" has a scale other than input scale × weight scale, '
                    "which its integer kernel assumes"
                )
    return found
