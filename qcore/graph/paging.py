"""Keeping a large model's mapped weights out of memory between their uses.

The system would reclaim those pages by itself, but only under pressure, and until then they count against the process.
"""

from __future__ import annotations

import mmap
import os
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

#: While all mapped files together are smaller, it is not worth mapping the weights in again at every use.
LARGE_BYTES = 1 << 30
_SMALLEST = 1 << 16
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
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(f'the weights file "{path}" cannot be read: {error.strerror}') from error
    content = torch.frombuffer(mapped, dtype=torch.uint8)
    _maps[mapped] = content.data_ptr(), path.absolute(), status
    return content


def check_unchanged(weights: Collection[Tensor]) -> None:
    """Refuse weights whose file has been written to since it was mapped. One that was deleted or replaced lives on."""
    for mapped, (address, path, then) in list(_maps.items()):
        with suppress(OSError):
            now = path.stat()
            changed = os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            if changed and any(0 <= weight.data_ptr() - address < len(mapped) for weight in weights):
                raise InputError(f'the weights file "{path}" has changed since the model was read; quantize it again')


def release(*values: object) -> None:
    """Give back the pages of those values that are mapped weights. They read the same afterwards."""
    if sys.platform != "linux" or sum(map(len, _maps)) < LARGE_BYTES:
        return
    for value in values:
        if isinstance(value, Tensor) and value.is_cpu and value.nbytes >= _SMALLEST:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            for mapped, (address, _, _) in _maps.items():
                if 0 <= value.data_ptr() - address < len(mapped):
                    _drop(mapped, address, value.data_ptr() - address, extent * value.itemsize)


def _drop(mapped: mmap.mmap, address: int, offset: int, size: int) -> None:
    first, stop = offset // mmap.PAGESIZE, -(-(offset + size) // mmap.PAGESIZE)
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(8 * (address // mmap.PAGESIZE + first))
        pages = np.frombuffer(table.read(8 * (stop - first)), np.uint64)
        # A page that somebody wrote to is no longer the file's, and dropping it would undo the write.
        written = (pages & _EXISTS).astype(bool) & ~(pages & _OF_A_FILE).astype(bool)
        if len(pages) == stop - first and (pages & _OF_A_FILE).any() and not written.any():
            mapped.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, offset + size - first * mmap.PAGESIZE)
