"""The type that each tensor gets under one of `llama-quantize`'s names, so that a file has the usual size."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping

from qcore_transformers.llama.container import key
from qcore_transformers.llama.description import HEAD, Description, block_of, role
from qcore_transformers.llama.formats import SUPERBLOCK
from qcore_transformers.llama.types import TYPES

FLOATS = ("F32", "BF16", "F16")
#: The mixes that are not named after the type of most of their tensors, with that type.
_MAIN = {
    **{name: name[:-2] for name in ("Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S")},
    **{"IQ3_M": "IQ3_S", "IQ3_XS": "IQ3_S", "IQ2_M": "IQ2_S", "IQ2_S": "IQ2_XS"},
}
#: The types of a tensor, from the widest to the narrowest.
ORDER = (*FLOATS, *TYPES)
NAMES = tuple(dict.fromkeys([*ORDER, *_MAIN]))
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}
#: For rows that superblocks do not divide. That of all narrower types is IQ4_NL.
_SUBSTITUTES = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}
#: The kinds of tensor that have a type of their own in every block of a mix.
_OWN_TYPES = {
    "Q3_K_L": {"values": "Q5_K", "attn_output": "Q5_K", "down": "Q5_K"},
    "Q3_K_M": {"values": "Q4_K", "attn_output": "Q4_K", "down": "Q4_K"},
    "IQ3_M": {"values": "Q4_K", "attn_output": "Q4_K"},
    "IQ3_XS": {"attn_q": "IQ3_XXS", "attn_k": "IQ3_XXS"},
    "IQ3_XXS": {"attn_q": "IQ2_S", "attn_k": "IQ2_S", "attn_output": "IQ3_S", "token_embd": "IQ3_S"},
    "Q2_K": {"values": "Q3_K", "attn_output": "Q3_K", "down": "Q3_K"},
    "IQ2_M": {"values": "IQ3_S", "attn_output": "IQ3_S", "token_embd": "IQ3_S"},
    "IQ2_S": {"values": "IQ3_S", "attn_output": "IQ3_S", "token_embd": "IQ3_S"},
    "IQ2_XS": {"values": "Q2_K", "token_embd": "Q2_K"},
    "IQ2_XXS": {"values": "Q2_K", "token_embd": "Q2_K"},
}
#: The type of the projections down in the first eighth of the blocks.
_FIRST_DOWNS = {
    **{"Q4_K_S": "Q5_K", "IQ3_M": "Q4_K"},
    **{"IQ2_M": "IQ3_S", "IQ2_S": "IQ3_S", "IQ2_XS": "Q2_K", "IQ2_XXS": "Q2_K"},
}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
#: With this many query heads to each value head, the values' weight is small enough to be widened for little.
_MANY_QUERIES = 4
#: In a model with just so many experts, as Mixtral has, attention is widened.
_FEW_EXPERTS = 8
#: With at least so many, the mixes of two bits widen its values.
_SOME_EXPERTS = 4
_WITH_WIDE_OUTPUT = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M")
#: The matrices that llama.cpp wants in float: norms, routers, tables of positions, kernels of convolutions and other
#: small ones.
_FLOAT_MATRICES = re.compile(
    r"_norm\.|ffn_gate_inp\.|tid2eid|altup|laurel|per_layer_model_proj|position_embd|token_types|conv1d|shortconv\.conv"
    r"|indexer\.[kq]_proj|attn_rel_b|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)\."
)


def main_type(mix: str) -> str:
    """The type of most of a mix's tensors. For a float type, the nearest to it."""
    return "Q8_0" if mix in FLOATS else _MAIN.get(mix, mix)


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    """Whether `llama-quantize` would store this tensor in blocks."""
    return math.prod(shape[:-1]) > 1 and name.endswith(".weight") and not _FLOAT_MATRICES.search(name)


class Mix:
    """One of those names, for one model."""

    def __init__(self, name: str, description: Description) -> None:
        self.name, keys = name, description.keys
        self._blocks, self._is_tied = key(keys, "{arch}.block_count"), HEAD not in description.tensors
        #: The tensors with attention's values, which not every block of a hybrid has.
        self._values = sorted((name for name in description.tensors if _kind(name) == "values"), key=block_of)
        heads = _of_first_block(key(keys, "{arch}.attention.head_count", 0))
        key_heads = _of_first_block(key(keys, "{arch}.attention.head_count_kv", heads))
        self._has_many_queries = 0 < key_heads * _MANY_QUERIES <= heads
        self._experts = key(keys, "{arch}.expert_count", 0)
        self._has_two_bits = name.startswith("IQ2")
        self._tensors = description.tensors
        self._is_falcon = key(keys, "general.architecture") == "falcon"

    def type_of(self, tensor: str) -> str:
        """The type for a tensor such as "blk.3.ffn_down.weight", whatever the length of its rows."""
        if self.name in FLOATS:
            return self.name
        kind = _kind(tensor)
        if kind == "output" or (self._is_tied and kind.endswith("token_embd")):
            return self._for_head(self._tensors[tensor].shape[-1])
        if self._experts == _FEW_EXPERTS and kind in ("values", "attn_k"):
            return "Q4_K" if self._has_two_bits else "Q8_0"
        if self._experts == _FEW_EXPERTS and kind == "attn_output":
            is_wide = self.name in _WITH_WIDE_OUTPUT or self.name.startswith("IQ")
            return "Q5_K" if is_wide else main_type(self.name)
        if self._is_falcon and kind in ("down", "attn_output"):  # narrower than the usual ones
            return "Q4_K" if self.name == "Q3_K_L" else main_type(self.name)
        exception = None
        if kind == "values":
            exception = self._for_values(self._values.index(tensor))
        elif kind == "down":
            exception = self._for_down(block_of(tensor))
        elif self.name == "IQ3_XS" and kind.startswith(("ffn_gate", "ffn_up")):
            exception = "IQ3_XXS" if _is_inner(block_of(tensor), self._blocks) else None
        return exception or _OWN_TYPES.get(self.name, {}).get(kind, main_type(self.name))

    def name_for(self, types: Mapping[str, str]) -> str:
        """The name that the Hub and LM Studio show for tensors of these types. Rules may have overruled the mix."""
        planned, found = Counter[str | None](), Counter[str]()
        for name, tensor in self._tensors.items():
            if is_quantized(name, tensor.shape) and name.startswith("blk."):
                planned[fitting(self.type_of(name), tensor.shape[-1])] += math.prod(tensor.shape)
                found[types[name]] += math.prod(tensor.shape)
        commonest = max(found, key=found.__getitem__, default="")
        if commonest not in TYPES or planned[commonest] == max(planned.values()):
            return self.name
        return next((name for name, main in _MAIN.items() if main == commonest and name.endswith("_M")), commonest)

    def notes_on(self, types: Mapping[str, str]) -> list[str]:
        """A sentence for the summary, if most weights have a substitute for the type that was asked for."""
        shapes = {name: tensor.shape for name, tensor in self._tensors.items() if is_quantized(name, tensor.shape)}
        widened = Counter[str]()
        for name, shape in shapes.items():
            if self.type_of(name) != types[name] == fitting(self.type_of(name), shape[-1]):
                widened[types[name]] += math.prod(shape)
        share = widened.total() / max(sum(map(math.prod, shapes.values())), 1)
        if share <= 0.5:
            return []
        return [
            f"{share:.0%} of the weights have rows that {SUPERBLOCK} does not divide, so they take a substitute type, "
            f"mostly {widened.most_common(1)[0][0]}, and the file is larger than {self.name} suggests."
        ]

    def _for_head(self, length: int) -> str:
        if self.name == "Q8_0" or length % SUPERBLOCK:
            return "Q8_0"
        return "Q5_K" if self._has_two_bits or self.name == "IQ3_XXS" else "Q6_K"

    def _for_values(self, position: int) -> str | None:
        if self.name in ("Q4_K_M", "Q5_K_M") and _gets_more_bits(position, len(self._values)):
            return "Q6_K"
        if position < {"Q4_K_S": 4, "Q3_K_M": 2}.get(self.name, 0):
            return "Q5_K"
        if self._has_many_queries and self.name.startswith("IQ4"):
            return "Q5_K"
        if self._has_many_queries and self.name.startswith(("Q2", "IQ")):
            return "Q4_K"
        return "Q4_K" if self._has_two_bits and self._experts >= _SOME_EXPERTS else None

    def _for_down(self, block: int) -> str | None:
        if _gets_more_bits(block, self._blocks):
            if self.name in ("Q4_K_M", "Q5_K_M"):
                return "Q6_K"
            if self.name == "IQ3_M" and self._experts == _FEW_EXPERTS:
                return "Q4_K"
        if self.name == "Q3_K_M" and block < self._blocks // 16:
            return "Q5_K"
        return _FIRST_DOWNS.get(self.name) if block < self._blocks // 8 else None


def _kind(tensor: str) -> str:
    if role(tensor) in _VALUES and tensor.endswith(".weight"):
        return "values"
    return "down" if role(tensor).startswith("ffn_down") else role(tensor)


def _of_first_block(value: int | list[int]) -> int:
    return value[0] if isinstance(value, list) else value


def _is_inner(position: int, count: int) -> bool:
    """Whether it is in neither the first nor the last eighth."""
    return count // 8 <= position < 7 * count // 8


def _gets_more_bits(position: int, count: int) -> bool:
    """The first and the last eighth do, and every third between them."""
    return not _is_inner(position, count) or (position - count // 8) % 3 == 2


def fitting(name: str, length: int) -> str | None:
    """The type, or its substitute for rows of this length. None for a float type, or if no block divides the rows."""
    if name in FLOATS:
        return None
    if length % SUPERBLOCK and TYPES[name].multiples:
        name = _SUBSTITUTES.get(name, "IQ4_NL")
    return None if length % TYPES[name].span else name
