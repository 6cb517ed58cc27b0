"""Keeping a large model's mapped weights out of memory between their uses.

The system would reclaim those pages by itself, but only under pressure, and until then they count against the process.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qcore.errors import InputError

#: While all mapped files together are smaller, it is not worth mapping the weights in again at every use.
LARGE_BYTES = 1 << 30
_SMALLEST = 1 << 16
#: The bits of an entry of Linux's pagemap for a page that is in memory or swapped out, and for one that is a file's.
_EXISTS, _OF_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)

_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def map_file(path: Path) -> Tensor:
    """A file's bytes, read only where they are used. Views of them can be weights; a write never reaches the file."""
    try:
        with path.open("rb") as file:
            if not path.stat().st_size:
                return torch.empty(0, dtype=torch.uint8)
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(f'the weights file "{path}" cannot be read: {error.strerror}') from error
    content = torch.frombuffer(mapped, dtype=torch.uint8)
    if sys.platform == "linux":
        _addresses[mapped] = content.data_ptr()
    return content


def release(*values: object) -> None:
    """Give back the pages of those values that are mapped weights. They read the same afterwards."""
    if not _addresses or sum(map(len, _addresses)) < LARGE_BYTES:
        return
    for value in values:
        if isinstance(value, Tensor) and value.is_cpu and value.nbytes >= _SMALLEST:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            for mapped, address in _addresses.items():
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
