"""The Q/DQ form that vendors' compilers read."""

from __future__ import annotations

from typing import Any

import torch

import qcore
from qcore.onnx import QdqWriter
from qcore_targets.shifts import bias_shift

_BIAS_TYPES = {8: torch.int8, 32: torch.int32}


class ChipWriter(QdqWriter):
    # ONNX Runtime checks these files, and with exact arithmetic it fails on an int8 constant that it meets twice.
    unshared_inputs = frozenset({"DequantizeLinear"})

    def write_bias(self, operation: qcore.Operation, layout: qcore.WeightInput) -> None:
        """An integer layer's bias is integer behind 16-bit inputs too, and is shifted if it has fewer than 32 bits."""
        data, weight = self.config.input(operation, 0), self.config.input(operation, layout.index)
        integer = self.config.integer_bias and data and weight and data.spec.kind == weight.spec.kind == "int"
        if not (integer and data and weight) or layout.bias is None or weight.spec.granularity == "block":
            super().write_bias(operation, layout)
            return
        bias = self.config.bias(operation, layout, self.graph.constant(operation, layout.bias))
        if bias is None:
            return
        bias, scale, bits = bias.detach().cpu(), self.grid(data)[0] * self.grid(weight)[0], self.config.bias_bits
        if bits < 32:
            scale = scale * 2.0 ** bias_shift(bias / scale, bits)
        limit = 2 ** (bits - 1) - 1
        codes = (bias.double() / scale).round().clamp(-limit, limit).to(_BIAS_TYPES[bits])
        axis: dict[str, Any] = {"axis": 0} if scale.ndim else {}
        stored = self.graph.add_constant(f"{operation.name}_bias", codes)
        decoded = self.emit("DequantizeLinear", stored, scale, torch.zeros_like(scale, dtype=codes.dtype), **axis)
        self.graph.set_input(operation, layout.bias, decoded)
