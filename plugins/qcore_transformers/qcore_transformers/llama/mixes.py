"""The type that each tensor gets under one of `llama-quantize`'s names, so that a file has the usual size."""

from __future__ import annotations

from dataclasses import dataclass

from qcore_transformers.llama.formats import SUPERBLOCK
from qcore_transformers.llama.types import TYPES

FLOATS = ("F16", "F32")
_MIXED = ("Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S")
NAMES = (*FLOATS, *TYPES, *_MIXED)
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}
#: For rows that superblocks do not divide.
_SUBSTITUTES = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "IQ4_XS": "IQ4_NL", "Q3_K": "IQ4_NL", "Q2_K": "IQ4_NL"}
#: The tensors that have a wider type in every block of a mix.
_WIDER = {
    "Q2_K": {"attn_v": "Q3_K", "attn_output": "Q3_K", "ffn_down": "Q3_K"},
    "Q3_K_M": {"attn_v": "Q4_K", "attn_qkv": "Q4_K", "attn_output": "Q4_K", "ffn_down": "Q4_K"},
    "Q3_K_L": {"attn_v": "Q5_K", "attn_qkv": "Q5_K", "attn_output": "Q5_K", "ffn_down": "Q5_K"},
}
#: With this many query heads to each value head, the values' weight is small enough to be widened for little.
_MANY_QUERIES = 4


def main_type(mix: str) -> str:
    """The type of most of a mix's tensors. For a float type, the nearest to it."""
    return "Q8_0" if mix in FLOATS else mix[:-2] if mix in _MIXED else mix


@dataclass(frozen=True)
class Mix:
    name: str
    blocks: int
    queries_per_key: int

    def type_of(self, role: str, block: int) -> str:
        """The type for a tensor such as "ffn_down", whatever the length of its rows."""
        if self.name in FLOATS:
            return self.name
        if role == "output":
            return "Q8_0" if self.name == "Q8_0" else "Q6_K"
        return self._exception(role, block) or _WIDER.get(self.name, {}).get(role, main_type(self.name))

    def _exception(self, role: str, block: int) -> str | None:
        values, down, eighth = role in ("attn_v", "attn_qkv"), role == "ffn_down", self.blocks // 8
        if self.name in ("Q4_K_M", "Q5_K_M") and (values or down):
            at_an_end = not eighth <= block < 7 * self.blocks // 8
            return "Q6_K" if at_an_end or (block - eighth) % 3 == 2 else None
        if self.name == "Q4_K_S" and ((values and block < 4) or (down and block < eighth)):
            return "Q5_K"
        if self.name == "Q3_K_M" and ((values and block < 2) or (down and block < self.blocks // 16)):
            return "Q5_K"
        if values and self.queries_per_key >= _MANY_QUERIES:
            return {"Q2_K": "Q4_K", "IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}.get(self.name)
        return None


def fitting(name: str, length: int) -> str | None:
    """The type, or its substitute for rows of this length. None if no block divides them."""
    if length % SUPERBLOCK:
        name = _SUBSTITUTES.get(name, name)
    return None if length % TYPES[name].span else name
