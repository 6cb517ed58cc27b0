"""Merging a fine-tune's adapter into its base model, by peft."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from qcore import InputError

#: In the order that peft prefers.
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
#: For each of peft's tasks, the classes that have its head.
_HEADS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}


def check_installed(model: object) -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError(f'"{model}" has an adapter, which the package peft merges; install it with "pip install peft"')


def class_name(settings: Mapping[str, Any], config: Any) -> str | None:
    """The class that an adapter was trained on, whose head may not be that of the base's checkpoint."""
    if name := (settings.get("auto_mapping") or {}).get("base_model_class"):
        return str(name)
    classes = getattr(transformers, _HEADS[task]) if (task := settings.get("task_type")) in _HEADS else {}
    if type(config) not in classes or any(name.endswith("Generation") for name in config.architectures or ()):
        return None
    return str(classes[type(config)].__name__)


def merge(module: Any, folder: Path) -> tuple[Any, set[str]]:
    """The merged module, and the names of the parameters that the adapter has replaced whole."""
    import peft  # only a model with an adapter needs it

    about, config = f'the adapter in "{folder}"', peft.PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning:
        raise InputError(f"{about} is a learned prompt, which cannot be merged into the model's weights")
    with warnings.catch_warnings(action="ignore"):
        tuned = peft.get_peft_model(module, config)
        try:
            found = tuned.load_adapter(str(folder), "default", torch_device="cpu")
        except RuntimeError as error:
            raise InputError(
                f"{about} does not fit its base model; put the config.json that it was trained with beside it. "
                + str(error).splitlines()[-1].strip()
            ) from error
        if misfits := [*found.unexpected_keys, *found.missing_keys]:
            raise InputError(f'{about} does not fit its base model: only one of the two has "{misfits[0]}"')
        for name, tensor in tuned.named_parameters():
            if "default" in name.split(".") and not tensor.isfinite().all():
                raise InputError(f'{about} has NaN or infinity in "{name}"; give one from before its training diverged')
        _untie(module, peft.tuners.tuners_utils.BaseTunerLayer)
        replaced = {name.replace(".original_module", "") for name in module.state_dict() if ".original_module" in name}
        return tuned.merge_and_unload().eval(), replaced


def _untie(module: Any, adapted: type) -> None:
    """What is merged into a head must not reach the embedding that shares its weight, nor the other way round."""
    tied = {name.removesuffix(".weight") for pair in module.all_tied_weights_keys.items() for name in pair}
    for name, layer in module.named_modules():
        if name in tied and isinstance(layer, adapted):
            base = layer.get_base_layer()  # type: ignore[attr-defined]
            base.weight = torch.nn.Parameter(base.weight.detach().clone())
