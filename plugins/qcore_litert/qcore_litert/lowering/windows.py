"""Sliding windows over channels-last images: their padding, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from qcore import execute
from qcore_litert.file.program import Grid, Program, Tensor, Unsupported, constant, integers
from qcore_litert.lowering.layout import Value, arranged, channels_last
from qcore_litert.lowering.movement import gathered_by_axis, sources
from qcore_litert.lowering.node import Node

Pair = tuple[int, int]


def pair(numbers: Sequence[int] | None, missing: int = 1) -> Pair:
    """For height and width. A sequence is an image of one row."""
    *_, height, width = missing, missing, *(numbers or ())
    return height, width


def as_image(program: Program, x: Value) -> Tensor:
    if x.rank not in (3, 4):
        raise Unsupported("it must slide over one or two axes")
    return program.reshape(arranged(program, x, channels_last(x.rank)), (x.shape[0], *pair(x.shape[2:]), x.shape[1]))


def from_image(node: Node, image: Tensor) -> Value:
    order = channels_last(len(node.shape))
    return Value(node.program.reshape(image, [node.shape[axis] for axis in order]), order)


@dataclass(frozen=True)
class Window:
    kernel: Pair
    strides: Pair
    dilations: Pair
    #: The padding before each axis, and the size of the output, from which the padding after it follows.
    before: Pair
    output: Pair

    @classmethod
    def of(cls, node: Node, kernel: Sequence[int]) -> Window:
        window = execute.Window.from_attributes(kernel, node.operation.attributes)
        before, _ = window.padding(node.example(0))
        return cls(pair(kernel), pair(window.strides), pair(window.dilations), pair(before, 0), pair(node.shape[2:]))

    def totals(self, size: Sequence[int]) -> list[int]:
        """For each axis, the least padding with which that many windows fit."""
        axes = zip(self.kernel, self.strides, self.dilations, self.output, size, strict=True)
        return [max(0, (out - 1) * stride + (k - 1) * dilation + 1 - n) for k, stride, dilation, out, n in axes]

    def is_same(self, size: Sequence[int]) -> bool:
        """Whether it is LiteRT's SAME, which puts the odd one of the padding at the end."""
        covering = [math.ceil(n / stride) for n, stride in zip(size, self.strides, strict=True)]
        return self.output == pair(covering) and self.before == pair([total // 2 for total in self.totals(size)])

    def amounts(self, size: Sequence[int]) -> list[Pair]:
        """The padding of each axis of an image."""
        sides = [(before, max(0, total - before)) for before, total in zip(self.before, self.totals(size), strict=True)]
        return [(0, 0), *sides, (0, 0)]

    def padded(
        self, program: Program, image: Tensor, value: float = 0, *, fuse: bool = True
    ) -> tuple[Tensor, dict[str, Any]]:
        """The image with any padding that the kernel cannot add itself, and the kernel's options."""
        size, strides = image.shape[1:3], {"strideH": self.strides[0], "strideW": self.strides[1]}
        if fuse and any(self.totals(size)) and self.is_same(size):
            return image, {"padding": "SAME", **strides}
        return program.pad(image, self.amounts(size), value), {"padding": "VALID", **strides}


def _pooled(node: Node, code: str, value: float, *, fuse: bool) -> tuple[Tensor, dict[str, Any]]:
    image, window = as_image(node.program, node.input()), Window.of(node, node.attribute("kernel_shape"))
    if window.dilations != (1, 1) or any(node.operation.outputs[1:]):
        raise Unsupported("it must have no dilations, and give no indices")
    image, options = window.padded(node.program, image, value, fuse=fuse)
    options |= {"filterHeight": window.kernel[0], "filterWidth": window.kernel[1]}
    return node.program.emit(code, [image], (image.shape[0], *window.output, image.shape[3]), image, **options), options


def max_pool(node: Node) -> Value:
    never_negative = node.executor.graph.producer(node.operation.inputs[0])
    lowest = 0 if never_negative and never_negative.kind == "Relu" else torch.finfo(torch.float32).min
    return from_image(node, _pooled(node, "MAX_POOL_2D", lowest, fuse=True)[0])


def average_pool(node: Node) -> Value:
    """With SAME, LiteRT averages over what is inside the image, and after a PAD over the whole window."""
    mean, options = _pooled(node, "AVERAGE_POOL_2D", 0, fuse=not node.attribute("count_include_pad"))
    if options["padding"] == "VALID":
        ones, window = torch.ones(1, 1, *node.example(0).shape[2:]), Window.of(node, node.attribute("kernel_shape"))
        _, rows, columns, _ = window.amounts(size := pair(ones.shape[2:]))
        found = functional.avg_pool2d(
            functional.pad(ones.reshape(1, *size), (*columns, *rows)), window.kernel, window.strides
        )
        factors = (node.apply(ones).reshape(window.output) / found[0]).nan_to_num(1)[..., None]
        if not torch.allclose(factors, torch.ones(())):
            grid = mean.grid and Grid(mean.dtype, float(factors.max()) / torch.iinfo(mean.dtype).max)
            mean = node.program.compute("MUL", mean, node.program.convert(constant(factors), grid), like=mean.grid)
    return from_image(node, mean)


def resize(node: Node) -> Value:
    """The operator is run on a ramp, to see which of LiteRT's modes reads the same places, if any does."""
    for index in range(1, len(node.operation.inputs)):
        node.numbers(index, "size")
    x, mode = node.input(), node.attribute("mode", "nearest")
    if (
        mode == "cubic"
        or node.attribute("antialias")
        or node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        raise Unsupported("it must be nearest or linear, without antialiasing or cropping")
    if x.shape == node.shape:
        return x
    if x.rank in (3, 4) and x.shape[:2] == node.shape[:2]:
        wanted = [sources(node, axis) for axis in range(2, x.rank)]
        for corners, centres in ((False, False), (False, True), (True, False)):
            found = (
                _places(n, len(places), mode, corners, centres) for n, places in zip(x.shape[2:], wanted, strict=True)
            )
            if all(torch.allclose(one, other, atol=1e-4) for one, other in zip(wanted, found, strict=True)):
                image, size = as_image(node.program, x), pair(node.shape[2:])
                code = "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR"
                shape, options = (x.shape[0], *size, x.shape[1]), {"alignCorners": corners, "halfPixelCenters": centres}
                return from_image(node, node.program.emit(code, [image, integers(size)], shape, image, **options))
    if mode != "nearest":
        raise Unsupported("it must interpolate over height and width, at scales that give whole sizes")
    return gathered_by_axis(node, x)


def _places(length: int, size: int, mode: str, corners: bool, centres: bool) -> torch.Tensor:
    """Where LiteRT reads each output along one axis, in its own float32 arithmetic."""
    scale = torch.tensor(length - 1.0) / (size - 1) if corners and size > 1 else torch.tensor(float(length)) / size
    places = (torch.arange(size) + 0.5 * centres) * scale
    places = (places + 0.5 * corners).floor() if mode == "nearest" else places - 0.5 * centres
    return places.clamp(0, length - 1)
