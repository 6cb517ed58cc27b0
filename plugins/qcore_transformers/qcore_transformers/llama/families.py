"""The families of models whose GGUF files need no converter, and how llama.cpp's build of each differs from others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import MODEL_ARCH

_SILU, _GELU = ("silu", "swish"), ("gelu_new", "gelu_pytorch_tanh", "gelu")


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    #: The names in transformers of the one activation that llama.cpp computes.
    activations: tuple[str, ...] = _SILU
    #: The kinds of rotary embedding that it has.
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    #: Settings that llama.cpp has no key for, with the value that it assumes.
    assumed: Mapping[str, Any] = field(default_factory=dict)
    #: Keys that hold a setting as it is: the setting's name, by the method of `GGUFWriter` that adds the key.
    keys: Mapping[str, str] = field(default_factory=dict)
    #: Whether llama.cpp rotates neighbouring features of a head, where transformers pairs its two halves.
    interleaves: bool = False
    #: The matrices that transformers holds with a row for each input.
    transposes: tuple[str, ...] = ()
    #: What the model adds to the weight of each norm.
    norm_offset: float = 0.0
    #: Whether its layers can have a sliding window.
    has_windows: bool = False
    #: For the model of that depth, llama.cpp scales attention by the width over the heads, and not by a head's size.
    widest_depth: int = 0
    #: Whether it is also written without a head, as a model of embeddings.
    embeds: bool = False


_LLAMA = Family(MODEL_ARCH.LLAMA, ropes=("default", "linear", "llama3", "yarn"), interleaves=True)
_GRANITE = replace(
    _LLAMA,
    architecture=MODEL_ARCH.GRANITE,
    keys={
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)
_EXPERT_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_QWEN3_5 = Family(
    MODEL_ARCH.QWEN35,
    ropes=("default", "yarn"),
    norm_offset=1,
    keys={
        "ssm_conv_kernel": "linear_conv_kernel_dim",
        "ssm_state_size": "linear_key_head_dim",
        "ssm_group_count": "linear_num_key_heads",
        "ssm_time_step_rank": "linear_num_value_heads",
    },
)
_GEMMA = Family(MODEL_ARCH.GEMMA, _GELU, ("default",), {"use_bidirectional_attention": False}, norm_offset=1)
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}

#: By `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "ministral3": replace(_LLAMA, architecture=MODEL_ARCH.MISTRAL3),
    "smollm3": replace(_LLAMA, architecture=MODEL_ARCH.SMOLLM3, ropes=("default", "linear", "yarn")),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, architecture=MODEL_ARCH.GRANITE_MOE),
    "qwen2": Family(MODEL_ARCH.QWEN2, embeds=True),
    "qwen3": Family(MODEL_ARCH.QWEN3, embeds=True),
    "qwen3_moe": Family(
        MODEL_ARCH.QWEN3MOE, assumed={"decoder_sparse_step": 1, "mlp_only_layers": []}, keys=_EXPERT_WIDTH
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        architecture=MODEL_ARCH.QWEN35MOE,
        keys={**_QWEN3_5.keys, **_EXPERT_WIDTH, "expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    ),
    "gemma": _GEMMA,
    "gemma2": replace(
        _GEMMA,
        architecture=MODEL_ARCH.GEMMA2,
        keys={**_FINAL_CAP, "attn_logit_softcapping": "attn_logit_softcapping"},
        has_windows=True,
        widest_depth=46,
    ),
    "gemma3_text": replace(
        _GEMMA,
        architecture=MODEL_ARCH.GEMMA3,
        ropes=("default", "linear"),
        keys=_FINAL_CAP,
        has_windows=True,
        widest_depth=62,
    ),
    "gemma4_text": Family(
        MODEL_ARCH.GEMMA4,
        _GELU,
        ("proportional",),
        {"is_causal": True},
        keys={
            **_FINAL_CAP,
            **_EXPERT_WIDTH,
            "shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        has_windows=True,
    ),
    "phi3": Family(MODEL_ARCH.PHI3, ropes=("default", "longrope")),
    "olmo2": Family(MODEL_ARCH.OLMO2),
    "gpt_oss": Family(
        MODEL_ARCH.GPT_OSS,
        assumed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        keys={"expert_feed_forward_length": "intermediate_size"},
        transposes=("ffn_gate_up_exps", "ffn_down_exps"),
        has_windows=True,
    ),
    "lfm2": Family(MODEL_ARCH.LFM2, assumed={"conv_bias": False}, keys={"shortconv_l_cache": "conv_L_cache"}),
    "gpt2": Family(
        MODEL_ARCH.GPT2,
        _GELU,
        assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        transposes=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
    ),
    "bert": Family(
        MODEL_ARCH.BERT,
        _GELU,
        assumed={"is_decoder": False, "position_embedding_type": "absolute"},
        keys={"token_type_count": "type_vocab_size"},
        embeds=True,
    ),
}
#: Models that also see or hear, with the family of their language model. llama.cpp takes the rest from another file.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def family_of(settings: Mapping[str, Any]) -> Family | None:
    """By what config.json holds."""
    kind = settings.get("model_type", "")
    inner = (settings.get("text_config") or {}).get("model_type")
    if kind in WRAPPERS and inner in (None, "mistral", WRAPPERS[kind]):
        kind = WRAPPERS[kind]
    return FAMILIES.get(kind)
