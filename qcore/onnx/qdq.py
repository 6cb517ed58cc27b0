"""Lowering a graph and its config to QuantizeLinear and DequantizeLinear nodes around real integers."""

from __future__ import annotations

from typing import Any, Literal

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.errors import InputError
from qcore.execute.operators import find_weights
from qcore.graph import paging
from qcore.graph.graph import Graph
from qcore.graph.operation import Body, Operation, ValueType
from qcore.graph.tensors import Nibbles
from qcore.graph.writing import set_property
from qcore.onnx import halves
from qcore.onnx.compact import compact
from qcore.onnx.opset import convert_opset
from qcore.plugin.entries import WeightInput
from qcore.plugin.registry import Registry
from qcore.quant.config import Port, QuantConfig, bias_codes
from qcore.quant.formats import STANDARD
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec
from qcore.quant.target import Role, Target

#: What a quantizer is on: an activation, a weight for an integer kernel, or one that is only stored as integers.
Use = Literal["activation", "weight", "stored"]


def _is_codebook(spec: QuantSpec) -> bool:
    return spec.format.levels(spec) is not None


class QdqWriter:
    """Writes the plain Q/DQ form. A backend overrides the steps for which its runtime has a better one.

    `graph` is a copy that is edited in place; new nodes go in front of the operation that is being written.
    """

    #: Operators whose int8 inputs the runtime rewrites one reader at a time, so that no two may share one.
    unshared_inputs: frozenset[str] = frozenset()
    #: Whether it folds constant nodes as it loads a file. If so, equal weights of those are stored once.
    folds_constants: bool = False
    #: Whether a float16 model is written in float16, for a runtime that takes its precision from the file.
    keeps_float16: bool = False

    def __init__(self, graph: Graph, config: QuantConfig, target: Target, registry: Registry | None = None) -> None:
        self._is_half = self.keeps_float16 and graph.annotations.float32_operations is not None
        config = halves.with_half_scales(config) if self._is_half else config
        self.original, self.config, self.target = graph, config, target
        self.registry = registry or Registry()
        for port, quantizer in config.items():
            self._require(quantizer.spec, self._use(port))
        needed = max((self.opset_for(q.spec, self._use(port)) for port, q in config.items()), default=0)
        needed = max(needed, halves.HALF_OPSET if self._is_half else 0)
        if target.max_opset and needed > target.max_opset:
            raise InputError(f"the formats need opset {needed}, above the cap of {target.max_opset}")
        opset = min(max(graph.opset, needed), target.max_opset or 1 << 30)
        self.graph = graph.copy() if opset == graph.opset else convert_opset(graph, opset)
        #: Sentences for the user about how the file differs from what they might expect.
        self.notes: list[str] = []
        self._codes: dict[tuple[Body, str, Quantizer], str] = {}
        self._decoded: dict[tuple[str, Quantizer], str] = {}
        self._cursor: Operation | None = None

    def _use(self, port: Port) -> Use:
        graph = self.original
        if port.value(graph) not in graph.constants:
            return "activation"
        return "stored" if self.config.mode(graph, graph[port.operation]) == "weight-only" else "weight"

    def can_write(self, spec: QuantSpec, use: Use) -> bool:
        """Whether it has nodes that decode a number format: ONNX's own, or a constant in a codebook."""
        return spec.format.name in STANDARD or (use != "activation" and _is_codebook(spec))

    def _require(self, spec: QuantSpec, use: Use) -> None:
        role: Role = "activations" if use == "activation" else "weights"
        if not (self.target.stores(spec.format, role) and self.can_write(spec, use)):
            raise InputError(f'the backend {self.target.name} cannot store {role} in the format "{spec.format.name}"')

    @staticmethod
    def opset_for(spec: QuantSpec, use: Use) -> int:
        """The oldest opset that has a format."""
        if (
            spec.kind != "int"
            or spec.bits > 8
            or spec.granularity == "block"
            or (use != "activation" and spec.bits <= 4)
        ):
            return 21
        return 13 if spec.granularity == "channel" else 11

    def lower(self) -> Graph:
        """The graph that the file holds."""
        for operation in self.graph.walk():
            if operation in self.graph and operation.name in self.original:
                self.write(operation)
        if self.target.integer_io:
            self._expose_codes()
        self.graph.prune()
        if self._is_half and not halves.narrow(self.graph):
            self.notes.append("The float16 model is written in float32, as it has control flow or unknown operators.")
        compact(
            self.graph,
            keep={port.operation for port, _ in self.config.items()} | set(self.config.reasons),
            unshared_inputs=self.unshared_inputs,
            folds=self.folds_constants,
        )
        roundings = {q.spec.rounding for port, q in self.config.items() if self._use(port) == "activation"}
        for rounding in sorted(roundings - {"half_even"}):
            self.notes.append(
                f"Rounding {rounding} holds in the simulator and stored weights; QuantizeLinear rounds half to even."
            )
        return self.graph

    def write(self, operation: Operation) -> None:
        self.at(operation)
        layouts, grid = find_weights(self.registry, self.graph, operation), self.config.output(operation)
        if operation.kind == "Identity" and grid and grid is self.config.input(operation):
            codes, name = self.codes(operation, operation.inputs[0], grid), operation.outputs[0]
            self.graph.rewire(operation, outputs=[])
            self.finish(operation, codes, name, grid)
            return
        table = layouts and layouts[0].data is None and self.config.input(operation, layouts[0].index)
        if table and table.spec.format.name in STANDARD and table.spec.granularity != "block":
            self.write_table(operation)
        else:
            self.write_inputs(operation, layouts)
        results = operation.outputs
        if layouts:
            self.write_bias(operation, layouts[0])
        self.write_outputs(operation, results)

    def at(self, operation: Operation) -> None:
        """Put the nodes that follow in front of this operation."""
        self._cursor = operation

    def emit(self, type: str, *inputs: str | Tensor, output: str | None = None, **attributes: Any) -> str:
        return self.emit_all(type, *inputs, outputs=[output] if output else 1, **attributes)[0]

    def emit_all(
        self, type: str, *inputs: str | Tensor, outputs: list[str] | int, **attributes: Any
    ) -> tuple[str, ...]:
        return self.graph.add(type, inputs, outputs, before=self._cursor, **attributes).outputs

    def after(self, value: str) -> str:
        """Make room behind a value's producer. It gets a new name, and the next nodes must produce the old one."""
        producer, raw = self.graph.producer(value), self.graph.unique_name(f"{value}_raw")
        assert producer is not None
        self.graph.rewire(producer, outputs=(raw if name == value else name for name in producer.outputs))
        self.at(self.graph.add("Identity", [], [], after=producer))  # a marker, which nothing reads and pruning drops
        return raw

    def write_inputs(self, operation: Operation, layouts: list[WeightInput]) -> None:
        mode, weights = self.config.mode(self.original, self.original[operation.name]), {w.index for w in layouts}
        for index, name in enumerate(operation.inputs):
            if (quantizer := self.config.input(operation, index)) is None:
                continue
            if name not in self.graph.constants:
                value = self.dequantize(self.codes(operation, name, quantizer), quantizer)
            elif _is_codebook(quantizer.spec) or (
                index in weights and (mode == "weight-only" or quantizer.spec.groups > 1)
            ):
                value = self.stored_weight(name, quantizer)
            else:
                value = self.integer_weight(name, quantizer)
            self.graph.set_input(operation, index, value)

    def write_outputs(self, operation: Operation, results: tuple[str, ...]) -> None:
        """Quantize an operation's outputs, given by the names they had before any node was put behind it."""
        for index, name in enumerate(results):
            if quantizer := self.config.output(operation, index):
                self.finish(operation, self.quantize(self.after(name), quantizer), name, quantizer)

    def finish(self, operation: Operation, codes: str, name: str, quantizer: Quantizer) -> None:
        """Decode an operation's output under its own name, and remember its codes for those who read them."""
        self._codes[self.graph.owner(operation), name, quantizer] = codes
        self._decoded[codes, quantizer] = self.emit("DequantizeLinear", codes, *self.grid(quantizer), output=name)

    def write_bias(self, operation: Operation, layout: WeightInput) -> None:
        stored = None if layout.bias is None else self.graph.constant(operation, layout.bias)
        if layout.bias is not None and operation.input(layout.bias) and stored is None:
            return  # computed at run time
        bias, scale = self.config.bias(operation, layout, stored), self.config.bias_scale(operation, layout)
        if bias is None:
            return
        bias = bias.detach().cpu()
        if layout.bias is None:
            self.add_bias(operation, operation.outputs[0], bias.reshape(-1, *[1] * (-1 - (layout.output_axis or -1))))
        elif scale is None:
            self.graph.set_constant(operation, layout.bias, bias)
        else:
            scale = scale.detach().cpu()
            codes = self.graph.add_constant(f"{operation.name}_bias", bias_codes(bias, scale).to(torch.int32))
            axis: dict[str, Any] = {"axis": 0} if scale.ndim else {}
            self.graph.set_input(operation, layout.bias, self.emit("DequantizeLinear", codes, scale, **axis))

    def add_bias(self, operation: Operation, result: str, bias: Tensor) -> None:
        """Add to the result of an operator that has no bias input: within the Add behind it, or as a new one."""
        adder = None if self.config.output(operation) else self.graph.sole_consumer(result, "Add")
        if adder and not self.config.input(adder, 0) and not self.config.input(adder, 1):
            for index in (0, 1):
                if (addend := self.graph.constant(adder, index)) is not None:
                    self.graph.set_constant(adder, index, addend + bias)
                    return
        self.emit("Add", self.after(result), bias, output=result)

    def write_table(self, operation: Operation) -> None:
        """Look the codes up first, so that only the rows in use are ever decoded."""
        table, indices = operation.inputs
        quantizer = self.config.input(operation)
        assert quantizer is not None
        scale, zero_point = (part.detach().cpu() for part in quantizer.grid(self.graph.constants[table]))

        def rows(parameter: Tensor) -> str | Tensor:
            return self.emit("Gather", parameter, indices) if parameter.ndim else parameter

        codes = self.constant_codes(table, quantizer, unpack=True)
        if quantizer.spec.kind != "int":  # Gather takes no FP8
            codes = self.emit("Cast", codes, to=TensorProto.FLOAT)
        decoded = self.emit("Cast", self.emit("Gather", codes, indices), to=TensorProto.FLOAT)
        if (zero_point == zero_point.max()).all():
            zero_point = zero_point.max()
        decoded = self.emit("Sub", decoded, rows(zero_point)) if zero_point.any() else decoded
        operation.type, operation.attributes = "Mul", {}
        factor = rows(scale)
        self.graph.rewire(
            operation, [decoded, self.graph.add_constant("scale", factor) if isinstance(factor, Tensor) else factor]
        )

    def codes(self, operation: Operation, value: str, quantizer: Quantizer) -> str:
        """The codes of a value that an operation reads, made once in each body."""
        key = self.graph.owner(operation), value, quantizer
        if quantizer.spec.dynamic:
            raise InputError(f'{self.target.name} cannot take the range of "{operation.name}" at run time')
        if key not in self._codes:
            self._codes[key] = self.quantize(value, quantizer)
        return self._codes[key]

    def quantize(self, value: str, quantizer: Quantizer) -> str:
        spec = quantizer.spec
        if spec.kind == "int" and (spec.lowest, spec.highest) != (
            torch.iinfo(spec.dtype).min,
            torch.iinfo(spec.dtype).max,
        ):
            scale, zero_point = (part.detach().cpu() for part in quantizer.grid(torch.empty(())))
            value = self.emit("Clip", value, (spec.lowest - zero_point) * scale, (spec.highest - zero_point) * scale)
        return self.emit("QuantizeLinear", value, *self.grid(quantizer))

    def dequantize(self, codes: str, quantizer: Quantizer) -> str:
        if (codes, quantizer) not in self._decoded:
            spec, (scale, zero_point) = quantizer.spec, self.grid(quantizer)
            layout: dict[str, Any] = {"axis": spec.axis} if scale.ndim else {}
            layout |= {"block_size": spec.block} if spec.granularity == "block" else {}
            if isinstance(self.graph.constants.get(codes), Nibbles):
                zero_point = zero_point.as_subclass(Nibbles)
            self._decoded[codes, quantizer] = self.emit("DequantizeLinear", codes, scale, zero_point, **layout)
        return self._decoded[codes, quantizer]

    def grid(self, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
        """A quantizer's scale and zero point, as a file stores them."""
        if quantizer.scale is None:
            raise InputError(f"a quantizer ({quantizer.spec}) has no scale yet: calibrate it before the export")
        scale = quantizer.scale.detach().cpu()
        zero_point = torch.zeros_like(scale) if quantizer.zero_point is None else quantizer.zero_point.detach().cpu()
        return scale, zero_point.to(quantizer.spec.dtype)

    def constant_codes(self, name: str, quantizer: Quantizer, *, unpack: bool = False, transpose: bool = False) -> str:
        """Store a constant's codes, in four bits where they fit. `unpack` widens those to bytes when the file loads."""
        spec, codes = quantizer.spec, quantizer.encode(self.graph.constants[name]).cpu()
        paging.release(self.graph.constants[name])
        codes = codes.transpose(-1, -2) if transpose else codes
        if spec.bits > 4:
            return self.graph.add_constant(f"{name}_codes", codes)
        packed = self.graph.add_constant(f"{name}_codes", codes.as_subclass(Nibbles))
        return (
            self.emit("Cast", packed, to=TensorProto.INT8 if spec.signed else TensorProto.UINT8) if unpack else packed
        )

    def integer_weight(self, name: str, quantizer: Quantizer) -> str:
        """A constant for an integer kernel."""
        return self.dequantize(self.constant_codes(name, quantizer), quantizer)

    def stored_weight(self, name: str, quantizer: Quantizer) -> str:
        """A weight for a float kernel. Runtimes fold Cast and Mul when they load a file, but run a DQ on every call."""
        spec, shape = quantizer.spec, self.graph.constants[name].shape
        codes, (scale, zero_point) = self.constant_codes(name, quantizer), self.grid(quantizer)
        if (levels := spec.format.levels(spec)) is not None:
            values = self.emit("Gather", levels, self.emit("Cast", codes, to=TensorProto.INT64))
        elif spec.granularity == "block" and not self.folds_constants:
            return self.dequantize(codes, quantizer)
        else:
            values = self.as_floats(codes)
            if zero_point.float().any():
                values = self.emit("Sub", values, self.as_floats(self._spread(zero_point, spec, shape)))
        return self.emit("Mul", values, self._spread(scale, spec, shape))

    def as_floats(self, codes: str | Tensor) -> str:
        """Stored codes or zero points, as the same numbers in float."""
        return self.emit("Cast", codes, to=TensorProto.FLOAT)

    def _spread(self, parameter: Tensor, spec: QuantSpec, shape: torch.Size) -> str | Tensor:
        """Scales or zero points that broadcast against a weight. Those of blocks are repeated as the file loads."""
        if spec.granularity != "block":
            return spec.expand(parameter, shape)
        length, block = torch.tensor(shape[spec.axis]), torch.tensor(spec.block)
        owners = self.emit("Div", self.emit("Range", torch.tensor(0), length, torch.tensor(1)), block)
        return self.emit("Gather", parameter, owners, axis=spec.axis)

    def _expose_codes(self) -> None:
        """Make the model take and give codes, under the names that the floats had."""
        graph = self.graph
        for name, kind in graph.inputs.items():
            quantizer = next((q for (body, value, q) in self._codes if body is graph and value == name), None)
            if quantizer is None:
                if kind.dtype == torch.float32 and graph.consumers(name):
                    raise InputError(f'the input "{name}" has no grid; quantize with integer_io to give it one')
                continue
            codes = self._codes[graph, name, quantizer]
            chain = graph.producer(codes)
            graph.replace_uses(name, decoded := graph.unique_name(f"{name}_decoded"))
            self.at(graph.operations[0])
            self.emit("DequantizeLinear", name, *self.grid(quantizer), output=decoded)
            if chain and chain.inputs[0] == decoded:
                graph.bypass(chain, name)
            graph.inputs[name] = self._exposed("input", name, kind, quantizer)
        for name, kind in graph.outputs.items():
            if (quantizer := self.config.source(self.original, name)) and (decoder := graph.producer(name)):
                codes, decoded = decoder.inputs[0], graph.unique_name(f"{name}_decoded")
                graph.replace_uses(name, decoded)
                graph.rewire(decoder, outputs=[decoded])
                graph.bypass(graph.add("Identity", [codes], [name]))
                graph.outputs[name] = self._exposed("output", name, kind, quantizer)
            elif kind.dtype == torch.float32 and self.original.producer(name):
                raise InputError(f'the output "{name}" has no grid; quantize with integer_io to give it one')

    def _exposed(self, side: str, name: str, kind: ValueType, quantizer: Quantizer) -> ValueType:
        scale, zero_point = self.grid(quantizer)
        grid = f"scale={float(scale):.9g},zero_point={float(zero_point):g}"
        set_property(self.graph, f"qcore.{side}.{name}", grid)
        self.notes.append(f'The {side} "{name}" is {str(zero_point.dtype).removeprefix("torch.")}, with {grid}.')
        return ValueType(quantizer.spec.dtype, kind.shape)
