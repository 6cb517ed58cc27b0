"""Arrays whose shape is known at once and whose rows are read when needed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore.execute.store import Store
from qcore.graph.tensors import to_torch


@dataclass(frozen=True, eq=False)
class Array:
    """`rows(start, stop)` gives a part of the first axis, or a scalar itself, in memory that the caller may keep.

    That is a tensor, or a NumPy array for what torch cannot hold, such as strings.
    """

    shape: tuple[int, ...]
    rows: Callable[[int, int], Any]
    #: Why it cannot feed an input, if it cannot.
    refusal: str = ""

    @staticmethod
    def refused(refusal: str, shape: tuple[int, ...] = ()) -> Array:
        return Array(shape, lambda start, stop: None, refusal)

    def whole(self) -> Any:
        return self.rows(0, self.shape[0] if self.shape else 1)

    def along(self, axis: int, start: int, stop: int) -> Any:
        return self.rows(start, stop) if axis == 0 else self.whole()[(*[slice(None)] * axis, slice(start, stop))]

    def part(self, first: int, count: int) -> Array:
        return Array((count, *self.shape[1:]), lambda start, stop: self.rows(first + start, first + stop))

    def item(self, index: int) -> Array:
        shape = self.shape[1:]
        return Array(shape, lambda start, stop: _cut(self.rows(index, index + 1).reshape(shape), start, stop))

    def with_axis(self, axis: int) -> Array:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        if axis == 0:
            return Array(shape, lambda start, stop: self.whole().reshape(shape))
        return Array(shape, lambda start, stop: self.rows(start, stop).reshape(stop - start, *shape[1:]))


def _cut(value: Any, start: int, stop: int) -> Any:
    return value[start:stop] if value.ndim else value


def copied(value: Tensor | np.ndarray[Any, Any]) -> Any:
    """A plain, contiguous copy in host memory, in this machine's byte order."""
    if isinstance(value, Tensor):
        plain = value.detach().as_subclass(Tensor)
        return plain.to("cpu", memory_format=torch.contiguous_format, copy=True)
    return to_torch(np.array(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder("="), order="C"))


def in_memory(value: Tensor | np.ndarray[Any, Any]) -> Array:
    return Array(tuple(value.shape), lambda start, stop: copied(_cut(value, start, stop)))


def stored(array: Array, store: Store) -> Array:
    """The array as it is now, for a source that can be read only once or only slowly. It keeps the store alive."""
    key = object()
    store[key] = array.whole()

    def rows(start: int, stop: int) -> Any:
        value = store[key]
        return copied(_cut(value, start, stop)) if isinstance(value, Tensor | np.ndarray) else value

    return Array(array.shape, rows)
