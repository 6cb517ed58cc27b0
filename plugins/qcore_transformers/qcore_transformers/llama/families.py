"""The families of models that llama.cpp builds from a GGUF file's keys, and how each differs from transformers'."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qcore import InputError
from qcore_transformers.pretrained import Pretrained

TABLE, HEAD = "token_embd.weight", "output.weight"
_SILU, _GELU = ("silu", "swish"), ("gelu_new", "gelu_pytorch_tanh", "gelu")


@dataclass(frozen=True)
class Family:
    architecture: gguf.MODEL_ARCH
    #: The names in transformers of the one activation that llama.cpp computes.
    activations: tuple[str, ...] = _SILU
    #: The kinds of rotary embedding that it has.
    ropes: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    #: Whether llama.cpp rotates neighbouring features of a head, where transformers pairs its two halves.
    interleaves: bool = False
    #: What the model adds to the weight of each norm.
    norm_offset: float = 0.0
    #: Whether its layers can have a sliding window.
    has_windows: bool = False
    #: For the model of that depth, llama.cpp scales attention by the width over the heads, and not by a head's size.
    widest_depth: int = 0


_ARCH = gguf.MODEL_ARCH
_LLAMA = Family(_ARCH.LLAMA, interleaves=True)
#: By `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family(_ARCH.QWEN2, ropes=("default", "linear", "yarn")),
    "qwen3": Family(_ARCH.QWEN3, ropes=("default", "linear", "yarn")),
    "gemma": Family(_ARCH.GEMMA, _GELU, ("default",), norm_offset=1),
    "gemma2": Family(_ARCH.GEMMA2, _GELU, ("default",), norm_offset=1, has_windows=True, widest_depth=46),
    "gemma3_text": Family(_ARCH.GEMMA3, _GELU, ("default", "linear"), norm_offset=1, has_windows=True, widest_depth=62),
    "phi3": Family(_ARCH.PHI3, ropes=("default", "longrope")),
    "gpt2": Family(_ARCH.GPT2, _GELU),
}
#: Settings that llama.cpp has no key for, with the value that it assumes.
_ASSUMED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "use_bidirectional_attention": False}


class Architecture:
    """One model as llama.cpp sees it. It is refused if llama.cpp would compute anything else."""

    def __init__(self, model: Pretrained) -> None:
        kind = model.settings.get("model_type")
        if kind not in FAMILIES:
            raise InputError(f'gguf cannot write "{model}", a model of type "{kind}"; it writes {", ".join(FAMILIES)}')
        if model.task != "decoder":
            raise InputError(f'gguf writes models that generate text, and "{model}" is a {model.architecture.__name__}')
        self.family, self.config = FAMILIES[kind], model.config
        self.name = gguf.MODEL_ARCH_NAMES[self.family.architecture]
        self.blocks, self.heads = self.config.num_hidden_layers, self.config.num_attention_heads
        self.key_heads = self._first("num_key_value_heads") or self.heads
        self.head_size = self._first("head_dim") or self.config.hidden_size // self.heads
        layers, ropes = self._first("layer_types") or ["full_attention"], self._first("rope_parameters") or {}
        #: Whether llama.cpp applies the sliding window. It takes one only beside layers that have none.
        self._slides = self.family.has_windows and "full_attention" in layers
        self.rope = ropes.get("full_attention" if self._slides else "sliding_attention", ropes)
        self._window_rope = ropes.get("sliding_attention")
        self._names = gguf.get_tensor_name_map(self.family.architecture, self.blocks)
        if difference := next(self._differences(), None):
            raise InputError(f'gguf cannot write "{model}": it has {difference}, which llama.cpp\'s {kind} lacks')

    def _first(self, *names: str) -> Any:
        """The first of these settings that the config has."""
        return next((value for name in names if (value := getattr(self.config, name, None)) is not None), None)

    def _differences(self) -> Iterator[str]:
        activation = self._first("hidden_activation", "hidden_act", "activation_function")
        if activation not in self.family.activations:
            yield f'the activation "{activation}"'
        if self.rope and self.rope["rope_type"] not in self.family.ropes:
            yield f'rotary embeddings of type "{self.rope["rope_type"]}"'
        for name, value in _ASSUMED.items():
            if self._first(name) not in (None, value):
                yield f"{name} = {not value}"
        if not (self.has_own_head or self.config.tie_word_embeddings):
            yield "a head that is not tied to the embedding"
        if self._slides:
            windowed = [kind == "sliding_attention" for kind in self.config.layer_types]
            if windowed != [(block + 1) % self._window_period > 0 for block in range(self.blocks)]:
                yield "an irregular order of layers with a sliding window"

    @property
    def _window_period(self) -> int:
        """Of so many layers, the last sees every position and the others a sliding window."""
        return int(self.config.layer_types.index("full_attention")) + 1

    @property
    def has_own_head(self) -> bool:
        """Whether llama.cpp reads a head from the file, where it would otherwise take the embedding."""
        return gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[self.family.architecture]

    def tensor_name(self, parameter: str) -> str:
        name = HEAD if parameter == "lm_head.weight" else self._names.get_name(parameter, (".weight", ".bias"))
        if name is None:
            raise InputError(f'llama.cpp\'s {self.name} has no place for the parameter "{parameter}"')
        return name

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """A parameter, or its codes or scales, with a row for each output and those in llama.cpp's order."""
        if self.family.architecture == _ARCH.GPT2 and name.startswith("blk."):
            return tensor.t()
        if self.family.interleaves and role(name) in ("attn_q", "attn_k"):
            return tensor.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)  # type: ignore[no-any-return]
        return tensor

    def offset(self, name: str) -> float:
        return self.family.norm_offset if name.endswith("norm.weight") else 0.0

    def factor(self, name: str) -> float:
        """Gemma scales attention by a setting of its own. The queries make up for the one that llama.cpp assumes."""
        queries = "attn_q_norm" if self.family.architecture == _ARCH.GEMMA3 else "attn_q"
        if role(name) != queries or not (wanted := self._first("query_pre_attn_scalar")):
            return 1.0
        assumed = self.config.hidden_size // self.heads if self.blocks == self.family.widest_depth else self.head_size
        return math.sqrt(assumed / wanted)

    @property
    def context(self) -> int:
        """Where llama.cpp has no sliding window, it computes the model only as far as that window reaches."""
        window, positions = self._first("sliding_window"), self.config.max_position_embeddings
        return int(positions if self._slides or not window else min(window, positions))

    def describe(self, file: gguf.GGUFWriter) -> None:
        """Write the keys that llama.cpp builds the model from."""
        config = self.config
        file.add_block_count(self.blocks)
        file.add_context_length(self.context)
        file.add_embedding_length(config.hidden_size)
        file.add_feed_forward_length(self._first("intermediate_size", "n_inner") or 4 * config.hidden_size)
        file.add_head_count(self.heads)
        file.add_head_count_kv(self.key_heads)
        if self.head_size * self.heads != config.hidden_size:
            file.add_key_length(self.head_size)
            file.add_value_length(self.head_size)
        if self.family.architecture == _ARCH.GPT2:
            file.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        if self._slides:
            file.add_sliding_window(config.sliding_window)
            file.add_sliding_window_pattern(self._window_period)
        if self.family.architecture == _ARCH.GEMMA2:
            file.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if cap := self._first("final_logit_softcapping"):
            file.add_final_logit_softcapping(cap)
        self._describe_rope(file)

    def _describe_rope(self, file: gguf.GGUFWriter) -> None:
        rope, kind = self.rope, self.rope["rope_type"]
        file.add_rope_freq_base(rope["rope_theta"])
        if self._window_rope:
            file.add_rope_freq_base_swa(self._window_rope["rope_theta"])
        if rope.get("partial_rotary_factor", 1) != 1:
            file.add_rope_dimension_count(int(self.head_size * rope["partial_rotary_factor"]))
        if kind in ("linear", "yarn"):
            file.add_rope_scaling_type(gguf.RopeScalingType(kind))
            file.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
            # For YaRN, llama.cpp applies the usual factor by itself.
            usual = 1 + 0.1 * math.log(rope["factor"]) if kind == "yarn" else 1
            file.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](self.config)[1] / usual)
        if kind == "yarn":
            file.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32.0)
            file.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1.0)

    def rope_tensors(self) -> dict[str, Tensor]:
        """What llama.cpp divides each rotary frequency by, where one factor does not serve them all."""
        if self.rope.get("rope_type") == "longrope":
            return {f"rope_factors_{end}.weight": torch.tensor(self.rope[f"{end}_factor"]) for end in ("long", "short")}
        if self.rope.get("rope_type") == "llama3":
            plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
            return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}
        return {}


def role(name: str) -> str:
    """Of a tensor's name in a GGUF file: "attn_q" for "blk.3.attn_q.weight"."""
    return name.split(".")[-2]


def block_of(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0
