"""Where mlx-lm reads a model otherwise than transformers does."""

from __future__ import annotations

import json
import re
from typing import Any

from qcore import InputError
from qcore_transformers.pretrained import Pretrained

#: By a model's type, where a block holds its stacks of experts.
_EXPERTS = {
    "mixtral": "block_sparse_moe.switch_mlp",
    "granitemoe": "block_sparse_moe.switch_mlp",
    "qwen3_moe": "mlp.switch_mlp",
    "qwen3_5_moe": "mlp.switch_mlp",
    "qwen3_5_moe_text": "mlp.switch_mlp",
    "gemma4": "experts.switch_glu",
    "gemma4_text": "experts.switch_glu",
}
#: The layers that each of transformers' stacks holds, one below the other.
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
#: The types that mlx-lm knows only by the name of the model around them.
_TYPES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_BLOCK = re.compile(r".*\.layers\.\d+\.")


def expert_layers(model_type: str, parameter: str) -> list[str]:
    """The names in mlx-lm of the layers that a stack of experts holds."""
    block, stack = _BLOCK.match(parameter), parameter.rpartition(".")[2]
    if not (model_type in _EXPERTS and block and stack in _STACKED):
        known = ", ".join(_EXPERTS)
        raise InputError(f"the backend mlx writes the experts of {known}, and not of {model_type}; write a GGUF file")
    return [f"{block[0]}{_EXPERTS[model_type]}.{layer}" for layer in _STACKED[stack]]


def settings_of(model: Pretrained, *, tied: bool) -> dict[str, Any]:
    """The model's config as mlx-lm reads it, without the towers that it has no use for."""
    settings = {key: value for key, value in model.settings.items() if key not in ("vision_config", "audio_config")}
    if model.has_own_code:
        return settings
    text = _spelt_out(model.config.get_text_config()) | {"tie_word_embeddings": tied}
    if "text_config" in settings:
        return settings | {"text_config": settings["text_config"] | text, "vocab_size": text["vocab_size"]}
    model_type = model.config.model_type
    return settings | text | {"model_type": _TYPES.get(model_type, model_type)}


def _spelt_out(config: Any) -> dict[str, Any]:
    """With all that transformers takes for granted, as mlx-lm has other defaults, and under the keys of version 4."""
    settings = json.loads(config.to_json_string())
    settings |= {alias: settings[key] for alias, key in config.attribute_map.items() if key in settings}
    settings |= _rotation(settings.get("rope_parameters") or {})
    kinds = settings.get("layer_types") or []
    if config.model_type == "gemma3_text" and "full_attention" in kinds:
        settings["sliding_window_pattern"] = kinds.index("full_attention") + 1
    elif config.model_type == "gemma4_text":
        layer = config.per_layer_config[kinds.index("full_attention")]
        settings |= {"global_head_dim": layer.head_dim, "num_global_key_value_heads": layer.num_key_value_heads}
    elif config.model_type == "lfm2":
        settings["block_dim"] = config.hidden_size
    elif config.model_type == "qwen3_moe":
        settings.setdefault("head_dim", config.hidden_size // config.num_attention_heads)
    return dict(settings)


def _rotation(parameters: dict[str, Any]) -> dict[str, Any]:
    """Without these keys, most families take a base of 10,000 and no scaling, and say nothing."""
    rope = dict(parameters.get("full_attention", parameters))
    settings = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        settings["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if local := parameters.get("sliding_attention"):
        settings["rope_local_base_freq"] = local["rope_theta"]
    return settings
