"""A model's config, module and processor, as transformers builds them."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers.auto import AutoHfQuantizer

from qcore import InputError
from qcore.errors import first_line
from qcore.scratch import scratch_folder
from qcore_transformers import adapter, attachments, hub, weights
from qcore_transformers.checkpoint import Checkpoint, StoredTensor, tensors_in
from qcore_transformers.modules import experts

Task = Literal["decoder", "encoder", "encoder-decoder"]
Medium = Literal["text", "audio", "images"]

_MEDIA: dict[str, Medium] = {
    "input_ids": "text",
    "input_features": "audio",
    "input_values": "audio",
    "pixel_values": "images",
}
#: The methods in which models are published with no float checkpoint beside them.
_DEQUANTIZED = ("fp8", "mxfp4")
_TRUST = "--frontend transformers:trust_remote_code=true"


@dataclass(frozen=True)
class Loaded:
    """A module, and how it differs from its checkpoint."""

    module: Any
    #: By the module's names. Where the module is only a skeleton, they are read as they are used.
    tensors: Mapping[str, Tensor]
    #: The bytes of each tensor of the checkpoint that the module has no place for.
    dropped: Mapping[str, int]
    #: The parameters that the checkpoint lacks, which must not reach the output.
    absent: frozenset[str]
    #: The checkpoint's names, by the module's, where they differ.
    renamed: Mapping[str, str] = field(default_factory=dict)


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
    def adapter(self) -> dict[str, Any]:
        """The settings of the model's adapter, if it has one."""
        if not (file := self.folder / hub.ADAPTER_CONFIG).is_file():
            return {}
        adapter.check_installed(self)
        return dict(attachments.parse_json(file.read_bytes(), file))

    @cached_property
    def base(self) -> str:
        """The name of the model that has the weights: another one, for an adapter that does not lie beside them."""
        if not self.adapter:
            return self.name
        if Path(self.name).is_absolute() and (self.folder / hub.CONFIG).is_file():
            with suppress(hub.NoWeights):
                hub.checkpoint_of(self.name)
                return self.name
        if not (name := self.adapter.get("base_model_name_or_path")):
            raise InputError(f'the adapter "{self}" names no base model; set its "base_model_name_or_path"')
        revision = None if Path(name).exists() else self.adapter.get("revision")
        try:
            return hub.full_name(f"{name}@{revision}" if revision else name)
        except InputError as error:
            raise InputError(f'the adapter "{self}" needs its "base_model_name_or_path", but {error}') from error

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The files that travel with the model, by relative name. An adapter's take the place of its base's."""
        own = attachments.find(self.name)
        if self.base == self.name:
            return own
        replaced = attachments.TOKENIZER_FILES if "tokenizer_config.json" in own else ()
        return {name: path for name, path in attachments.find(self.base).items() if name not in replaced} | own

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        """The content of those files."""
        with self._building("files"):
            return {name: attachments.read(path) for name, path in self.paths.items()}

    def read_json(self, name: str) -> dict[str, Any]:
        """What one of those files holds. It is empty if the model lacks the file."""
        return dict(attachments.parse_json(self.files.get(name, b"{}"), f"{self}/{name}"))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What config.json holds, as the float model has it."""
        if not (settings := self.read_json(hub.CONFIG)):
            raise InputError(f'"{self}" has no config.json, so it is no model for transformers')
        quantization = settings.pop("quantization_config", None)
        if quantization and (method := quantization.get("quant_method", "some method")) not in _DEQUANTIZED:
            raise InputError(f'"{self}" is quantized already, by {method}; give the float model that it was made from')
        return settings

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """How the checkpoint stores its weights, if not as plain floats."""
        return dict(self.read_json(hub.CONFIG).get("quantization_config") or {})

    @property
    def has_own_code(self) -> bool:
        """Whether only the code that comes with the model can build it."""
        return "auto_map" in self.settings and self.settings.get("model_type") not in transformers.CONFIG_MAPPING

    @cached_property
    def config(self) -> Any:
        if self.has_own_code and not self.trust_remote_code:
            raise InputError(f'"{self}" is built by code of its own. If you trust that code, allow it with {_TRUST}')
        config = self._part(transformers.AutoConfig, "config")
        vars(config).pop("quantization_config", None)
        if config.model_type == "timm_wrapper" and config.model_args:  # transformers passes this to timm itself
            config.model_args.pop("num_classes", None)
        return config

    @cached_property
    def architecture(self) -> Any:
        """The module's class, which has the head that the model was saved with."""
        config = self.config
        name = adapter.class_name(self.adapter, config) or next(iter(config.architectures or ()), "")
        if not name and config.model_type == "timm_wrapper" and config.num_labels:  # timm's configs name no class
            name = "TimmWrapperForImageClassification"
        remote = [path for path in getattr(config, "auto_map", {}).values() if str(path).endswith(f".{name}")]
        if remote and self.trust_remote_code:
            with self._unpacked() as folder, self._building("code"):
                return get_class_from_dynamic_module(remote[0], folder)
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
        """A model with two towers reads text as well as its images."""
        if has_two_towers(self.architecture):
            return "images"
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
            if settings := self.read_json("generation_config.json"):
                return transformers.GenerationConfig.from_dict(settings)
            return transformers.GenerationConfig.from_model_config(self.config)

    @property
    def end_tokens(self) -> list[int]:
        """Those at which generation stops."""
        tokens = self.generation.eos_token_id
        tokens = [tokens] if isinstance(tokens, int) else tokens or []
        return [token for token in tokens if token < self.config.get_text_config().vocab_size]

    @cached_property
    def checkpoint(self) -> list[Path]:
        """The files with the weights, without the adapter's."""
        files, folder = hub.checkpoint_of(self.base, self.config), hub.folder_of(self.base)
        if outside := [file for file in files if not Path(os.path.normpath(file)).is_relative_to(folder)]:
            raise InputError(f'the index of "{self}" names the file "{outside[0]}", which is not in its folder')
        return files

    @cached_property
    def adapter_files(self) -> list[Path]:
        """The adapter's config and weights, if there is one."""
        if not self.adapter:
            return []
        for name in adapter.WEIGHT_FILES:
            if (file := hub.folder_of(self.name, [name]) / name).is_file():
                return [self.folder / hub.ADAPTER_CONFIG, file]
        raise InputError(f'the adapter of "{self}" has no weights: neither {" nor ".join(adapter.WEIGHT_FILES)}')

    def module(self) -> Any:
        """A new module in float32, whose weights are read from disk as they are used."""
        return self.load().module

    def skeleton(self, *, runs: bool = False) -> Any:
        """The module on the meta device. One that `runs` is to become a `Hollow`."""
        config = copy.deepcopy(self.config)
        text = config.get_text_config()
        # torch's own attention is faster, but knows no soft cap.
        is_plain = self.architecture._supports_sdpa and not getattr(text, "attn_logit_softcapping", None)
        with self._building("config"), torch.device("meta"):
            config._attn_implementation = "sdpa" if runs and is_plain else "eager"
            module = self.architecture(config).float()
        for holder in module.modules():
            if runs and hasattr(holder, "is_transposed") and hasattr(holder, "config"):
                holder.config._experts_implementation_internal = experts.IMPLEMENTATION
        return module

    def stored_tensors(self) -> dict[str, StoredTensor]:
        return tensors_in(self.checkpoint)

    def _read(self, module: Any) -> Checkpoint:
        stored, quantizer = self.stored_tensors(), None
        with self._building("weights"):
            if self.quantization:
                quantizer = AutoHfQuantizer.from_config(self.quantization | {"dequantize": True}, pre_quantized=True)
            checkpoint = Checkpoint(stored, module, quantizer)
        if checkpoint.faults:
            raise InputError(f'the checkpoint of "{self}" {checkpoint.faults[0]}')
        return checkpoint

    def load_deferred(self) -> Loaded:
        """As `load`, with a skeleton for a module. Only merging an adapter, or making up a tensor, takes a copy."""
        module = self.skeleton(runs=True)
        checkpoint = self._read(module)
        tensors = checkpoint.with_ties()
        missing = module.state_dict().keys() - tensors.keys()
        if self.adapter_files or checkpoint.mismatched or _needed(missing):
            loaded = self.load()
            return replace(loaded, module=module)
        return Loaded(module, tensors, checkpoint.dropped, frozenset(missing), checkpoint.renamed)

    def load(self) -> Loaded:
        """The module that `from_pretrained` gives, with any adapter merged."""
        checkpoint = self._read(skeleton := self.skeleton())
        if name := weights.first_not_finite(checkpoint.tensors, dict(skeleton.named_parameters())):
            raise InputError(
                f'the checkpoint of "{self}" has NaN or infinity in "{name}"; give a checkpoint from before its '
                "training diverged"
            )
        module, found = self.build(weights.widened(checkpoint.tensors))
        missing, shapes = set(found["missing_keys"]), checkpoint.mismatched
        if self.adapter_files:
            with self._building("adapter"):
                module, replaced = adapter.merge(module, self.folder)
            missing -= replaced
            shapes = {name: pair for name, pair in shapes.items() if name not in replaced}
        if shapes:
            name, (given, wanted) = min(shapes.items())
            raise InputError(f'the checkpoint of "{self}" has "{name}" as {given}, but its config makes it {wanted}')
        if needed := _needed(missing):
            raise self.lacks(needed[0])
        return Loaded(
            module.requires_grad_(False),
            module.state_dict(),
            checkpoint.dropped,
            frozenset(missing),
            checkpoint.renamed,
        )

    def lacks(self, parameter: str) -> InputError:
        return InputError(f'the checkpoint of "{self}" lacks "{parameter}", which {self.architecture.__name__} needs')

    def build(self, tensors: Mapping[str, Tensor]) -> tuple[Any, dict[str, Any]]:
        """A module that shares these weights, and what transformers says of how they fit."""
        with self._building("weights"):
            module, found = self.architecture.from_pretrained(
                None,
                config=self.config,
                state_dict=dict(tensors),
                dtype=torch.float32,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if self.task != "encoder":
            module.generation_config = self.generation
        return module, found

    def load_like(self, folder: Path) -> Any:
        """Another checkpoint of this model, in float32."""
        with Pretrained(str(folder))._building("weights"):
            return self.architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    def _part(self, auto: Any, what: str) -> Any:
        with self._unpacked() as folder, self._building(what):
            return auto.from_pretrained(folder, trust_remote_code=self.trust_remote_code)

    @contextmanager
    def _unpacked(self) -> Iterator[Path]:
        """A folder with the model's files, as transformers reads them from nothing else."""
        files = self.files
        if self._has_one_folder:
            yield self.folder
            return
        with scratch_folder() as folder:
            attachments.write(files, folder)
            yield folder

    @property
    def _has_one_folder(self) -> bool:
        return self.base == self.name

    @contextmanager
    def _building(self, what: str) -> Iterator[None]:
        try:
            with quiet():
                yield
        except InputError:
            raise
        except ImportError as error:  # what to install is on a later line
            raise InputError(f'the {what} of "{self}" cannot be loaded: {" ".join(str(error).split())}') from error
        except Exception as error:  # transformers raises many kinds, and a model's own code any
            advice = f"; allow its code with {_TRUST}" if "trust_remote_code" in str(error) else ""
            raise InputError(f'the {what} of "{self}" cannot be loaded: {first_line(error)}{advice}') from error


def _needed(missing: Iterable[str]) -> list[str]:
    return sorted(name for name in missing if "pooler." not in name)  # only some tasks use that


def task_of(architecture: Any, config: Any) -> Task:
    if not architecture.can_generate():
        return "encoder"
    return "encoder-decoder" if config.is_encoder_decoder else "decoder"


def has_two_towers(architecture: Any) -> bool:
    """Whether it embeds texts and images apart, as CLIP does."""
    embeds_both = hasattr(architecture, "get_text_features") and hasattr(architecture, "get_image_features")
    return embeds_both and not architecture.can_generate()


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
