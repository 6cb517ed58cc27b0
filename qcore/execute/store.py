"""Tensors by key, in memory up to a limit and on disk beyond it."""

from __future__ import annotations

import bisect
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterator, MutableMapping
from functools import partial
from typing import Any, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor

from qcore.errors import InputError, suggest
from qcore.graph.deferred import Deferred

Cache = Literal["auto", "device", "cpu", "disk"]

#: Disk space left alone, so that the run can still write its output.
_RESERVE = 64 << 20
_SMALLEST_ASIDE = 1 << 13


class _Held(NamedTuple):
    value: Any
    nbytes: int = 0
    device: torch.device | None = None


class _Written(NamedTuple):
    offset: int
    nbytes: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Store(MutableMapping[Hashable, Any]):
    """A mapping whose tensors come back bit-equal, on their device and in their memory format, but detached.

    `cache` says where they wait: "auto" in place up to `limit` bytes and then on disk, "device" in place, "cpu" in
    host memory, "disk" on disk. Other values stay in memory. A tensor in memory is not copied, so do not change one
    in place after it goes in or comes out.
    """

    def __init__(self, limit: int = 256 << 20, *, cache: Cache = "auto") -> None:
        if cache not in get_args(Cache):
            raise InputError(f'there is no cache "{cache}"{suggest(cache, get_args(Cache))}')
        self.limit, self.cache = limit, cache
        #: The bytes of the tensors now in memory.
        self.resident = 0
        self._entries: dict[Hashable, _Held | _Written] = {}
        self._file: _SpillFile | None = None

    @property
    def spilled(self) -> int:
        """The bytes of disk in use."""
        return self._file.end if self._file else 0

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if key in self._entries:
            self._release(self._entries[key])
            self._entries[key] = _Held(None)
        try:
            self._entries[key] = self._admit(value)
        except BaseException:
            self._entries.pop(key, None)
            raise

    def __getitem__(self, key: Hashable) -> Any:
        entry = self._entries[key]
        if isinstance(entry, _Held):
            return entry.value if entry.device is None else entry.value.to(entry.device)
        assert self._file
        tensor = torch.empty_strided(entry.shape, entry.strides, dtype=entry.dtype, device="cpu")
        self._file.read(entry.offset, _memory(tensor))
        return tensor.to(entry.device)

    def __delitem__(self, key: Hashable) -> None:
        self._release(self._entries.pop(key))

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Give back all memory and disk space."""
        self._entries.clear()
        if self._file:
            self._file.close()
        self._file, self.resident = None, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def _admit(self, value: Any) -> _Held | _Written:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized or value.is_meta:
            return _Held(value)
        tensor = value.detach() if value.requires_grad else value
        device, behind = tensor.device, tensor.untyped_storage().nbytes()
        nbytes = min(tensor.nbytes, behind)  # an expanded tensor takes less than it shows
        if nbytes and (self.cache == "disk" or (self.cache == "auto" and self.resident + nbytes > self.limit)):
            return self._write(tensor)
        moves = self.cache == "cpu" and not tensor.is_cpu
        if moves:
            tensor, nbytes = tensor.cpu(), tensor.nbytes
        elif behind > nbytes:  # a view would keep all of its base alive
            tensor = tensor.clone()
        self.resident += nbytes
        return _Held(tensor, nbytes, device if moves else None)

    def _write(self, tensor: Tensor) -> _Written:
        host = tensor.resolve_conj().resolve_neg().cpu()
        host = host if _is_dense(host) else host.clone()
        self._file = self._file or _SpillFile()
        offset = self._file.write(_memory(host))
        return _Written(offset, host.nbytes, host.shape, host.stride(), host.dtype, tensor.device)

    def _release(self, entry: _Held | _Written) -> None:
        if isinstance(entry, _Held):
            self.resident -= entry.nbytes
        elif self._file:
            self._file.free(entry.offset, entry.nbytes)


#: What `put_aside` has written, and the keys that nothing refers to any more.
_aside, _forgotten = Store(cache="disk"), list[object]()


def put_aside(tensor: Tensor | None) -> Tensor | None:
    """A large tensor as a `Deferred` one, which takes room on disk for as long as it is alive."""
    if tensor is None or isinstance(tensor, Deferred) or tensor.nbytes < _SMALLEST_ASIDE:
        return tensor
    while _forgotten:  # not at once, as the collector may run in the middle of a write
        del _aside[_forgotten.pop()]
    _aside[key := object()] = tensor.cpu()
    read = partial(_aside.__getitem__, key)
    weakref.finalize(read, _forgotten.append, key)
    return Deferred.of(tensor.shape, read, tensor.dtype)


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of axes."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _memory(dense: Tensor) -> memoryview:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


class _SpillFile:
    """A file with no name, so that the system reclaims it however the process ends. Freed stretches are used again.

    It is read rather than mapped, because mapped pages count as resident memory.
    """

    def __init__(self) -> None:
        try:
            self._folder = tempfile.gettempdir()
            self._file = tempfile.TemporaryFile(buffering=0, prefix="qcore-")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"no temporary file can be made ({error.strerror}); set TMPDIR to a folder") from error
        self.close = weakref.finalize(self, self._file.close)
        self.end = 0
        self._holes: list[tuple[int, int]] = []  # start and stop, in order, none touching another

    def write(self, data: memoryview) -> int:
        offset, done = self._allocate(len(data)), 0
        try:
            self._file.seek(offset)
            while done < len(data):
                done += self._file.write(data[done:])
        except OSError as error:
            self.free(offset, len(data))
            raise self._no_room(error.strerror or "it cannot be written") from error
        return offset

    def read(self, offset: int, into: memoryview) -> None:
        self._file.seek(offset)
        while into:
            count = self._file.readinto(into)
            if not count:
                raise EOFError("a temporary file ended early")
            into = into[count:]

    def free(self, start: int, size: int) -> None:
        stop, holes = start + size, self._holes
        index = bisect.bisect(holes, (start, stop))
        if index < len(holes) and holes[index][0] == stop:
            stop = holes.pop(index)[1]
        if index and holes[index - 1][1] == start:
            index -= 1
            start = holes.pop(index)[0]
        if stop == self.end:
            self.end = self._file.truncate(start)
        else:
            holes.insert(index, (start, stop))

    def _allocate(self, size: int) -> int:
        for index, (start, stop) in enumerate(self._holes):
            if stop - start >= size:
                self._holes[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        free = shutil.disk_usage(self._folder).free
        if free < size + _RESERVE:
            raise self._no_room(f"{free >> 20:,} MB are free after {self.end >> 20:,} MB were written")
        self.end += size
        return self.end - size

    def _no_room(self, reason: str) -> InputError:
        return InputError(
            f'the temporary folder "{self._folder}" has no room for the tensors that do not fit in memory ({reason}); '
            "set TMPDIR to a larger disk or use fewer samples"
        )
