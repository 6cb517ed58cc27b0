"""The forms that ONNX Runtime turns into its fastest kernels, where they differ from plain Q/DQ."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.builtin.onnxruntime import packing
from qcore.errors import InputError, listing
from qcore.execute.operators import find_weights
from qcore.graph.graph import Graph
from qcore.graph.operation import Body, Operation
from qcore.onnx.qdq import QdqWriter, Use
from qcore.onnx.shapes import Shapes
from qcore.plugin.entries import WeightInput
from qcore.quant.quantizer import SMALLEST_PEAK, Quantizer
from qcore.quant.spec import QuantSpec

_CLAMPS = ("Relu", "Clip", "Min")
#: The oldest ONNX Runtime that reads each opset after 22. These and those below were found by loading files in each.
_OPSET_RELEASES = {23: 23, 24: 24, 25: 24, 26: 25}
_NEWEST_RELEASE = 32
#: Weights that are saved on disk only are worth a note from this share of all that are quantized.
_NOTABLE_SHARE = 0.1
#: In weights: a quarter of a megabyte in float.
_TINY_TABLE = 1 << 16


def _is_byte(spec: QuantSpec) -> bool:
    return spec.kind == "int" and spec.bits <= 8


class RuntimeWriter(QdqWriter):
    # With session.x64quantprecision the runtime turns their weights to uint8, and fails on one that it meets twice.
    unshared_inputs = frozenset({"DequantizeLinear", "MatMulInteger", "DynamicQuantizeLSTM"})
    folds_constants = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        activations = (q for port, q in self.config.items() if port.value(self.original) not in self.original.constants)
        self._has_fp8 = any(quantizer.spec.kind != "int" for quantizer in activations)
        self._shapes = Shapes(self.original)
        self._ranged: dict[tuple[Body, str, QuantSpec], tuple[str, ...]] = {}
        #: By minor version of ONNX Runtime 1, what in the file needs that release.
        self._releases = {_NEWEST_RELEASE: "activations in FP8"} if self._has_fp8 else {}
        #: By layer, the number of weights that are decoded to float as the file loads.
        self._decoded_at_load = Counter[str]()
        self._layer = ""
        self._share_tables()

    def _share_tables(self) -> None:
        """Packed codes are unsigned. So are those of a table that may be tied to them, to be stored once."""
        constants, self.config = self.original.constants, self.config.copy()
        packed = {constants[port.value(self.original)].numel() for port, q in self.config.items() if q.input_block}
        for port, quantizer in self.config.items():
            table = constants.get(port.value(self.original)) if self.original[port.operation].kind == "Gather" else None
            if table is not None and table.numel() in packed and _is_byte(quantizer.spec):
                self.config.set(port, packing.unsigned(quantizer, table))

    def lower(self) -> Graph:
        graph, constants = super().lower(), self.original.constants
        values = (port.value(self.original) for port, _ in self.config.items())
        total = sum(constants[name].numel() for name in values if name in constants)
        if (decoded := self._decoded_at_load.total()) > _NOTABLE_SHARE * total:
            self.notes.append(
                f"{decoded / total:.0%} of the quantized weights are smaller on disk only, and take as much memory as "
                f"float once loaded: {listing((name for name, _ in self._decoded_at_load.most_common()), 3)}."
            )
        if graph.opset > 22:
            self._releases[_OPSET_RELEASES.get(graph.opset, _NEWEST_RELEASE)] = f"opset {graph.opset}"
        if self._releases:
            release = max(self._releases)
            self.notes.append(f"The file needs ONNX Runtime 1.{release} or newer, for {self._releases[release]}.")
        return graph

    @staticmethod
    def opset_for(spec: QuantSpec, use: Use) -> int:
        if use == "stored" and spec.kind == "int" and spec.bits > 4 and spec.granularity != "block":
            return 11  # Cast and Mul can decode it
        return QdqWriter.opset_for(spec, use)

    def write(self, operation: Operation) -> None:
        self.at(operation)
        self._layer = operation.name
        if operation.kind == "AveragePool" and all(map(operation.attributes.get, ("ceil_mode", "count_include_pad"))):
            self._releases[30] = "an AveragePool whose last windows older ones average wrongly"
        layout = next(iter(find_weights(self.registry, self.graph, operation)), None)
        data, weight = (self.config.input(operation, index) for index in (0, 1))
        self._check_axis(operation, layout)
        if self._has_fp8 and operation.kind in ("Relu", "Clip"):
            self._clamp_by_extremes(operation)
        if not data and self._is_sandwiched(operation):
            # A copy that the optimizer keeps. Else it would give an integer kernel to what must not have one.
            self.graph.set_input(operation, 0, self.emit("Sum", operation.inputs[0]))
        if layout and data and weight and self._is_integer_product(operation, data, weight):
            results = operation.outputs
            self._write_product(operation, layout, data, weight)
            self.write_outputs(operation, results)
        elif layout and weight and (block := self._packed_block(operation, weight)):
            self._write_packed(operation, layout, weight, block)
        elif operation.kind == "LSTM" and data and weight and data.spec.dynamic:
            self._write_lstm(operation)
            self.write_outputs(operation, operation.outputs)
        else:
            super().write(operation)

    def write_inputs(self, operation: Operation, layouts: list[WeightInput]) -> None:
        """Behind 16-bit activations, a DQ and a product would become a MatMulNBits that rounds them to 8 bits."""
        data, weight = (self.config.input(operation, index) for index in (0, 1))
        is_product = operation.kind in ("MatMul", "Gemm") and operation.input(1) in self.graph.constants
        if not (is_product and data and weight and data.spec.bits > 8):
            super().write_inputs(operation, layouts)
            return
        value = self.dequantize(self.codes(operation, operation.inputs[0], data), data)
        # Straight behind a DQ, the optimizer would quantize the decoded weight again, to one scale.
        self.graph.set_input(operation, 0, self.emit("Sum", value))
        self.graph.set_input(operation, 1, self.stored_weight(operation.inputs[1], weight))

    def _packed_block(self, operation: Operation, weight: Quantizer) -> int | None:
        weight_only = self.config.mode(self.original, self.original[operation.name]) == "weight-only"
        if weight_only and (weight.input_block or packing.is_four_bit_blocks(weight.spec)):
            return packing.kernel_block(self.graph, operation, weight.spec)
        return None

    def _write_packed(self, operation: Operation, layout: WeightInput, weight: Quantizer, block: int) -> None:
        value, matrix, addend, result = *operation.inputs[:2], operation.input(2), operation.outputs[0]
        shifted = packing.unsigned(weight, self.graph.constants[matrix])
        assert shifted.codes is not None
        codes, scale, zero_point = (packing.by_output(operation, part) for part in (shifted.codes, *self.grid(shifted)))
        bits, (channels, depth) = shifted.spec.bits, codes.shape
        blocks = channels, -(-depth // block)
        rows = packing.pack_rows(codes, bits, block)
        inputs: list[str | Tensor] = [value, rows.reshape(*blocks, -1), scale.contiguous()]
        if scale.shape != blocks:
            # Unoptimized, the kernel gives zeros for constant codes with computed scales. So compute both.
            inputs[1] = self.emit("Reshape", rows, torch.tensor([*blocks, -1]))
            inputs[2] = self.emit("Expand", scale, torch.tensor(blocks))
        if bits == 8:
            self._releases[23] = "packed 8-bit weights"
        if (zero_point != 1 << (bits - 1)).any():
            inputs.append(packing.pack_rows(zero_point.expand(blocks), bits))
        constant = None if layout.bias is None else self.graph.constant(operation, layout.bias)
        bias = self.config.bias(operation, layout, constant)
        # Level 4 is int8 arithmetic, and 1 is float32.
        sizes = {"K": depth, "N": channels, "bits": bits, "block_size": block}
        self.graph.replace(operation, "MatMulNBits", inputs, **sizes, accuracy_level=4 if weight.input_block else 1)
        operation.domain = "com.microsoft"
        self.graph.opsets.setdefault(operation.domain, 1)
        if addend and constant is None:
            self.emit("Add", self.after(result), addend, output=result)
        if bias is not None:
            self.add_bias(operation, result, bias.detach().cpu())

    def _is_sandwiched(self, operation: Operation) -> bool:
        """Whether it lies between a DQ and a Q, with nothing between that the optimizer moves them across."""
        graph, config, crossed = self.original, self.config, {*self.target.same_grid, *_CLAMPS, "Identity"}
        faulty = operation.kind == "AveragePool" and self.target.obstacle(graph, graph[operation.name])
        if not faulty and operation.kind not in ("Conv", "ConvTranspose", "Gemm"):
            return False
        before, after = graph[operation.name].inputs[0], graph[operation.name].outputs[0]
        while not config.source(graph, before) and (producer := graph.producer(before)) and producer.kind in crossed:
            before = producer.inputs[0]
        while (reader := graph.sole_consumer(after, *crossed)) and not config.input(reader):
            after = reader.outputs[0]
        return bool(config.source(graph, before)) and any(map(config.input, graph.consumers(after)))

    def _check_axis(self, operation: Operation, layout: WeightInput | None) -> None:
        """The runtime would fuse scales along the inputs of a square weight as if they were the outputs'."""
        weight = layout and self.config.input(operation, layout.index)
        if layout and weight and weight.spec.granularity == "channel" and layout.data is not None:
            rank = self.graph.constants[operation.inputs[layout.index]].ndim
            if self.config.input(operation, layout.data) and weight.spec.axis % rank != layout.axis:
                raise InputError(
                    f'the weight of "{operation.name}" has scales along axis {weight.spec.axis}, but ONNX Runtime\'s '
                    f"integer kernels take them along the output channels, axis {layout.axis}"
                )

    def _is_integer_product(self, operation: Operation, data: Quantizer, weight: Quantizer) -> bool:
        """MatMulInteger fuses whatever follows it, where a Q/DQ MatMul and a float bias would become a float Gemm."""
        if operation.kind == "Gemm":
            return data.spec.dynamic
        plain = _is_byte(data.spec) and _is_byte(weight.spec) and weight.spec.granularity != "block"
        if operation.kind != "MatMul" or not plain or self.graph.constants[operation.inputs[1]].ndim != 2:
            return False
        return data.spec.dynamic or operation.name in self.config.corrections or not self.config.output(operation)

    def _write_product(self, operation: Operation, layout: WeightInput, data: Quantizer, weight: Quantizer) -> None:
        value, matrix, result = *operation.inputs[:2], operation.outputs[0]
        scale: str | Tensor
        zero_point: str | Tensor
        if data.spec.dynamic:
            codes, scale, zero_point, *peaks = self._range_at_run_time(operation, value, data.spec)
        else:
            codes, (scale, zero_point), peaks = self.codes(operation, value, data), self.grid(data), []
        weight_scale, weight_zero = self.grid(weight)
        stored = self.constant_codes(matrix, weight, unpack=True, transpose=layout.axis == 0)
        factor = self.emit("Mul", scale, weight_scale) if isinstance(scale, str) else scale * weight_scale
        bias = self.config.bias(operation, layout, self.graph.constant(operation, 2))
        zero_points = [
            self.graph.add_constant("zero_point", z) if isinstance(z, Tensor) else z
            for z in (zero_point, weight_zero if weight_zero.any() else weight_zero.flatten()[0])
        ]
        operation.type, operation.attributes = "MatMulInteger", {}
        self.graph.rewire(operation, [codes, stored, *zero_points])
        product = self.emit("Cast", self.after(result), to=TensorProto.FLOAT)
        for multiplier in [factor, *peaks][:-1]:
            product = self.emit("Mul", product, multiplier)
        self.emit("Mul", product, [factor, *peaks][-1], output=result)
        if bias is not None:
            self.add_bias(operation, result, bias.detach().cpu())

    def _range_at_run_time(self, operation: Operation, value: str, spec: QuantSpec) -> tuple[str, ...]:
        """Codes, scale and zero point, made once for all the layers that read a value; per row, the peaks too."""
        key = self.graph.owner(operation), value, spec
        if key not in self._ranged:
            peaks = []
            if spec.granularity == "row":
                # Two reductions are faster than Abs and one, as they write nothing large.
                low, high = (self._along_rows(reduction, value) for reduction in ("ReduceMin", "ReduceMax"))
                peaks = [self.emit("Max", self.emit("Neg", low), high, torch.tensor(SMALLEST_PEAK))]
                value = self.emit("Div", value, peaks[0])
            self._ranged[key] = (*self.emit_all("DynamicQuantizeLinear", value, outputs=3), *peaks)
        return self._ranged[key]

    def _along_rows(self, reduction: str, value: str) -> str:
        if self.graph.opset >= 18:
            return self.emit(reduction, value, torch.tensor([-1]))
        return self.emit(reduction, value, axes=[-1])

    def _write_lstm(self, operation: Operation) -> None:
        inputs, grids = [operation.input(index) for index in range(8)], []
        for index in (1, 2):
            quantizer = self.config.input(operation, index)
            assert quantizer is not None
            directions = len(self.graph.constants[inputs[index]])
            inputs[index] = self.constant_codes(inputs[index], quantizer, unpack=True, transpose=True)
            grids += [p.reshape(directions, -1) if p.ndim else p.repeat(directions) for p in self.grid(quantizer)]
        operation.type, operation.domain = "DynamicQuantizeLSTM", "com.microsoft"
        operation.attributes.pop("layout", None)
        self.graph.opsets.setdefault(operation.domain, 1)
        self.graph.rewire(operation, inputs + [self.graph.add_constant("grid", part) for part in grids])

    def write_outputs(self, operation: Operation, results: tuple[str, ...]) -> None:
        """Clamp on the codes, or not at all where they saturate anyway: the kernel then always has its Q behind it."""
        source = self.original[operation.name]
        chain = [self.graph[member.name] for member in self.config.fused(self.original, source)]
        quantizer = self.config.output(chain[-1]) if chain else None
        if not quantizer or not self._clamps_codes(quantizer.spec) or any(m.kind not in _CLAMPS for m in chain):
            super().write_outputs(operation, results)
            return
        self.at(chain[-1])
        low, high = self._bounds(chain, quantizer)
        high = self._widened(high, chain[-1].outputs[0])
        codes = self._clamp(self.emit("QuantizeLinear", results[0], *self.grid(quantizer)), quantizer.spec, low, high)
        name = chain[-1].outputs[0]
        self.graph.rewire(chain[-1], outputs=[])
        self.finish(operation, codes, name, quantizer)
        for member in chain:
            self.graph.remove(member)

    def _widened(self, bound: Tensor, value: str) -> Tensor:
        """Min broadcasts a bound for each channel pixel by pixel. On a wide image, one for each row is much faster."""
        width = (self._shapes.shape(value) or (0,))[-1] if bound.ndim >= 3 and bound.shape[-1] == 1 else 0
        return bound.expand(*bound.shape[:-1], width) if isinstance(width, int) and 24 <= width <= 1024 else bound

    def _clamps_codes(self, spec: QuantSpec) -> bool:
        return _is_byte(spec) and self.graph.opset >= 12

    def _limits(self, operation: Operation) -> tuple[Tensor | None, list[Tensor]]:
        """The lower bound and the upper bounds of a clamping operation."""
        given = [self.graph.constant(operation, index) for index in range(1, max(len(operation.inputs), 3))]
        if operation.kind == "Min":
            return None, [bound for bound in given if bound is not None]
        return (torch.zeros(()) if operation.kind == "Relu" else given[0]), [b for b in given[1:] if b is not None]

    def _bounds(self, chain: list[Operation], quantizer: Quantizer) -> tuple[Tensor, Tensor]:
        """The codes that a run of clamps leaves, as min(max(code, low), high)."""
        low, high = torch.tensor(float(quantizer.spec.lowest)), torch.tensor(float(quantizer.spec.highest))
        for member in chain:
            lower, uppers = self._limits(member)
            if lower is not None:
                code = quantizer.encode(lower.reshape(())).float()
                low, high = torch.maximum(low, code), torch.maximum(high, code)
            for upper in uppers:
                high = torch.minimum(high, quantizer.encode(upper).float())
        return low, high

    def _clamp(self, codes: str, spec: QuantSpec, low: Tensor, high: Tensor) -> str:
        limits = torch.iinfo(spec.dtype)
        uniform = bool((high == high.max()).all())
        if low > limits.min or (uniform and high.max() < limits.max):
            codes = self.emit("Clip", codes, low.to(spec.dtype), high.max().to(spec.dtype))
        if not uniform:
            self._releases[24] = "a bound for each channel on codes"
        return codes if uniform else self.emit("Min", codes, high.to(spec.dtype))

    def _clamp_by_extremes(self, operation: Operation) -> None:
        """The optimizer deletes a Relu before an FP8 Q, and fails on a Clip there. It leaves Max and Min alone."""
        value = operation.inputs[0]
        if operation.kind == "Relu":
            value = self.emit("Max", value, self.emit("CastLike", torch.zeros(()), value))
        elif operation.input(1):
            value = self.emit("Max", value, operation.inputs[1])
        operation.type = "Min"
        self.graph.rewire(operation, filter(None, [value, operation.input(2)]))

    def quantize(self, value: str, quantizer: Quantizer) -> str:
        """Fewer than 8 bits ride in bytes, and so keep the integer kernels."""
        if not self._clamps_codes(quantizer.spec):
            return super().quantize(value, quantizer)
        codes = self.emit("QuantizeLinear", value, *self.grid(quantizer))
        return self._clamp(codes, quantizer.spec, *self._bounds([], quantizer))

    def constant_codes(self, name: str, quantizer: Quantizer, *, unpack: bool = False, transpose: bool = False) -> str:
        if quantizer.spec.bits <= 4:
            self._releases[23] = "4-bit weights that it widens as it loads them"
        return super().constant_codes(name, quantizer, unpack=unpack, transpose=transpose)

    def write_table(self, operation: Operation) -> None:
        """Decoding rows takes three more kernel calls, so a tiny table is decoded once, as the file loads."""
        if self.graph.constants[table := operation.inputs[0]].numel() > _TINY_TABLE:
            super().write_table(operation)
        elif quantizer := self.config.input(operation):
            self.graph.set_input(operation, 0, self.stored_weight(table, quantizer))

    def stored_weight(self, name: str, quantizer: Quantizer) -> str:
        self._decoded_at_load[self._layer] += self.graph.constants[name].numel()
        return super().stored_weight(name, quantizer)

    def integer_weight(self, name: str, quantizer: Quantizer) -> str:
        """Four bits are widened to bytes as the file loads, since only those have integer kernels."""
        unpack = quantizer.spec.granularity != "block"
        return self.dequantize(self.constant_codes(name, quantizer, unpack=unpack), quantizer)


class WebWriter(RuntimeWriter):
    """ONNX Runtime's build for WebAssembly has no Cast from integers of 4 or 16 bits, so these are stored in bytes."""

    def constant_codes(self, name: str, quantizer: Quantizer, *, unpack: bool = False, transpose: bool = False) -> str:
        if quantizer.spec.bits > 4:
            return super().constant_codes(name, quantizer, transpose=transpose)
        codes = quantizer.encode(self.graph.constants[name]).cpu()
        return self.graph.add_constant(f"{name}_codes", codes.mT if transpose else codes)

    def write_table(self, operation: Operation) -> None:
        if (quantizer := self.config.input(operation)) and quantizer.spec.bits > 8:
            self.graph.set_input(operation, 0, self.stored_weight(operation.inputs[0], quantizer))
        else:
            super().write_table(operation)

    def as_floats(self, codes: str | Tensor) -> str:
        values = self.graph.constants.get(codes) if isinstance(codes, str) else codes
        if values is None or values.itemsize == 1:
            return super().as_floats(codes)
        high = super().as_floats((values.int() >> 8).to(torch.int8 if values.is_signed() else torch.uint8))
        low = super().as_floats((values.int() & 255).to(torch.uint8))
        return self.emit("Add", self.emit("Mul", high, torch.tensor(256.0)), low)
