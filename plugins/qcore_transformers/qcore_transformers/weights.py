"""A checkpoint as float32 tensors that take memory only while they are used."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from qcore import InputError
from qcore.errors import first_line
from qcore.graph import map_file

_ALIGNMENT = 64


def map_weights(files: Sequence[Path]) -> dict[str, Tensor]:
    """Widen the tensors one at a time into a scratch file, and map that."""
    places = {}
    with tempfile.TemporaryDirectory(prefix="qcore-", ignore_cleanup_errors=True) as folder:
        _check_room(Path(folder), files)
        with (scratch := Path(folder, "weights")).open("wb") as file:
            for name, tensor in _read(files):
                tensor = (tensor.float() if tensor.is_floating_point() else tensor).contiguous()
                file.write(bytes(-file.tell() % _ALIGNMENT))
                places[name] = slice(file.tell(), file.tell() + tensor.nbytes), tensor.dtype, tensor.shape
                file.write(tensor.numpy().data)
        content = map_file(scratch)  # the mapping outlives the file's name
    return {name: content[place].view(dtype).reshape(shape) for name, (place, dtype, shape) in places.items()}


def _check_room(folder: Path, files: Sequence[Path]) -> None:
    needed = sum(4 * math.prod(shape) for file in files for shape in _shapes(file).values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f'the weights take {needed / 1e6:,.0f} MB as float32, but "{folder.parent}" has only {free / 1e6:,.0f} MB '
            "free; make room, or set TMPDIR to a folder on another disk"
        )


def _shapes(file: Path) -> dict[str, Sequence[int]]:
    try:
        if file.suffix != ".safetensors":
            return {name: tensor.shape for name, tensor in _unpickled(file).items()}
        with safetensors.safe_open(file, "pt") as opened:
            return {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118  (no dict)
    except Exception as error:  # both readers raise many kinds
        raise InputError(f'the checkpoint "{file}" is damaged: {first_line(error)}') from error


def _unpickled(file: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(file, map_location="cpu", weights_only=True)
    return tensors


def _read(files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        if file.suffix != ".safetensors":
            yield from _unpickled(file).items()
            continue
        for name in _shapes(file):
            with safetensors.safe_open(file, "pt") as opened:  # anew each time, or all that was read stays in memory
                yield name, opened.get_tensor(name)
