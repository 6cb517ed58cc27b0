"""Samples from .safetensors files, a few rows at a time."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from qcore.damage import reading, require
from qcore.data.arrays import Array, copied, in_memory
from qcore.data.chunks import Form, Origin
from qcore.data.intake import Intake
from qcore.data.naming import file_keys
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import SAFETENSORS

_KIND = "a safetensors file"


@dataclass(frozen=True)
class SafetensorsReader:
    """A .safetensors file, or a folder with one for each feed. They hold samples as .npz files do.

    It needs the extra `safetensors`.
    """

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake = Intake(request)
        form: Form = "feed" if Path(source).expanduser().is_dir() else "samples"
        for path in intake.files(source, SAFETENSORS):
            with reading(path, _KIND), _open(path) as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            arrays = {name: Array(shape, partial(_rows, path, name)) for name, shape in shapes.items()}
            intake.add(file_keys(arrays), Origin(str(path)), form)
        return intake.samples(f'"{source}" has no samples')


def _open(path: Path) -> Any:
    return require("safetensors", "safetensors").safe_open(path, framework="pt")


def _rows(path: Path, name: str, start: int, stop: int) -> Any:
    """The file is mapped anew for every read, as the pages of a lasting map count as resident."""
    with reading(path, _KIND), _open(path) as file:
        part = file.get_slice(name)
        is_cut = part.get_shape() and 0 not in part.get_shape()
        return copied(part[start:stop]) if is_cut else in_memory(file.get_tensor(name)).rows(start, stop)
