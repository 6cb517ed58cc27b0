"""How well a language model and its quantized form predict the samples' own text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Perplexity:
    """It has figures only for a model whose logits foretell the next token better than they repeat the present one."""

    def __init__(self) -> None:
        self._tokens = 0
        #: The summed cross-entropy of the float model on the next token and on the present one, and of the other.
        self._losses = torch.zeros(3, dtype=torch.float64)

    def add(self, feed: Mapping[str, Any], reference: Any, found: Any) -> None:
        tokens = feed.get("input_ids")
        if "decoder_input_ids" in feed or not all(isinstance(value, Tensor) for value in (tokens, reference, found)):
            return
        assert tokens is not None
        is_aligned = reference.ndim == 3 and reference.shape == found.shape and reference.shape[:2] == tokens.shape
        if not (is_aligned and 0 <= tokens.min() <= tokens.max() < reference.shape[2]):
            return
        mask = feed.get("attention_mask", torch.ones_like(tokens))
        real = mask.cpu().flatten(1)[:, -tokens.shape[1] :].bool()
        counted, tokens = real[:, 1:] & real[:, :-1], tokens.cpu().long()
        both = torch.stack([tokens[:, 1:], tokens[:, :-1]], 2)
        exact, quantized = (_losses(logits[:, :-1], both)[counted].sum(0) for logits in (reference, found))
        self._losses += torch.cat([exact, quantized[:1]])
        self._tokens += int(counted.sum())

    def merge(self, other: Perplexity) -> None:
        self._tokens += other._tokens
        self._losses += other._losses

    def figures(self) -> dict[str, float]:
        perplexities = (self._losses / max(self._tokens, 1)).exp()
        exact, repeating, quantized = perplexities.tolist()
        if not (exact < repeating and perplexities[::2].isfinite().all()):
            return {}
        return {"perplexity": round(quantized, 3), "float_perplexity": round(exact, 3)}


def _losses(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().logsumexp(2, keepdim=True) - logits.gather(2, tokens)
