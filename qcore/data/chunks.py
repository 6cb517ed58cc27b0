"""Working out from their shapes how a set of arrays holds samples."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from qcore.data import conversion, shapes
from qcore.data.arrays import Array
from qcore.data.shapes import Dims, fits
from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType
from qcore.graph.tensors import raw_bytes

#: What the arrays are meant as: samples to cut into batches, a loader's batch, a complete feed to keep as it is,
#: or one sample for a model without a batch axis.
Form = Literal["samples", "batch", "feed", "unbatched"]
#: A file with more samples than this is a shard of the data rather than one feed.
_LARGEST_FEED = 64


@dataclass(frozen=True)
class Origin:
    """Where a chunk comes from, for messages: a file, and the number of its first sample there."""

    file: str = ""
    first: int = 0

    def __str__(self) -> str:
        return f'"{self.file}"' if self.file else f"sample {self.first}"

    def sample(self, index: int) -> str:
        return f"sample {self.first + index}" + (f' of "{self.file}"' if self.file else "")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Samples of one shape, with an array for each input."""

    arrays: Mapping[str, Array]
    inputs: Mapping[str, ValueType]
    origin: Origin
    size: int
    #: The batch axis of each input that has one; the others are the same for all samples. Empty: it cannot be cut.
    axes: Mapping[str, int]
    #: The samples in a feed, and whether the model demands that many.
    batch: int
    fixed: bool = False
    #: Whether it is a complete feed, to be chosen or left as one.
    whole: bool = True
    #: Equal for chunks whose samples can share a feed.
    kin: Hashable = None

    def read(self, start: int, stop: int) -> dict[str, Any]:
        """Some of the samples, in the types that they are stored in."""
        return {
            name: array.along(self.axes[name], start, stop) if name in self.axes else array.whole()
            for name, array in self.arrays.items()
        }


def arrange(arrays: Mapping[str, Array], graph: Graph, origin: Origin, form: Form) -> list[Chunk]:
    """The chunks in a set of arrays: one, or one for each feed in a stack of whole feeds."""
    inputs = dict(graph.inputs)
    declared: dict[str, Dims] = {}
    for name, kind in inputs.items():
        declared[name] = (None,) * len(arrays[name].shape) if kind.shape is None else kind.shape
    stacked = [name for name, dims in declared.items() if len(arrays[name].shape) == len(dims) + 1]
    unbatched = _lacks_batch(arrays, graph, declared)
    if not stacked:
        chunk = _chunk(arrays, inputs, declared, origin, "unbatched" if unbatched else form)
        return [chunk] if chunk.size else []
    count = arrays[stacked[0]].shape[0]
    for name in stacked:
        if not fits(arrays[name].shape[1:], declared[name], but=0 if len(declared[name]) > 1 else None):
            raise InputError(shapes.mismatch(name, declared[name], arrays[name].shape, str(origin)))
        if arrays[name].shape[0] != count:
            raise InputError(_uneven(origin, stacked[0], count, name, arrays[name].shape[0]))
    symbol = shapes.batch_symbol(declared)
    for name, dims in declared.items():
        shape = arrays[name].shape
        batched = len(shape) == len(dims) > 0 and dims[0] in (1, symbol or 1)
        if count and batched and shape[0] != 1 and shape[0] % count:
            raise InputError(_uneven(origin, stacked[0], count, name, shape[0]))
    chunks, first = [], origin.first
    for index in range(count):
        feed = {name: _share(array, declared[name], index, count) for name, array in arrays.items()}
        chunks.append(_chunk(feed, inputs, declared, Origin(origin.file, first), "unbatched" if unbatched else "feed"))
        first += chunks[-1].size
    return [chunk for chunk in chunks if chunk.size]


def _lacks_batch(arrays: Mapping[str, Array], graph: Graph, declared: Mapping[str, Dims]) -> bool:
    """Whether the leading input takes one whole sample, and its array holds one or a stack of them."""
    inputs, lead = graph.inputs, shapes.leading_input(declared, shapes.batch_symbol(declared))
    if lead is None or inputs[lead].shape is None or conversion.is_text(inputs[lead]):
        return False
    dims, shape = declared[lead], arrays[lead].shape
    if not fits(shape[-len(dims) :], dims):
        return False
    stacked = len(shape) > len(dims)
    is_pooled = shapes.pools_first_axis(dims, graph.outputs.values(), stacked=stacked)
    return is_pooled or shapes.lacks_batch(dims, only_input=len(inputs) == 1, stacked=stacked)


def _share(array: Array, dims: Dims, index: int, count: int) -> Array:
    """An array's part in one of `count` feeds: an item of a stack, some rows, or all of it."""
    if len(array.shape) == len(dims) + 1:
        return array.item(index)
    if array.shape and len(array.shape) == len(dims) and array.shape[0] % count == 0:
        rows = array.shape[0] // count
        if fits([rows], dims[:1]):
            return array.part(index * rows, rows)
    return array


def _chunk(
    given: Mapping[str, Array],
    inputs: Mapping[str, ValueType],
    declared: Mapping[str, Dims],
    origin: Origin,
    form: Form,
) -> Chunk:
    symbol = shapes.batch_symbol(declared)
    arrays = {name: _with_all_axes(given[name], dims, symbol) for name, dims in declared.items()}
    lead = shapes.leading_input(declared, symbol)
    axes = _batch_axes(arrays, declared, symbol, lead) if lead and form != "unbatched" else {}
    for name, dims in declared.items():
        if not fits(arrays[name].shape, dims, but=axes.get(name)):
            raise InputError(shapes.mismatch(name, dims, given[name].shape, str(origin)))
    if lead not in axes:
        is_empty = lead is not None and arrays[lead].shape[0] == 0
        return Chunk(arrays, inputs, origin, 0 if is_empty else 1, {}, 1)
    size = arrays[lead].shape[axes[lead]]
    shared = {name: array for name, array in arrays.items() if name not in axes}
    for name, array in shared.items():
        if symbol and symbol in declared[name] and (found := array.shape[declared[name].index(symbol)]) != 1:
            raise InputError(_uneven(origin, lead, size, name, found))
    fixed = next((dim for name, axis in axes.items() if isinstance(dim := declared[name][axis], int)), None)
    # A free axis that is no batch may refer to the rows of another input, as a graph's edges do to its nodes.
    pairs = (pair for name in shared for pair in zip(arrays[name].shape, declared[name], strict=True))
    if size and fixed in (None, size) and any(length > 1 and not isinstance(dim, int) for length, dim in pairs):
        return Chunk(arrays, inputs, origin, 1, {}, 1)
    samples = {name: arrays[name].shape[:axis] + arrays[name].shape[axis + 1 :] for name, axis in axes.items()}
    kin = (*axes.items(), *samples.values(), *map(_fingerprint, shared.values()))
    bare = len(given[lead].shape) < len(declared[lead])
    loose = form == "samples" or bare or (form == "feed" and size > _LARGEST_FEED and not fixed)
    # Shared state with an axis of 1 is likely to be the state of a batch of 1.
    single = any(1 in a.shape and (len(a.shape) > 1 or symbol in declared[name]) for name, a in shared.items())
    batch = fixed or (size if not loose else 1 if single else shapes.default_batch(samples, inputs))
    whole = form == "feed" and not loose and size == batch
    return Chunk(arrays, inputs, origin, size, axes, batch, bool(fixed), whole, kin)


def _with_all_axes(array: Array, dims: Dims, symbol: str | None) -> Array:
    """Add the batch axis, or an axis that is declared as 1, if just that is missing."""
    if len(array.shape) == len(dims) - 1:
        batch = shapes.batch_axis(dims, symbol)
        for axis in (batch, *(axis for axis, dim in enumerate(dims) if dim == 1)):
            if fits((wider := array.with_axis(axis)).shape, dims, but=batch):
                return wider
    return array


def _batch_axes(
    arrays: Mapping[str, Array], declared: Mapping[str, Dims], symbol: str | None, lead: str
) -> dict[str, int]:
    """The inputs that have as many samples as the leading one, each with the axis that counts them."""
    dims, axis = declared[lead], shapes.batch_axis(declared[lead], symbol)
    fixed = dims[axis] if isinstance(dims[axis], int) else None
    if len(arrays[lead].shape) != len(dims) or (len(dims) == 1 and fixed not in (None, 1)):
        return {}
    size, axes = arrays[lead].shape[axis], {lead: axis}
    for name, dims in declared.items():
        shape, axis = arrays[name].shape, shapes.batch_axis(dims, symbol)
        if name == lead or not dims or len(shape) != len(dims):
            continue
        unnamed = [index for index, dim in enumerate(dims) if not isinstance(dim, int)]
        if len(dims) > 2 and len(unnamed) == 1 and dims[unnamed[0]] is None and fits(shape, dims):
            axis = unnamed[0] if shape[unnamed[0]] == size else axis  # recurrent state, as [layers, ?, width]
        dim = dims[axis]
        if shape[axis] != size:
            continue
        if not isinstance(dim, int) or dim == fixed:
            axes[name] = axis
        elif fixed is None and (len(dims) > 1 or dim != size):  # a vector of the declared length is a setting
            axes[name], fixed = axis, dim
    return axes


def _fingerprint(array: Array) -> Hashable:
    value = array.whole()
    if not isinstance(value, Tensor):
        return repr(value.tolist()) if hasattr(value, "tolist") else object()
    return value.shape, conversion.type_name(value), hashlib.sha256(raw_bytes(value)).digest()


def _uneven(origin: Origin, name: str, count: int, other: str, other_count: int) -> str:
    where = f"in {origin}" if origin.file or origin.first else "in the data"
    return f'{where}, "{name}" has {count} samples but "{other}" has {other_count}; every input needs the same number'
