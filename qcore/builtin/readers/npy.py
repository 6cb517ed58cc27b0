"""Samples from .npy and .npz files, a few rows at a time and with no pickle.

`np.load` reads an archive's arrays whole, and the pages of one lasting memory map count as resident. So that memory
stays flat, an archive's arrays are unpacked to a temporary file, and each array is mapped anew for every read.
"""

from __future__ import annotations

import math
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from qcore import limits
from qcore.builtin.readers.images import ImageReader
from qcore.builtin.readers.other_files import no_reader
from qcore.damage import is_pointer, reading
from qcore.data.arrays import Array, copied
from qcore.data.chunks import Origin
from qcore.data.intake import Intake
from qcore.data.naming import Key, file_keys
from qcore.errors import InputError
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import ARRAYS, IMAGES, by_folder, count_files

_KIND = "an .npz or .npy file of numbers (pickled objects are never loaded)"
#: The most that is mapped at once of an array in Fortran order.
_BAND_BYTES = 16 << 20

#: The file that holds an array's values, and where they start.
Place = tuple[Path | IO[bytes], int]


@dataclass(frozen=True)
class ArrayReader:
    """An .npz or .npy file; a folder with one for each feed; or folders with an .npy for each input.

    One file holds an array for each input, with samples along the first axis; or a stack of whole feeds; or one feed.

    In a folder each file is one feed and is kept as it is, so lengths may differ. A file of over 64 samples is cut into
    batches. A folder with `INPUT.npy` for each input is read as one .npz is, and a folder of such folders has one feed
    in each.
    """

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        if request.images and count_files(source, IMAGES):
            return ImageReader().read(source, request)
        intake, opener = Intake(request), _Opener()
        files = intake.files(source, ARRAYS)
        singles = [file for file in files if file.suffix.lower() == ".npy"]
        if not Path(source).expanduser().is_dir():
            intake.add(file_keys(_arrays_of_any_name(opener, files[0])), Origin(str(files[0])), "samples")
        elif set(intake.inputs) <= {file.stem for file in singles}:
            folders = by_folder(singles)
            for folder, group in folders.items():
                leaves: dict[Key, Array] = {(file.stem,): opener.lone_array(file) for file in group}
                intake.add(leaves, Origin(str(folder)), "samples" if len(folders) == 1 else "feed")
        else:
            for file in files:
                intake.add(file_keys(opener.arrays(file)), Origin(str(file)), "feed")
        return intake.samples(f'"{source}" has no samples')


def _arrays_of_any_name(opener: _Opener, path: Path) -> dict[str, Array]:
    """This reader gets the files that no other takes, so it is the one to say that a file holds no samples."""
    try:
        return opener.arrays(path)
    except InputError as error:
        if ARRAYS.fullmatch(path.name) or isinstance(error.__cause__, PermissionError) or is_pointer(path):
            raise
        raise InputError(no_reader(path)) from error


class _Opener:
    """Opens files. The arrays of archives are unpacked when first read, all into one temporary file."""

    def arrays(self, path: Path) -> dict[str, Array]:
        """The arrays of an .npz by name, or that of an .npy as "arr_0". Only headers are read."""
        with reading(path, _KIND):
            loaded = np.load(path, mmap_mode="r")
            if isinstance(loaded, np.memmap):
                place = path, loaded.offset
                return {"arr_0": _array(path, loaded.shape, np.isfortran(loaded), loaded.dtype, lambda: place)}
            with loaded:
                limits.UNPACKED_BYTES.check(sum(entry.file_size for entry in loaded.zip.infolist()), f'"{path}"')
                names = [name for name in loaded.zip.namelist() if name.endswith(".npy") and "__MACOSX/" not in name]
                if not names:
                    raise InputError(f'"{path}" holds no NumPy arrays, so there are no samples; use numpy.savez')
                return {name.removesuffix(".npy"): self._member(path, loaded.zip, name) for name in names}

    def lone_array(self, path: Path) -> Array:
        """The array of an .npy, which is refused only if an input needs it: labels are often saved as objects."""
        try:
            return next(iter(self.arrays(path).values()))
        except InputError as error:
            return Array.refused(str(error))

    def _member(self, path: Path, archive: zipfile.ZipFile, name: str) -> Array:
        entry, npy = archive.getinfo(name), np.lib.format
        with archive.open(entry) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
            header = file.tell()
        if dtype.hasobject:
            return Array.refused(
                f'"{name}" in "{path}" holds pickled Python objects, which are never loaded; save arrays of numbers, '
                "and samples of different shapes as a folder of .npz files",
                shape,
            )
        if not 0 <= math.prod(shape) * dtype.itemsize <= entry.file_size - header:
            raise InputError(f'"{name}" in "{path}" is truncated: it has too few bytes for its shape {list(shape)}')
        return _array(path, shape, fortran, dtype, cache(partial(self._unpack, path, entry, header)))

    def _unpack(self, path: Path, entry: zipfile.ZipInfo, header: int) -> Place:
        start = self._unpacked.seek(0, os.SEEK_END)
        with zipfile.ZipFile(path) as archive, archive.open(entry) as packed:
            try:
                shutil.copyfileobj(packed, self._unpacked)
                self._unpacked.flush()
            except OSError as error:
                raise InputError(f'"{path}" cannot be unpacked ({error}); set TMPDIR to a larger disk') from error
        return self._unpacked, start + header

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="qcore-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _array(
    path: Path, shape: tuple[int, ...], fortran: bool, dtype: np.dtype[Any], place: Callable[[], Place]
) -> Array:
    count, width = shape[0] if shape else 1, math.prod(shape[1:])
    limits.TENSOR_BYTES.check(width * dtype.itemsize, f'one sample of "{path}"')

    def mapped() -> np.ndarray[Any, Any]:
        file, offset = place()
        return np.memmap(file, dtype, "r", offset, (count, width), "F" if fortran else "C")

    def rows(start: int, stop: int) -> Any:
        wanted = (stop - start, *shape[1:]) if shape else ()
        if not math.prod(wanted) * dtype.itemsize:
            return copied(np.zeros(wanted, dtype))
        with reading(path, _KIND):
            if not fortran:
                return copied(mapped()[start:stop].reshape(wanted))
            # Fortran order scatters each row over the whole file.
            step = max(1, _BAND_BYTES // (count * dtype.itemsize))
            bands = [np.array(mapped()[start:stop, first : first + step]) for first in range(0, width, step)]
            return copied(np.hstack(bands).reshape(wanted, order="F"))

    return Array(shape, rows)
