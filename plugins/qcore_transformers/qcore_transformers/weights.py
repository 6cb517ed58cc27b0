"""Weights as plain float32 tensors that take memory only while they are used, and the names of those left out."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from qcore import InputError
from qcore.graph import map_file

_ALIGNMENT = 64
_MAKE_ROOM = "make room, or set TMPDIR to a folder on another disk"


def widened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Plain tensors, written one at a time into a scratch file that is then mapped.

    That file has no name, so the system removes it however the process ends.
    """
    folder, needed = tempfile.gettempdir(), sum(tensor.nbytes for tensor in tensors.values())
    about = f"the weights take {needed / 1e6:,.0f} MB as float32"
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(f'{about}, but "{folder}" has only {free / 1e6:,.0f} MB free; {_MAKE_ROOM}')
    places = {}
    try:
        with tempfile.TemporaryFile() as scratch:
            for name, tensor in tensors.items():
                scratch.write(bytes(-scratch.tell() % _ALIGNMENT))
                places[name] = slice(scratch.tell(), scratch.tell() + tensor.nbytes)
                scratch.write(tensor.contiguous().numpy().data)
            content = map_file(scratch)
    except OSError as error:
        raise InputError(f'{about}, and cannot be written to "{folder}": {error.strerror}; {_MAKE_ROOM}') from error
    return {name: content[places[name]].view(tensor.dtype).reshape(tensor.shape) for name, tensor in tensors.items()}


def first_not_finite(tensors: Mapping[str, Tensor], learned: Collection[str]) -> str | None:
    """A buffer, which is not `learned`, may be an infinite bound."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            bounds = torch.stack(tensor.aminmax())
            if bounds.isnan().any() or (name in learned and bounds.isinf().any()):
                return name
    return None


def parts(left_out: Mapping[str, int], kept: Collection[str]) -> list[str]:
    """Tensors and their bytes, summed up as the largest parts of a model of which nothing is kept."""
    partly_kept = {prefix for name in kept for prefix in _prefixes(name)}
    sizes = Counter[str]()
    for name, size in left_out.items():
        part = next((prefix for prefix in _prefixes(name) if prefix not in partly_kept), name)
        sizes[re.sub(r"\.\d+\.", ".*.", part)] += size
    return [f"{part} ({_in_words(size)})" if size else part for part, size in sizes.most_common()]


def _prefixes(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]


def _in_words(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.2g} kB"
