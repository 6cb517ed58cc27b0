"""Keeping a large model's mapped weights out of memory between their uses.

The system would reclaim those pages by itself, but only under pressure, and until then they count against the process.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.graph.deferred import Deferred
from qcore.graph.tensors import to_torch

#: While all mapped files together are smaller, it is not worth mapping the weights in again at every use.
LARGE_BYTES = 1 << 30
_SMALLEST = 1 << 16
#: Linux's MAP_NORESERVE. Without it, a private map that is larger than the memory is refused.
_NO_RESERVE = 0x4000
#: The bits of an entry of Linux's pagemap for a page that is in memory or swapped out, and for one that is a file's.
_EXISTS, _OF_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)

#: Each map's address, and its file as it was when it was mapped.
_maps: weakref.WeakKeyDictionary[mmap.mmap, tuple[int, Path, os.stat_result]] = weakref.WeakKeyDictionary()


def map_file(source: Path | BinaryIO) -> Tensor:
    """A file's bytes, read only where they are used. Views of them can be weights; a write never reaches the file.

    An open file is closed, and the map keeps it alive. So it can be a temporary file that has no name.
    """
    path = Path(source if isinstance(source, Path) else str(source.name))
    try:
        with path.open("rb") if isinstance(source, Path) else source as file:
            file.flush()
            if not (status := os.fstat(file.fileno())).st_size:
                return torch.empty(0, dtype=torch.uint8)
            mapped = _private_map(file.fileno())
    except OSError as error:
        raise InputError(f'the weights file "{path}" cannot be read: {error.strerror}') from error
    content = torch.frombuffer(mapped, dtype=torch.uint8)
    _maps[mapped] = content.data_ptr(), path.absolute(), status
    return content


def _private_map(descriptor: int) -> mmap.mmap:
    if sys.platform == "linux":
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)


class MappedFile:
    """A file of any size, whose stretches are in memory only while a tensor of them is alive."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, offset: int, size: int) -> Tensor:
        """Bytes that must not be written to."""
        if _has_changed(self._path, self._status):
            raise _changed(self._path)
        content = np.frombuffer(self._map, np.uint8, size, offset)
        if sys.platform == "linux" and size:
            skew = offset % mmap.PAGESIZE
            weakref.finalize(content, self._map.madvise, mmap.MADV_DONTNEED, offset - skew, size + skew)
        tensor: Tensor = to_torch(content)
        return tensor


def _has_changed(path: Path, then: os.stat_result) -> bool:
    try:
        now = path.stat()
    except OSError:
        return False
    return os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)


def _changed(path: Path) -> InputError:
    return InputError(f'the weights file "{path}" has changed since the model was read; quantize it again')


def check_unchanged(weights: Collection[Tensor]) -> None:
    """Refuse weights whose file has been written to since it was mapped. One that was deleted or replaced lives on."""
    for mapped, (address, path, then) in list(_maps.items()):
        if _has_changed(path, then) and any(0 <= weight.data_ptr() - address < len(mapped) for weight in weights):
            raise _changed(path)


def release(*values: object) -> None:
    """Give back the pages of those values that are mapped weights. They read the same afterwards."""
    if sum(map(len, _maps)) < LARGE_BYTES:
        return
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, Deferred) and value.is_cpu and value.nbytes >= _SMALLEST:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            for mapped, (address, _, _) in _maps.items():
                if 0 <= value.data_ptr() - address < len(mapped):
                    _drop(mapped, address, value.data_ptr() - address, extent * value.itemsize)


def release_freed() -> None:
    """glibc keeps what is freed between living tensors. Over the blocks of a large model that grows to a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _drop(mapped: mmap.mmap, address: int, offset: int, size: int) -> None:
    if sys.platform != "linux":
        return
    first, stop = offset // mmap.PAGESIZE, -(-(offset + size) // mmap.PAGESIZE)
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(8 * (address // mmap.PAGESIZE + first))
        pages = np.frombuffer(table.read(8 * (stop - first)), np.uint64)
        # A page that somebody wrote to is no longer the file's, and dropping it would undo the write.
        written = (pages & _EXISTS).astype(bool) & ~(pages & _OF_A_FILE).astype(bool)
        if len(pages) == stop - first and (pages & _OF_A_FILE).any() and not written.any():
            mapped.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, offset + size - first * mmap.PAGESIZE)
