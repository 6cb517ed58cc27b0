"""Which axes of the inputs stay open, and examples of other sizes along them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn

from qcore_fxfront.capture.calls import Call

Dynamic = Literal["auto", "all", "batch", "none"]
#: The index of a tensor in a call, and one of its axes.
Axis = tuple[int, int]

#: torch.export takes a size of 1 for fixed, and a large batch only makes capture slow.
_BATCH = 2
_MOST_TRIES = 16


def batch_axis(module: nn.Module, call: Call) -> int:
    """1 where the first layer says that it takes time first, as torch's recurrent and attention layers do."""
    layers = (layer for layer in module.modules() if list(layer.parameters(recurse=False)))
    return int(call.tensors[0].ndim == 3 and getattr(next(layers, None), "batch_first", True) is False)


def resized(call: Call, axes: Iterable[Axis], size: int) -> Call:
    """The example, cut or repeated along some axes."""
    tensors = call.tensors
    for index, axis in axes:
        tensors[index] = tensors[index].index_select(axis, torch.arange(size) % tensors[index].shape[axis])
    return call.with_tensors(tensors)


def rebatched(module: nn.Module, call: Call) -> tuple[Call, set[Axis]]:
    """The example with a batch of two, and the axes that hold it; or as it is, if the module takes no such batch."""
    lead, axis = call.tensors[0], batch_axis(module, call)
    if not lead.ndim or not (size := lead.shape[axis]):
        return call, set()
    # Recurrent state has its batch second, and a setting has none.
    choices: list[list[Axis | None]] = [[(0, axis)]]
    for index, tensor in list(enumerate(call.tensors))[1:]:
        choices.append([*((index, a) for a in (axis, 1 - axis) if a < tensor.ndim and tensor.shape[a] == size), None])
    for choice in itertools.islice(itertools.product(*choices), _MOST_TRIES):
        axes = {item for item in choice if item}
        if (candidate := resized(call, axes, _BATCH)).failure(module) is None:
            return candidate, axes
    return call, set()


def open_axes(call: Call, batch: set[Axis], dynamic: Dynamic) -> set[Axis]:
    """The axes to offer to torch.export, which fixes those that the module needs fixed.

    An image keeps its size, since a graph that computes its paddings and windows at run time is slower.
    """
    if dynamic in ("none", "batch"):
        return set(batch) if dynamic == "batch" else set()
    tensors = call.tensors
    lengths = {tensor.shape[1] for tensor in tensors if tensor.ndim in (2, 3)} if tensors[0].ndim < 4 else set()
    return batch | {
        (index, axis)
        for index, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if size > 1 and (dynamic == "all" or tensor.ndim < 4 or axis == 0 or size in lengths)
    }


def by_size(call: Call, axes: Iterable[Axis]) -> dict[int, set[Axis]]:
    """Axes of one size in the example are likely to change together."""
    groups: dict[int, set[Axis]] = defaultdict(set)
    for index, axis in sorted(axes):
        groups[call.tensors[index].shape[axis]].add((index, axis))
    return groups


def may_vary(module: nn.Module, call: Call, axes: Iterable[Axis]) -> set[Axis]:
    """The axes along which the module takes another size. Tracing, unlike torch.export, cannot tell."""
    varying = set()
    for size, group in by_size(call, axes).items():
        if any(resized(call, group, other).failure(module) is None for other in (size - 1, size + 1)):
            varying |= group
    return varying


def other_sizes(size: int) -> list[int]:
    """Sizes at which a branch or a loop on a length is likely to go another way."""
    return sorted({1, size // 2 + 1, 2 * size + 1 if size <= 64 else size + 1} - {size})
