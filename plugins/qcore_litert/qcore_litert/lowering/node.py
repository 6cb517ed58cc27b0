"""What the function that lowers one operation is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import qcore
from qcore_litert.file.program import Grid, Program, Scales, Shape, Tensor, Unsupported, constant
from qcore_litert.lowering.layout import Value

#: Turns a weight, or its codes, from ONNX's layout into LiteRT's.
Arrangement = Callable[[torch.Tensor], torch.Tensor]


def grid_of(quantizer: qcore.Quantizer | None) -> Grid | None:
    """An activation's grid. With ranges taken at run time it has none: the kernel reads floats."""
    if quantizer is None or quantizer.spec.dynamic:
        return None
    scale, zero_point = (part.item() for part in quantizer.grid(torch.zeros(())))
    if quantizer.spec.bits > 8 and zero_point:
        raise qcore.InputError("litert takes 16-bit activations only without a zero point; quantize for this backend")
    return Grid(quantizer.spec.dtype, scale, round(zero_point))


@dataclass(frozen=True)
class Node:
    operation: qcore.Operation
    program: Program
    config: qcore.QuantConfig
    executor: qcore.Executor
    #: The values so far, by name, and for each a tensor of its shape and type. Those that are `known` are exact.
    values: Mapping[str, Value]
    examples: Mapping[str, torch.Tensor]
    known: set[str]
    #: The grid of the output, if it computes in integers.
    grid: Grid | None
    #: Whether the file is for an NPU or a microcontroller, and not for XNNPACK.
    integer_io: bool

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operation.attributes.get(name, default)

    @property
    def shape(self) -> Shape:
        """That of the first output."""
        return tuple(self.examples[self.operation.outputs[0]].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.examples[self.operation.outputs[0]].dtype

    def example(self, index: int) -> torch.Tensor:
        return self.examples[self.operation.inputs[index]]

    def has(self, index: int) -> bool:
        return bool(self.operation.input(index))

    def is_constant(self, index: int) -> bool:
        return self.operation.input(index) in self.known

    def constant(self, index: int, what: str) -> torch.Tensor:
        if not self.is_constant(index):
            raise Unsupported(f"its {what} must be constant")
        return self.example(index)

    def numbers(self, index: int, what: str) -> list[Any]:
        """The elements of a constant input; none if it is omitted."""
        return self.constant(index, what).flatten().tolist() if self.has(index) else []

    def apply(self, *inputs: torch.Tensor) -> torch.Tensor:
        """What the operation gives with these as its first inputs."""
        rest = [self.examples[name] if name else None for name in self.operation.inputs[len(inputs) :]]
        result: torch.Tensor = self.executor.apply(self.operation, [*inputs, *rest])[0]
        return result

    def stored(self, index: int) -> Value:
        """An input as its producer left it."""
        name = self.operation.inputs[index]
        return self.values[name] if name in self.values else Value.plain(constant(self.examples[name]))

    def input_grid(self, index: int) -> Grid | None:
        if not self.example(index).is_floating_point():
            return None
        # An operation that is fused into a kernel has no quantizers on its inputs.
        return grid_of(self.config.input(self.operation, index)) or self.grid

    def input(self, index: int = 0) -> Value:
        """An input on the grid that the operation reads it on, or else in float."""
        if self._weight_quantizer(index):
            layout = next(layout for layout in self.executor.weights(self.operation) if layout.index == index)
            return Value.plain(self.decoded(self.weight(index, lambda weight: weight, layout.axis)))
        value = self.stored(index)
        return value.holding(self.program.convert(value.tensor, self.input_grid(index)))

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.operation.inputs))]

    @property
    def is_dynamic(self) -> bool:
        """Whether its kernel takes floats, and quantizes them itself."""
        quantizer = self.config.input(self.operation)
        return quantizer is not None and quantizer.spec.dynamic

    def weight(self, index: int, arrange: Arrangement, axis: int = 0, channels: slice = slice(None)) -> Tensor:
        """A constant in LiteRT's layout, where `axis` has its output `channels`: as codes, if it has a quantizer."""
        values, quantizer = self.constant(index, "weight"), self._weight_quantizer(index)
        if quantizer is None:
            return constant(arrange(values))
        spec, scale = quantizer.spec, quantizer.scale
        codes = arrange(quantizer.encode(values).cpu())
        assert scale is not None
        if spec.granularity == "block":
            return constant(codes, scales=Scales(arrange(scale.cpu()), block=spec.block, nibbles=True))
        scale = scale.cpu()[channels] if scale.ndim else scale.cpu()
        return constant(codes, scales=Scales(scale, axis, nibbles=spec.bits <= 4))

    def decoded(self, weight: Tensor) -> Tensor:
        """A weight in float. LiteRT decodes it once, as the file loads."""
        return self.program.emit("DEQUANTIZE", [weight], weight.shape, torch.float32) if weight.scales else weight

    def bias(self, stored: torch.Tensor | None) -> torch.Tensor | None:
        """A layer's bias with its correction."""
        layouts: Sequence[qcore.WeightInput] = self.executor.weights(self.operation)
        return self.config.bias(self.operation, layouts[0], stored) if layouts else stored

    def _weight_quantizer(self, index: int) -> qcore.Quantizer | None:
        is_weight = any(layout.index == index for layout in self.executor.weights(self.operation))
        return self.config.input(self.operation, index) if is_weight else None
