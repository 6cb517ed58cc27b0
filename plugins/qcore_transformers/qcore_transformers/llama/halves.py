"""What float16 cannot hold. llama.cpp keeps scales, the cache of attention and some layers' inputs in that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qcore import Executor, Operation
from qcore.graph import release
from qcore_transformers.llama.description import role
from qcore_transformers.origin import Parameter

_HALF = torch.finfo(torch.float16)
#: The tensors whose results go to attention.
_ATTENDED = ("attn_q", "attn_k", "attn_v", "attn_qkv")


def fits_float16(weight: Tensor) -> bool:
    """Whether a matrix keeps its values in float16, or in blocks whose scales are that."""
    low, high = weight.aminmax()
    peak = max(-float(low), float(high))
    release(weight)
    return peak == 0 or _HALF.smallest_normal <= peak <= _HALF.max


def first_overflow(
    executor: Executor, tensors: Mapping[str, Parameter], types: Mapping[str, str], feed: Mapping[str, Tensor]
) -> str | None:
    """In words, the first activation that may be too large for llama.cpp. `types` are those of the file's tensors."""
    names = {tensor.operation: name for name, tensor in tensors.items() if executor.weights(tensor.operation)}
    found = []

    def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if (name := names.get(operation)) is None or not inputs[0].is_floating_point():
            return
        sides = {"input": inputs[0]} if types.get(name) != "F32" else {}
        if role(name) in _ATTENDED:
            sides["output"] = outputs[0]
        for side, value in sides.items():
            if (peak := float(value.abs().max())) > _HALF.max:
                found.append(f'the {side} of "{name}" reaches {peak:.3g}, past the {_HALF.max:,.0f} of float16')

    with torch.no_grad():
        executor.run(feed, list(executor.graph.outputs)[:1], watch=watch)
    return next(iter(found), None)
