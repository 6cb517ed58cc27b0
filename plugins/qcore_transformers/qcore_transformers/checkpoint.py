"""A checkpoint's tensors under a module's names, each read from its file only when it is used."""

from __future__ import annotations

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from qcore import InputError
from qcore.errors import first_line
from qcore.graph import Deferred, MappedFile

#: Older checkpoints hold these buffers, which transformers now computes.
_OBSOLETE = re.compile(r"rotary_emb\.inv_freq|(^|\.)position_ids$")
_HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def tensors_in(files: Sequence[Path]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for file in files:
        if not file.is_file():
            raise InputError(f'the checkpoint lacks its file "{file}"')
        try:
            found |= _in_safetensors(file) if file.suffix == ".safetensors" else _in_pickle(file)
        except Exception as error:  # both readers raise many kinds
            raise InputError(f'the checkpoint "{file}" is damaged: {first_line(error)}') from error
    return found


def _in_pickle(file: Path) -> dict[str, StoredTensor]:
    tensors = load_state_dict(file).items()
    return {name: StoredTensor(tuple(tensor.shape), tensor.dtype, tensor.detach) for name, tensor in tensors}


def _in_safetensors(file: Path) -> dict[str, StoredTensor]:
    """The library's own reader maps the whole file writable, which a machine with less memory refuses."""
    with file.open("rb") as opened:
        start = _HEADER_LENGTH_BYTES + int.from_bytes(opened.read(_HEADER_LENGTH_BYTES), "little")
        if start > (size := file.stat().st_size):
            raise ValueError("it ends within its header")
        header = json.loads(opened.read(start - _HEADER_LENGTH_BYTES))
    header.pop("__metadata__", None)
    mapped, found = MappedFile(file), {}
    for name, entry in header.items():
        (first, stop), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), str_to_torch_dtype[entry["dtype"]]
        read = partial(_read, mapped, start + first, stop - first, dtype, shape)
        found[name] = StoredTensor(shape, dtype, read)
        if first < 0 or start + stop > size or stop - first != found[name].nbytes:
            raise ValueError(f'it does not hold all of "{name}"')
    return found


def _read(mapped: MappedFile, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return mapped.read(offset, size).view(dtype).reshape(shape) if size else torch.empty(shape, dtype=dtype)


class Checkpoint:
    """What `from_pretrained` would put into a module, by its own rules for renaming, stacking and dequantizing.

    `module` may be on the meta device. `quantizer` is transformers' own, for a checkpoint in FP8 or MXFP4.
    """

    def __init__(self, stored: Mapping[str, StoredTensor], module: Any, quantizer: Any = None) -> None:
        self._stored, self._module, self._quantizer = stored, module, quantizer
        self._wanted: dict[str, Tensor] = module.state_dict()
        #: By the module's names. Those of a float type are `Deferred`, as float32.
        self.tensors: dict[str, Tensor] = {}
        #: The bytes of each tensor that the module has no place for.
        self.dropped: dict[str, int] = {}
        #: The shapes, as given and as wanted, where those differ.
        self.mismatched: dict[str, tuple[list[int], list[int]]] = {}
        #: What is wrong with the tensors' types, each as the end of a sentence.
        self.faults: list[str] = []
        #: The checkpoint's names, by the module's, of the tensors that are only renamed.
        self.renamed: dict[str, str] = {}
        self._take_all()

    def _take_all(self) -> None:
        rules = get_model_conversion_mapping(self._module, None, self._quantizer)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        parts = defaultdict(list)
        for key, name, pattern in self._renamed([r for r in rules if isinstance(r, WeightRenaming)], converters):
            if name not in self._wanted:
                if not _OBSOLETE.search(key):
                    self.dropped[key] = self._stored[key].nbytes
            elif pattern is None:
                self._take(name, key)
            else:
                parts[name].append((key, pattern))
        for first, sources in parts.items():
            converter = by_pattern[sources[0][1]]
            if self._quantizer is None:
                self.faults += [fault for key, _ in sources for fault in self._type_faults(key)]
            for target in converter.target_patterns:
                if (name := first.replace(converter.target_patterns[0], target)) in self._wanted:
                    read = partial(self._convert, converter, sources, first, name)
                    self.tensors[name] = Deferred.of(self._wanted[name].shape, read)

    def _renamed(self, renamings: list[Any], converters: list[Any]) -> Iterator[tuple[str, str, str | None]]:
        """Each key with its name in the module, and the pattern of the converter that takes it, if one does."""
        prefix, wanted = self._module.base_model_prefix, self._wanted
        for key in sorted(self._stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            yield key, name, pattern

    def _take(self, name: str, key: str) -> None:
        stored, wanted = self._stored[key], self._wanted[name]
        if key != name:
            self.renamed[name] = key
        if stored.shape != wanted.shape:
            self.mismatched[name] = list(stored.shape), list(wanted.shape)
        elif wanted.is_floating_point():
            self.faults += self._type_faults(key)
            self.tensors[name] = Deferred.of(stored.shape, stored.read)
        else:
            self.tensors[name] = stored.read().to(wanted.dtype, copy=True)

    def _type_faults(self, key: str) -> list[str]:
        if (dtype := self._stored[key].dtype).is_floating_point and dtype.itemsize > 1:
            return []
        kind = str(dtype).removeprefix("torch.")
        return [f'holds "{key}" in {kind}, so it is quantized already; give the float model']

    def _convert(self, converter: Any, sources: list[tuple[str, str]], first: str, name: str) -> Tensor:
        converter = copy.deepcopy(converter)  # it collects its tensors
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, self._stored[key].read().clone())
        about = f'the checkpoint\'s "{sources[0][0]}" and its like'
        try:
            made = converter.convert(first, self._module, self._module.config, self._quantizer)[name]
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f'{about} do not make "{name}": {first_line(error)}') from error
        tensor: Tensor = (made[0] if isinstance(made, list) else made).detach()
        if tensor.shape != (wanted := self._wanted[name].shape):
            raise InputError(f'{about} make "{name}" {list(tensor.shape)}, but its config makes it {list(wanted)}')
        return tensor

    def with_ties(self) -> dict[str, Tensor]:
        """`tensors`, with those that the checkpoint holds under the name of another which they are tied to."""
        tensors = dict(self.tensors)
        pairs = list(self._module.all_tied_weights_keys.items())
        for name, other in [*((second, first) for first, second in pairs), *pairs]:
            if name not in tensors and other in tensors:
                tensors[name] = tensors[other]
        return {name: tensors[name] for name in self._wanted if name in tensors}
