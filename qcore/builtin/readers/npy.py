"""Reading .npy and .npz files a few rows at a time, with no pickle and no memory map."""

from __future__ import annotations

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from qcore import limits
from qcore.builtin.readers.arrays import Array, Spool
from qcore.errors import InputError, first_line
from qcore.graph.tensors import to_torch

#: The most that is read at once of an array that cannot be read by offset.
_CHUNK_BYTES = 4 << 20
#: Such an array is spooled in slabs of whole rows, of about this size.
_SLAB_BYTES = 128 << 10
_ZIP_HEADER = struct.Struct("<26xHH")
_DAMAGE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError)

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong with a file into a sentence that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f'"{path}" cannot be read: {error.strerror or first_line(error)}') from error
    except _DAMAGE as error:
        raise InputError(f'"{path}" is truncated or damaged: {first_line(error)}') from error


def first_bytes(path: Path) -> bytes:
    """How a file starts, unless it is only a stand-in for its content."""
    with reading(path), path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f'"{path}" is empty')
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f'"{path}" is a Git LFS pointer, not the data; fetch it with "git lfs pull"')
    return start


def open_arrays(path: Path, spool: Spool) -> dict[str, Array]:
    """The arrays of an .npz by name, or that of an .npy as "arr_0". Only headers are read."""
    start = first_bytes(path)
    with reading(path):
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            with path.open("rb") as file:
                return {"arr_0": _Member.read(file, path, None, 0, path.stat().st_size, spool).array()}
        if start.startswith(b"PK"):
            return _open_archive(path, spool)
    raise InputError(f'"{path}" is not an .npz or .npy file; write it with numpy.savez, or pass FILE.py:function')


def _open_archive(path: Path, spool: Spool) -> dict[str, Array]:
    arrays = {}
    with path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
        entries = archive.infolist()
        limits.UNPACKED_BYTES.check(sum(entry.file_size for entry in entries), f'"{path}"')
        for entry in entries:
            if entry.filename.endswith("/data.pkl"):
                raise InputError(f'"{path}" is a PyTorch pickle, which is never loaded; write it with numpy.savez')
            if not entry.filename.endswith(".npy") or entry.filename.startswith("__MACOSX/"):
                continue
            offset = None
            if entry.compress_type == zipfile.ZIP_STORED:
                raw.seek(entry.header_offset)
                offset = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(raw.read(_ZIP_HEADER.size)))
            with archive.open(entry) as file:
                member = _Member.read(file, path, entry.filename, offset, entry.file_size, spool)
            arrays[entry.filename.removesuffix(".npy")] = member.array()
    if not arrays:
        raise InputError(f'"{path}" holds no arrays, so there are no samples')
    return arrays


@dataclass
class _Member:
    """One array in a file."""

    path: Path
    name: str | None
    #: Where its .npy form starts in the file; None if it is compressed.
    offset: int | None
    header: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    spool: Spool
    slabs: list[int] | None = None

    @classmethod
    def read(
        cls, file: IO[bytes], path: Path, name: str | None, offset: int | None, size: int, spool: Spool
    ) -> _Member:
        version = np.lib.format.read_magic(file)
        parse = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = parse(file)
        member = cls(path, name, offset, file.tell(), shape, fortran and len(shape) > 1, dtype, spool)
        if min(shape, default=0) < 0:
            raise ValueError(f"an array has the shape {list(shape)}")
        # One sample is what becomes a tensor; the array as a whole never does.
        limits.TENSOR_BYTES.check(member.width, f"one sample of {member}")
        if not dtype.hasobject and member.header + member.count * member.width > size:
            raise InputError(f"{member} is truncated: it has {size:,} bytes, too few for its shape {list(shape)}")
        return member

    def __str__(self) -> str:
        return f'the array "{self.name.removesuffix(".npy")}" in "{self.path}"' if self.name else f'"{self.path}"'

    @property
    def count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def slab_rows(self) -> int:
        return max(1, _SLAB_BYTES // self.width)

    def array(self) -> Array:
        # An object array is refused only if an input needs it: labels and file names are often saved as one.
        return Array(self.shape, self.rows, refusal=self._pickled() if self.dtype.hasobject else "")

    def _pickled(self) -> str:
        return (
            f"{self} holds pickled Python objects, which are never loaded; save arrays of numbers, "
            "and samples of different shapes as a folder of .npz files"
        )

    def rows(self, start: int, stop: int) -> Any:
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        if not (stop - start) * self.width:
            array = np.zeros(shape, self.dtype)
        else:
            with reading(self.path):
                array = self._bytes(start, stop).reshape(-1).view(self.dtype).reshape(shape)
        return to_torch(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))

    def _bytes(self, start: int, stop: int) -> Bytes:
        if self.offset is not None and not self.fortran:
            with self._open(start * self.width) as file:
                return _take(file, (stop - start) * self.width)
        if self.slabs is None:
            with self._open() as file:
                chunks = self._transposed(file) if self.fortran else self._in_order(file)
                self.slabs = [self.spool.put(torch.from_numpy(slab)) for slab in chunks]
        step, store = self.slab_rows, self.spool.store
        firsts = range(start - start % step, stop, step)
        return np.concatenate([store[self.slabs[at // step]].numpy()[max(start - at, 0) : stop - at] for at in firsts])

    @contextmanager
    def _open(self, skip: int = 0) -> Iterator[IO[bytes]]:
        if self.offset is not None:
            with self.path.open("rb") as file:
                file.seek(self.offset + self.header + skip)
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.name or "") as packed:
                packed.read(self.header)
                yield packed

    def _in_order(self, file: IO[bytes]) -> Iterator[Bytes]:
        for start in range(0, self.count, self.slab_rows):
            yield _take(file, min(self.slab_rows, self.count - start) * self.width).reshape(-1, self.width)

    def _transposed(self, file: IO[bytes]) -> Iterator[Bytes]:
        """Fortran order scatters each row over the whole file, so transpose in tiles: one sweep, bounded memory."""
        count, itemsize, spool = self.count, self.dtype.itemsize, self.spool
        columns, across = self.width // itemsize, max(1, _CHUNK_BYTES // (count * itemsize))
        down = self.slab_rows * max(1, _CHUNK_BYTES // (self.slab_rows * self.width))
        bands: dict[int, list[int]] = {start: [] for start in range(0, count, down)}
        for column in range(0, columns, across):
            chunk = _take(file, min(across, columns - column) * count * itemsize).reshape(-1, count, itemsize)
            for start, tiles in bands.items():
                tiles.append(spool.put(torch.from_numpy(chunk[:, start : start + down].copy())))
        for tiles in bands.values():
            band = np.concatenate([spool.store.pop(tile).numpy() for tile in tiles])
            rows = band.view(f"V{itemsize}").reshape(*self.shape[:0:-1], -1).T
            for start in range(0, len(rows), self.slab_rows):
                yield rows[start : start + self.slab_rows].copy().reshape(-1).view(np.uint8).reshape(-1, self.width)


def _take(file: Any, size: int) -> Bytes:
    data = np.empty(size, np.uint8)
    if file.readinto(data) < size:
        raise EOFError("it ends in the middle of an array")
    return data
