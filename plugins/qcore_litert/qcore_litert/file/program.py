"""One subgraph of a .tflite file, while it is being built."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

Shape = tuple[int, ...]

#: Most kernels take no more axes.
HIGHEST_RANK = 5
#: The activations that a kernel can apply itself, and the kernels that can.
_FUSABLE = ("RELU", "RELU6", "RELU_N1_TO_1")
_FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


class Unsupported(Exception):
    """LiteRT has no operator for this use of an ONNX operator. The message says what it would need."""


@dataclass(frozen=True)
class Grid:
    """The one scale and zero point of an activation."""

    dtype: torch.dtype
    scale: float
    zero_point: int = 0

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(self.dtype)
        return (values / self.scale).round().add(self.zero_point).clamp(limits.min, limits.max).to(self.dtype)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.float() - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class Scales:
    """The scales of a weight or a bias, whose zero points are 0: one, one for each index of `axis`, or each block."""

    values: torch.Tensor
    axis: int = 0
    #: The length of a block along the last axis, if there are blocks.
    block: int = 0
    #: Whether the codes are stored in four bits.
    nibbles: bool = False


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: torch.dtype
    grid: Grid | None = None
    scales: Scales | None = None
    #: The elements of a constant.
    data: torch.Tensor | None = None
    name: str = ""
    producer: Operator | None = field(default=None, repr=False)

    def source(self, code: str) -> Tensor | None:
        """The first input of its producer, if that is this operator."""
        return self.producer.inputs[0] if self.producer and self.producer.code == code else None

    @property
    def unreshaped(self) -> Tensor:
        return self.source("RESHAPE") or self


@dataclass(eq=False)
class Operator:
    #: Its name in the schema's BuiltinOperator.
    code: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    #: Fields of its options, as the schema's classes spell them. A `Program` stands for its subgraph's index.
    options: dict[str, Any]


def constant(data: torch.Tensor, grid: Grid | None = None, scales: Scales | None = None) -> Tensor:
    return Tensor(tuple(data.shape), data.dtype, grid, scales, data)


def integers(numbers: Any) -> Tensor:
    return constant(torch.tensor(numbers, dtype=torch.int32))


class Program:
    """Operators in running order. Its methods emit nothing for constants, nor for what has been done before."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.operators: list[Operator] = []
        self._made: dict[tuple[Tensor, str, object], Tensor] = {}

    def add(self, code: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any) -> None:
        self.operators.append(Operator(code, list(inputs), list(outputs), options))
        for output in outputs:
            output.producer = self.operators[-1]

    def emit(
        self,
        code: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int],
        like: Tensor | Grid | torch.dtype,
        **options: Any,
    ) -> Tensor:
        """An operator with one output, which has the type and the grid of `like`."""
        if isinstance(like, torch.dtype):
            output = Tensor(tuple(shape), like)
        else:
            output = Tensor(tuple(shape), like.dtype, like if isinstance(like, Grid) else like.grid)
        self.add(code, inputs, [output], **options)
        return output

    def compute(self, code: str, *operands: Tensor | float, like: Grid | torch.dtype | None = None) -> Tensor:
        """An elementwise operator. A number takes the type of the last tensor, and so by default does the output."""
        last = [operand for operand in operands if isinstance(operand, Tensor)][-1]
        tensors = [item if isinstance(item, Tensor) else self.number(item, last) for item in operands]
        return self.emit(code, tensors, np.broadcast_shapes(*(tensor.shape for tensor in tensors)), like or last)

    def number(self, value: float, like: Tensor) -> Tensor:
        if like.grid:
            return constant(like.grid.encode(torch.tensor(float(value))), like.grid)
        return constant(torch.tensor(value, dtype=like.dtype))

    def convert(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        """An activation on a grid, or with None in float."""
        if tensor.grid == grid:
            return tensor
        if tensor.data is not None:
            values = tensor.grid.decode(tensor.data) if tensor.grid else tensor.data
            return constant(grid.encode(values), grid) if grid else constant(values)
        return self._once("QUANTIZE" if grid else "DEQUANTIZE", tensor, grid, tensor.shape, grid or torch.float32)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        if tensor.data is not None:
            return constant(tensor.data.to(dtype))
        return self._once("CAST", tensor, dtype, tensor.shape, dtype)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if tensor.data is not None:
            return constant(tensor.data.reshape(shape), tensor.grid)
        if tensor.shape == shape:
            return tensor
        tensor = tensor.unreshaped
        return tensor if tensor.shape == shape else self._once("RESHAPE", tensor, shape, shape, tensor, shape)

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """A TRANSPOSE only if elements move. Above rank 4, which every runtime takes, it has as few axes as can be."""
        shape = tuple(tensor.shape[axis] for axis in order)
        if tensor.data is not None:
            return constant(tensor.data.permute(tuple(order)), tensor.grid)
        sizes, short = _merged_axes(tensor.shape, order)
        if len(short) < 2:
            return self.reshape(tensor, shape)
        if len(order) <= 4:
            sizes, short = tensor.shape, tuple(order)
        moved = [sizes[axis] for axis in short]
        return self.reshape(self._once("TRANSPOSE", self.reshape(tensor, sizes), short, moved, tensor, short), shape)

    def slice(self, tensor: Tensor, cuts: dict[int, range]) -> Tensor:
        """The indices of a range, which may run backwards, on each of some axes."""
        ranges = [cuts.get(axis, range(size)) for axis, size in enumerate(tensor.shape)]
        if ranges == list(map(range, tensor.shape)):
            return tensor
        shape, starts = [len(cut) for cut in ranges], integers([cut.start for cut in ranges])
        if len(shape) > HIGHEST_RANK:
            if 1 not in tensor.shape:
                raise Unsupported(f"its tensors may have {HIGHEST_RANK} axes at most")
            del ranges[single := tensor.shape.index(1)]
            squeezed = self.reshape(tensor, tensor.shape[:single] + tensor.shape[single + 1 :])
            return self.reshape(self.slice(squeezed, dict(enumerate(ranges))), shape)
        if all(cut.step == 1 or len(cut) == 1 for cut in ranges):
            return self.emit("SLICE", [tensor, starts, integers(shape)], shape, tensor)
        # A stop of -1 would count from the end.
        to_start = sum(1 << axis for axis, cut in enumerate(ranges) if cut.stop < 0)
        stops, steps = integers([cut.stop for cut in ranges]), integers([cut.step for cut in ranges])
        return self.emit("STRIDED_SLICE", [tensor, starts, stops, steps], shape, tensor, endMask=to_start)

    def pad(self, tensor: Tensor, amounts: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
        """Put a number before and after each axis. A negative amount crops."""
        positive = [(max(before, 0), max(after, 0)) for before, after in amounts]
        if any(map(any, positive)):
            shape = [size + sum(pair) for size, pair in zip(tensor.shape, positive, strict=True)]
            filler, inputs = self.number(value, tensor), [tensor, integers(positive)]
            assert filler.data is not None
            if filler.data == (tensor.grid.zero_point if tensor.grid else 0):
                tensor = self.emit("PAD", inputs, shape, tensor)
            else:
                tensor = self.emit("PADV2", [*inputs, filler], shape, tensor)
        kept = [
            range(-min(before, 0), size + min(after, 0))
            for size, (before, after) in zip(tensor.shape, amounts, strict=True)
        ]
        return self.slice(tensor, dict(enumerate(kept)))

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len(tensors) == 1:
            return tensors[0]
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        return self.emit("CONCATENATION", tensors, shape, tensors[0], axis=axis)

    def gather(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        shape = (*tensor.shape[:axis], *indices.shape, *tensor.shape[axis + 1 :])
        return self.emit("GATHER", [tensor, indices], shape, tensor, axis=axis)

    def reduce(self, code: str, tensor: Tensor, axes: Sequence[int], grid: Grid | None = None) -> Tensor:
        """The axes stay, with a size of 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
        return self.emit(code, [tensor, integers(sorted(axes))], shape, grid or tensor, keepDims=True)

    def _once(
        self,
        code: str,
        tensor: Tensor,
        key: object,
        shape: Sequence[int],
        like: Tensor | Grid | torch.dtype,
        *parameters: Sequence[int],
    ) -> Tensor:
        if (tensor, code, key) not in self._made:
            self._made[tensor, code, key] = self.emit(code, [tensor, *map(integers, parameters)], shape, like)
        return self._made[tensor, code, key]

    def finish(self, outputs: Sequence[Tensor]) -> None:
        """Set the outputs, drop what they do not need, and fuse activations into the kernels before them."""
        for tensor in outputs:
            if tensor.producer is None or tensor in self.outputs:  # each output needs memory of its own
                tensor = self.emit("RESHAPE", [tensor, integers(tensor.shape)], tensor.shape, tensor)
            self.outputs.append(tensor)
        readers, needed = Counter(self.outputs), []
        for operator in reversed(self.operators):
            if any(readers[output] for output in operator.outputs):
                readers.update(operator.inputs)
                needed.append(operator)
        self.operators = [operator for operator in reversed(needed) if not _fuse(operator, readers)]

    def walk(self) -> Iterator[Program]:
        """This, and then the branches inside it."""
        yield self
        for operator in self.operators:
            for option in operator.options.values():
                if isinstance(option, Program):
                    yield from option.walk()


def _fuse(activation: Operator, readers: Counter[Tensor]) -> bool:
    if activation.code not in _FUSABLE:
        return False
    (before,), (after,) = activation.inputs, activation.outputs
    kernel = before.producer
    if not kernel or kernel.code not in _FUSING or "fusedActivationFunction" in kernel.options:
        return False
    if readers[before] > 1 or before.grid != after.grid or not (before.grid or before.dtype == torch.float32):
        return False
    kernel.options["fusedActivationFunction"], kernel.outputs, after.producer = activation.code, [after], kernel
    return True


def _merged_axes(shape: Shape, order: Sequence[int]) -> tuple[Shape, Shape]:
    """The same transposition without axes of 1, and with neighbours that stay together as one axis."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for place in (long.index(axis) for axis in order if axis in long):
        if runs and runs[-1][-1] == place - 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    before = sorted(runs)
    return tuple(math.prod(shape[long[place]] for place in run) for run in before), tuple(map(before.index, runs))
