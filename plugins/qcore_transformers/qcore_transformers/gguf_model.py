"""A float GGUF file as the model, where transformers can load it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from qcore import InputError
from qcore.scratch import scratch_folder
from qcore_transformers import hub
from qcore_transformers.checkpoint import StoredTensor
from qcore_transformers.llama.container import FLOAT_TYPES, read_float_file, shards_of
from qcore_transformers.pretrained import Pretrained

#: The setting in such a model's config that holds the file's name.
FILE_SETTING = "converted_from"


def open_model(source: Any, trust_remote_code: bool = False) -> Pretrained:
    """The model of a name, a folder or a GGUF file."""
    name = hub.full_name(source)
    return (GgufModel if Path(name).is_file() else Pretrained)(name, trust_remote_code)


@dataclass(frozen=True)
class GgufModel(Pretrained):
    """transformers makes a config and a tokenizer of the file's keys, and reads all its weights into memory."""

    @cached_property
    def folder(self) -> Path:
        return Path(self.name).parent

    @cached_property
    def adapter(self) -> dict[str, Any]:
        return {}

    @cached_property
    def paths(self) -> dict[str, Path]:
        return {}

    @property
    def _has_one_folder(self) -> bool:
        return False

    @cached_property
    def checkpoint(self) -> list[Path]:
        if len(shards_of(Path(self.name))) > 1:
            raise InputError(f'"{self}" is one of several files; join them with "llama-gguf-split --merge"')
        return [Path(self.name)]

    @cached_property
    def _type(self) -> Any:
        _, tensors = read_float_file(self.checkpoint[0])
        types = Counter(tensor.type for tensor in tensors.values() if len(tensor.shape) > 1)
        return FLOAT_TYPES.get(types.most_common(1)[0][0], FLOAT_TYPES["BF16"])

    def _load(self, auto: Any, what: str, **options: Any) -> Any:
        try:
            with self._building(what):
                return auto.from_pretrained(self.folder, gguf_file=Path(self.name).name, **options)
        except InputError as error:
            advice = f"Give the checkpoint that it was made from as the model, and --backend gguf:base={self}"
            raise InputError(f"{str(error).rstrip('.')}. {advice}") from error

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        dtype, config = self._type, self._load(transformers.AutoConfig, "config")
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f'"{self}" is a {config.model_type}, and only a decoder is read from a GGUF file')
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        config.update({"dtype": dtype, FILE_SETTING: Path(self.name).name})
        with scratch_folder() as folder:
            config.save_pretrained(folder)
            self._load(transformers.AutoTokenizer, "tokenizer").save_pretrained(folder)
            return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    def stored_tensors(self) -> dict[str, StoredTensor]:
        module = self._load(self.architecture, "weights", dtype=self._type)
        tensors = {name: t for name, t in module.state_dict().items() if name not in module.all_tied_weights_keys}
        return {name: StoredTensor(tuple(t.shape), t.dtype, t.detach) for name, t in tensors.items()}
