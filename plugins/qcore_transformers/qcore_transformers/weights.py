"""A checkpoint as float32 tensors that take memory only while they are used, and what a module makes of them."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from qcore import InputError
from qcore.errors import first_line
from qcore.graph import map_file

_ALIGNMENT = 64
_MAKE_ROOM = "make room, or set TMPDIR to a folder on another disk"


class Checkpoint:
    """The tensors of some files, widened one at a time into a scratch file that is then mapped.

    That file has no name, so the system removes it however the process ends.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        #: Each tensor's type and shape in its file.
        self.stored = {name: tensor for file in files for name, tensor in _headers(file).items()}
        self._with_nan: set[str] = set()
        self._with_infinity: set[str] = set()
        folder, needed = tempfile.gettempdir(), sum(4 * tensor.numel() for tensor in self.stored.values())
        about = f"the weights take {needed / 1e6:,.0f} MB as float32"
        if needed > (free := shutil.disk_usage(folder).free):
            raise InputError(f'{about}, but "{folder}" has only {free / 1e6:,.0f} MB free; {_MAKE_ROOM}')
        try:
            self.tensors = self._map(files)
        except OSError as error:
            raise InputError(f'{about}, and cannot be written to "{folder}": {error.strerror}; {_MAKE_ROOM}') from error

    def _map(self, files: Sequence[Path]) -> dict[str, Tensor]:
        places = {}
        with tempfile.TemporaryFile() as scratch:
            for name, stored in _read(files):
                tensor = (stored.float() if stored.is_floating_point() else stored).contiguous()
                if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
                    (self._with_nan if tensor.isnan().any() else self._with_infinity).add(name)
                scratch.write(bytes(-scratch.tell() % _ALIGNMENT))
                places[name] = slice(scratch.tell(), scratch.tell() + tensor.nbytes), tensor.dtype, tensor.shape
                scratch.write(tensor.numpy().data)
            content = map_file(scratch)
        return {name: content[place].view(dtype).reshape(shape) for name, (place, dtype, shape) in places.items()}

    def dropped(self, module: Any, unexpected: Collection[str]) -> dict[str, int]:
        """The bytes of each tensor that a module has not taken, with those that transformers keeps quiet about."""
        taken = {tensor.data_ptr() for tensor in module.state_dict().values()}
        ignored = [
            name
            for name, tensor in self.tensors.items()
            if tensor.data_ptr() not in taken
            and any(re.search(pattern, name) for pattern in module._keys_to_ignore_on_load_unexpected or ())
        ]
        return {name: self.stored[name].nbytes if name in self.stored else 0 for name in (*unexpected, *ignored)}

    def faults(self, module: Any, dropped: Collection[str]) -> Iterator[str]:
        """What is wrong with the tensors that a module has taken. Loading renames them, but for the last word."""
        floats = {_last_word(name) for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
        learned = {_last_word(name) for name, _ in module.named_parameters()}  # a buffer may be an infinite bound
        for name, stored in self.stored.items():
            if name in dropped or _last_word(name) not in floats:
                continue
            if not stored.is_floating_point() or stored.itemsize == 1:
                kind = str(stored.dtype).removeprefix("torch.")
                yield f'holds "{name}" in {kind}, so it is quantized already; give the float model'
            elif name in self._with_nan or (name in self._with_infinity and _last_word(name) in learned):
                yield f'has NaN or infinity in "{name}"; give a checkpoint from before its training diverged'


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _headers(file: Path) -> dict[str, Tensor]:
    if not file.is_file():
        raise InputError(f'the checkpoint lacks its file "{file}"')
    try:
        return dict(load_state_dict(file, map_location="meta"))
    except Exception as error:  # both readers raise many kinds
        raise InputError(f'the checkpoint "{file}" is damaged: {first_line(error)}') from error


def _read(files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        if file.suffix != ".safetensors":
            yield from load_state_dict(file).items()
            continue
        for name in _headers(file):
            with safetensors.safe_open(file, "pt") as opened:  # anew each time, or all that was read stays in memory
                yield name, opened.get_tensor(name)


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
