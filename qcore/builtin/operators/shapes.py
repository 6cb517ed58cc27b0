"""Operators that read, change or make a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.operators.operands import Ints, ints, same_device
from qcore.execute.windows import pad_last


def identity(x: Any) -> Any:
    return x


def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


def size(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device="cpu")


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(ints(shape))])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = ints(axes)
    if any(x.shape[axis] != 1 for axis in chosen):  # torch would pass over it
        raise ValueError(f"the axes {chosen} are not all of size 1")
    return x.squeeze(chosen) if chosen else x.squeeze()


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    chosen = ints(axes)
    for axis in sorted([axis + x.ndim + len(chosen) if axis < 0 else axis for axis in chosen]):
        x = x.unsqueeze(axis)
    return x


def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


def expand(x: Tensor, shape: Tensor) -> Tensor:
    # ONNX broadcasts both ways: the shape may have a 1, or no axis at all, where x has more.
    wanted = ints(shape)
    wanted = [1] * (x.ndim - len(wanted)) + wanted
    new = len(wanted) - x.ndim
    return x.expand([-1 if n == 1 and axis >= new else n for axis, n in enumerate(wanted)])


def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


@same_device
def concat(*inputs: Tensor, axis: int) -> Tensor:
    # ONNX Runtime ignores the other sizes of an empty input, and decoders' empty pasts rely on that.
    filled = [x for x in inputs if x.numel()]
    return torch.cat(filled or inputs, axis)


def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    total = x.shape[axis]
    each = -(-total // outputs)
    sizes = ints(split) or [max(0, min(each, total - index * each)) for index in range(outputs)]
    return tuple(x.split_with_sizes(sizes, axis))


def pad(
    x: Tensor, pads: Ints, value: Tensor | float | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    amounts, before, after = ints(pads), [0] * x.ndim, [0] * x.ndim
    chosen = range(x.ndim) if axes is None else ints(axes)
    for axis, start, end in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        before[axis], after[axis] = start, end
    if mode == "constant" and isinstance(value, Tensor):
        return _pad_constant(x, before, after, value)
    if mode == "constant":
        return pad_last(x, before, after, float(value or 0))
    x = pad_last(x, [min(n, 0) for n in before], [min(n, 0) for n in after])
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        if start > 0 or end > 0:
            places = torch.arange(-max(start, 0), x.shape[axis] + max(end, 0), device=x.device)
            x = x.index_select(axis, _folded(places, x.shape[axis], mode))
    return x


@same_device
def _pad_constant(x: Tensor, before: list[int], after: list[int], value: Tensor) -> Tensor:
    if not value.numel():
        return pad_last(x, before, after)
    if value.is_cpu and value.is_floating_point() and not value.requires_grad:
        return pad_last(x, before, after, value.item())
    # torch takes the value as a double, which would cut off a gradient or the low bits of an int64.
    inside = pad_last(torch.ones_like(x, dtype=torch.bool), before, after)
    return torch.where(inside, pad_last(x, before, after), value.reshape(()))


def _folded(places: Tensor, length: int, mode: str) -> Tensor:
    """Where inside an axis each place outside it takes its value from."""
    if mode == "edge" or length == 1:
        return places.clamp(0, length - 1)
    if mode == "wrap":
        return places % length
    if mode == "reflect":
        return length - 1 - (places % (2 * length - 2) - (length - 1)).abs()
    raise NotImplementedError(f"the mode {mode}")


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = torch.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(ints(shape), dtype=torch.float32) if value is None else value.reshape(()).repeat(ints(shape))


@same_device
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    count = max(0, math.ceil((last - first) / step))
    steps = torch.arange(count, dtype=torch.float64 if start.is_floating_point() else torch.int64, device=start.device)
    return (first + step * steps).to(start.dtype)
