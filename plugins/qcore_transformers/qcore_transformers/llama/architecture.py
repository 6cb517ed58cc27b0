"""A model of one of the families as llama.cpp sees it: what it cannot compute, and the keys that it builds from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qcore import InputError
from qcore_transformers.llama.families import family_of
from qcore_transformers.pretrained import Pretrained

_FULL, _SLIDING = "full_attention", "sliding_attention"
#: llama.cpp reads other values from a file only for Mistral 3.
_YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
#: A frequency that is divided by this does not turn.
_STILL = 1e30
#: Of so many of SmolLM3's layers, the last has no rotary embedding.
_UNROTATED_PERIOD = 4


def needs_converter(model: Pretrained, cause: str) -> InputError:
    return InputError(
        f"{cause}. Make a float file with llama.cpp's converter, or download one, and give that as the base: "
        f'"python convert_hf_to_gguf.py FOLDER --outfile float.gguf", and then '
        f'"qcore quantize {model} --data TEXT -o model.gguf --backend gguf:base=float.gguf"'
    )


def setting(config: Any, *names: str) -> Any:
    """The first of these settings that a config has."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def unseen_window(model: Pretrained) -> int | None:
    """The model's sliding window, if llama.cpp is known to lack it. The two agree only as far as it reaches."""
    family, config = family_of(model.settings), model.config.get_text_config()
    if family is None or family.has_windows or _SLIDING not in (setting(config, "layer_types") or [_SLIDING]):
        return None
    window = setting(config, "sliding_window")
    return window if window and window < config.max_position_embeddings else None


def weighs_experts_otherwise(model: Pretrained) -> bool:
    return model.config.model_type == "qwen3_moe" and not model.config.norm_topk_prob


def caveats(model: Pretrained) -> Iterator[str]:
    """Where llama.cpp computes something else than the model, whoever writes the file."""
    if window := unseen_window(model):
        yield f"llama.cpp lacks this model's sliding window, so past {window:,} tokens it computes something else."
    if weighs_experts_otherwise(model):
        yield (
            "llama.cpp scales the weights of the chosen experts to a sum of 1, and this model does not "
            "(norm_topk_prob), so any GGUF file of it computes something else."
        )


class Architecture:
    """It is refused if llama.cpp would compute anything else."""

    def __init__(self, model: Pretrained) -> None:
        kind = model.settings.get("model_type")
        if (family := family_of(model.settings)) is None:
            raise needs_converter(model, f'gguf has no table for "{model}", a model of type "{kind}"')
        self.family, self.config = family, model.config.get_text_config()
        self.kind = family.architecture
        self.name = gguf.MODEL_ARCH_NAMES[self.kind]
        self.has_head = model.task == "decoder"
        if not self.has_head and not (family.embeds and model.architecture.__name__.endswith("Model")):
            cause = f'gguf has tables for models that generate or embed text, and "{model}" is a'
            raise needs_converter(model, f"{cause} {model.architecture.__name__}")
        self.blocks, self.heads = self.config.num_hidden_layers, self.config.num_attention_heads
        self._layers: list[str] = self._setting("layer_types") or [_FULL] * self.blocks
        self.head_size = self._head_size(_FULL)
        ropes = self._setting("rope_parameters") or {}
        self.rope, self._window_rope = ropes.get(_FULL, ropes), ropes.get(_SLIDING)
        if difference := next(self._differences(), None):
            raise InputError(f'gguf cannot write "{model}": it has {difference}, which llama.cpp\'s {self.name} lacks')

    def _setting(self, *names: str) -> Any:
        return setting(self.config, *names)

    def _head_size(self, layer_type: str) -> int:
        block = self._layers.index(layer_type) if layer_type in self._layers else 0
        return int(setting(self.config.per_layer_config[block], "head_dim") or self.config.hidden_size // self.heads)

    @property
    def has_own_head(self) -> bool:
        """Whether llama.cpp reads a head from the file, where it would otherwise take the embedding."""
        return self.kind not in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2)

    @property
    def _period(self) -> int:
        """Of so many layers, the last attends to every position."""
        return [*self._layers, _FULL].index(_FULL) + 1

    def _differences(self) -> Iterator[str]:
        activation = self._setting("hidden_activation", "hidden_act", "activation_function")
        if activation not in (None, *self.family.activations):
            yield f'the activation "{activation}"'
        for name, value in self.family.assumed.items():
            if self._setting(name) not in (None, value):
                yield f"{name} = {self._setting(name)}"
        if not (self.has_own_head or self.config.tie_word_embeddings):
            yield "a head that is not tied to the embedding"
        if self.rope:
            yield from self._rope_differences()
        if self.kind == MODEL_ARCH.GEMMA2:
            yield from (f"no {name}" for name in self.family.keys.values() if not self._setting(name))
        is_periodic = "linear_attention" in self._layers or (self.family.has_windows and self.kind != MODEL_ARCH.GEMMA4)
        if is_periodic and [kind != _FULL for kind in self._layers] != self._all_but_every(self._period):
            yield "an irregular order of layers with full attention"
        rotated = self._setting("no_rope_layers")
        if rotated and list(map(bool, rotated[: self.blocks])) != self._all_but_every(_UNROTATED_PERIOD):
            yield "another order of layers without rotary embeddings"

    def _all_but_every(self, period: int) -> list[bool]:
        return [(block + 1) % period > 0 for block in range(self.blocks)]

    def _rope_differences(self) -> Iterator[str]:
        if (kind := self.rope["rope_type"]) not in self.family.ropes:
            yield f'rotary embeddings of type "{kind}"'
        if self._window_rope and self._window_rope["rope_type"] != "default":
            yield "scaled rotary embeddings in its sliding windows"
        if kind == "yarn" and self.kind != MODEL_ARCH.MISTRAL3:
            for name, usual in _YARN_BETAS.items():
                if (self.rope.get(name) or usual) != usual:
                    yield f"YaRN with {name} = {self.rope[name]}"

    def query_factor(self) -> float:
        """Gemma scales attention by a setting of its own. The queries make up for the one that llama.cpp assumes."""
        if not (wanted := self._setting("query_pre_attn_scalar")):
            return 1.0
        assumed = self.config.hidden_size // self.heads if self.blocks == self.family.widest_depth else self.head_size
        return math.sqrt(assumed / wanted)

    def describe(self, file: gguf.GGUFWriter, widths: Sequence[int]) -> None:
        """Add the keys. `widths` are those of the blocks' dense feed-forward layers, which some derive from others."""
        config = self.config
        file.add_block_count(self.blocks)
        file.add_context_length(config.max_position_embeddings)
        file.add_vocab_size(config.vocab_size)
        file.add_embedding_length(config.hidden_size)
        if width := (_one_or_each(widths) if widths else self._setting("intermediate_size")):
            file.add_feed_forward_length(width)
        if epsilon := self._setting("rms_norm_eps", "norm_eps"):
            file.add_layer_norm_rms_eps(epsilon)
        else:
            file.add_layer_norm_eps(self._setting("layer_norm_eps", "layer_norm_epsilon"))
        if experts := self._setting("num_local_experts", "num_experts"):
            file.add_expert_count(experts)
            file.add_expert_used_count(self._setting("num_experts_per_tok", "top_k_experts"))
        for method, name in self.family.keys.items():
            if (value := self._setting(name)) is not None:
                getattr(file, f"add_{method}")(value)
        self._describe_attention(file)
        if self.rope:
            self._describe_rope(file)

    def _describe_attention(self, file: gguf.GGUFWriter) -> None:
        key_heads = [
            0 if kind == "conv" else setting(self.config.per_layer_config[block], "num_key_value_heads") or self.heads
            for block, kind in enumerate(self._layers)
        ]
        file.add_head_count(self.heads)
        file.add_head_count_kv(_one_or_each(key_heads))
        file.add_key_length(self.head_size)
        file.add_value_length(self.head_size)
        if self.kind == MODEL_ARCH.BERT:
            file.add_causal_attention(False)
        if self.family.has_windows or self.kind == MODEL_ARCH.PHI3:
            file.add_sliding_window(self.config.sliding_window or 0)
        if self.kind == MODEL_ARCH.GEMMA4:
            file.add_sliding_window_pattern([kind == _SLIDING for kind in self._layers])
            file.add_key_length_swa(self._head_size(_SLIDING))
            file.add_value_length_swa(self._head_size(_SLIDING))
            file.add_rope_dimension_count_swa(self._head_size(_SLIDING))
        elif self.family.has_windows:
            file.add_sliding_window_pattern(self._period)
        if value_heads := self._setting("linear_num_value_heads"):
            file.add_ssm_inner_size(value_heads * self.config.linear_value_head_dim)
            file.add_full_attention_interval(self._period)
            file.add_array(f"{self.name}.attention.recurrent_layers", [kind != _FULL for kind in self._layers])
            file.add_rope_dimension_sections([*self.rope.get("mrope_section", [11, 11, 10]), 0][:4])

    def _describe_rope(self, file: gguf.GGUFWriter) -> None:
        rope, kind = self.rope, self.rope["rope_type"]
        file.add_rope_freq_base(rope["rope_theta"])
        if self._window_rope:
            file.add_rope_freq_base_swa(self._window_rope["rope_theta"])
        share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
        file.add_rope_dimension_count(int(self.head_size * share))
        if kind in ("linear", "yarn"):
            file.add_rope_scaling_type(gguf.RopeScalingType(kind))
            file.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope"):
            file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif self.kind == MODEL_ARCH.PHI3:
            file.add_rope_scaling_orig_ctx_len(self.config.original_max_position_embeddings)
        if kind == "longrope":
            file.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[kind](self.config)[1])
        if kind == "yarn":
            self._describe_yarn(file)

    def _describe_yarn(self, file: gguf.GGUFWriter) -> None:
        rope, growth = self.rope, 0.1 * math.log(self.rope["factor"])
        file.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or _YARN_BETAS["beta_fast"])
        file.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or _YARN_BETAS["beta_slow"])
        applied = 1 + growth  # by llama.cpp itself
        if self.kind == MODEL_ARCH.MISTRAL3 and (damping := rope.get("mscale_all_dim")):
            file.add_rope_scaling_yarn_log_mul(damping)
            applied /= 1 + damping * growth
        if temperature := rope.get("llama_4_scaling_beta"):
            file.add_attn_temperature_scale(temperature)
        file.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["yarn"](self.config)[1] / applied)

    def rope_tensors(self) -> dict[str, Tensor]:
        """What llama.cpp divides each rotary frequency by, where one factor does not serve them all."""
        kind, pairs = self.rope.get("rope_type"), torch.arange(self.head_size // 2)
        if kind == "longrope":
            return {f"rope_factors_{end}.weight": torch.tensor(self.rope[f"{end}_factor"]) for end in ("long", "short")}
        if kind == "llama3":
            plain = self.rope["rope_theta"] ** -(2 * pairs / self.head_size)
            return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}
        if kind == "proportional":
            turns = pairs < int(len(pairs) * self.rope.get("partial_rotary_factor", 1))
            return {"rope_freqs.weight": torch.where(turns, float(self.rope.get("factor", 1)), _STILL)}
        return {}


def _one_or_each(values: Sequence[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else list(values)
