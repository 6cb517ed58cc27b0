"""A model's config, module and processor, as transformers builds them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from qcore import InputError
from qcore.errors import first_line
from qcore_transformers import hub
from qcore_transformers.weights import map_weights

Task = Literal["decoder", "encoder", "encoder-decoder"]
Medium = Literal["text", "audio", "images"]

_MEDIA: dict[str, Medium] = {
    "input_ids": "text",
    "input_features": "audio",
    "input_values": "audio",
    "pixel_values": "images",
}
_TRUST = "--frontend transformers:trust_remote_code=true"


@dataclass(frozen=True)
class Pretrained:
    """A model on the Hub or in a folder. Each part is read when it is first asked for."""

    #: As `hub.full_name` gives it.
    name: str
    trust_remote_code: bool = False

    def __str__(self) -> str:
        return self.name if Path(self.name).is_absolute() else self.name.partition("@")[0]

    @cached_property
    def folder(self) -> Path:
        return hub.folder_of(self.name)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What config.json holds."""
        if not (self.folder / "config.json").is_file():
            raise InputError(f'"{self}" has no config.json, so it is no model for transformers')
        settings = hub.read_json(self.folder / "config.json")
        if quantization := settings.get("quantization_config"):
            method = quantization.get("quant_method", "some method")
            raise InputError(f'"{self}" is quantized already, by {method}; give the float model that it was made from')
        return settings

    @cached_property
    def config(self) -> Any:
        is_remote = "auto_map" in self.settings and self.settings.get("model_type") not in transformers.CONFIG_MAPPING
        if is_remote and not self.trust_remote_code:
            raise InputError(f'"{self}" is built by code of its own. If you trust that code, allow it with {_TRUST}')
        return self._part(transformers.AutoConfig, "config")

    @cached_property
    def architecture(self) -> Any:
        """The module's class, which has the head that the model was saved with."""
        config = self.config
        name = next(iter(config.architectures or ()), "")
        remote = [path for path in getattr(config, "auto_map", {}).values() if str(path).endswith(f".{name}")]
        if remote and self.trust_remote_code:
            with self._building("code"):
                return get_class_from_dynamic_module(remote[0], self.folder)
        if hasattr(transformers, name):
            return getattr(transformers, name)
        if type(config) not in transformers.MODEL_MAPPING:
            raise InputError(f'transformers has no class for "{self}", whose config names "{name}"')
        return transformers.MODEL_MAPPING[type(config)]

    @property
    def task(self) -> Task:
        return task_of(self.architecture, self.config)

    @property
    def medium(self) -> Medium:
        if (name := self.architecture.main_input_name) not in _MEDIA:
            raise InputError(f'"{self}" takes "{name}", which is neither text, audio nor images')
        return _MEDIA[name]

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._part(transformers.AutoTokenizer, "tokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
            raise InputError(f'"{self}" has no tokenizer; save one into its folder')
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        """What turns audio or images into the model's inputs."""
        audio = self.medium == "audio"
        return self._part(transformers.AutoFeatureExtractor if audio else transformers.AutoImageProcessor, "processor")

    @cached_property
    def generation(self) -> Any:
        """The settings that the model generates with."""
        with self._building("generation config"):
            if (self.folder / "generation_config.json").exists():
                return transformers.GenerationConfig.from_pretrained(self.folder)
            return transformers.GenerationConfig.from_model_config(self.config)

    @property
    def end_tokens(self) -> list[int]:
        """Those at which generation stops."""
        tokens = self.generation.eos_token_id
        tokens = [tokens] if isinstance(tokens, int) else tokens or []
        return [token for token in tokens if token < self.config.get_text_config().vocab_size]

    @cached_property
    def checkpoint(self) -> list[Path]:
        return hub.checkpoint_files(self.name)

    def module(self) -> Any:
        """A new module in float32, whose weights are read from disk as they are used."""
        architecture, weights = self.architecture, map_weights(self.checkpoint)
        with self._building("weights"):
            module, found = architecture.from_pretrained(
                None,
                config=self.config,
                state_dict=weights,
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
            )
        if self.task != "encoder":
            module.generation_config = self.generation
        if missing := sorted(name for name in found["missing_keys"] if "pooler." not in name):  # no task uses that
            raise InputError(f'the checkpoint of "{self}" lacks "{missing[0]}", which {architecture.__name__} needs')
        return module.requires_grad_(False)

    def load_like(self, folder: Path) -> Any:
        """Another checkpoint of this model, in float32."""
        with Pretrained(str(folder))._building("weights"):
            return self.architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def _part(self, auto: Any, what: str) -> Any:
        with self._building(what):
            return auto.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @contextmanager
    def _building(self, what: str) -> Iterator[None]:
        try:
            with quiet():
                yield
        except InputError:
            raise
        except Exception as error:  # transformers raises many kinds, and a model's own code any
            advice = f"; allow its code with {_TRUST}" if "trust_remote_code" in str(error) else ""
            raise InputError(f'the {what} of "{self}" cannot be loaded: {first_line(error)}{advice}') from error


def task_of(architecture: Any, config: Any) -> Task:
    if not architecture.can_generate():
        return "encoder"
    return "encoder-decoder" if config.is_encoder_decoder else "decoder"


@contextmanager
def quiet() -> Iterator[None]:
    """Without the progress bars of transformers, and its advice, which is for those who call it themselves."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
