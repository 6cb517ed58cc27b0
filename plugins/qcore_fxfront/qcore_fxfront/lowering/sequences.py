"""Attention and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore import InputError
from qcore_fxfront.lowering.layers import idle_dropout
from qcore_fxfront.lowering.rewriting import onnx, rewrites

#: The ONNX operator of each cell, and where torch has each of its gates.
CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0]), "rnn_relu": ("RNN", [0])}


@rewrites("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """The exporter's form takes only four axes, and is wrong for a row that may see nothing."""
    if dropout:
        raise InputError("pass dropout_p=0 unless training: an attention has dropout in eval mode")
    if enable_gqa:
        heads = torch.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3])
        key, value = key.index_select(-3, heads), value.index_select(-3, heads)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    zero, lowest = (torch.scalar_tensor(number, dtype=query.dtype) for number in (0, torch.finfo(query.dtype).min))
    if is_causal:
        seen = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
        scores = scores + torch.where(seen, zero, lowest)
    if mask is None:
        return scores.softmax(-1) @ value
    # torch gives zeros for such a row. A finite mask and a factor for each row do that without NaN.
    if mask.dtype == torch.bool:
        shift, visible = torch.where(mask, zero, lowest), mask
    else:
        shift, visible = torch.maximum(mask.to(query.dtype), lowest), mask > -math.inf
    return ((scores + shift).softmax(-1) @ value) * visible.to(query.dtype).amax(-1, keepdim=True)


def recurrent(cell: str, x: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    if isinstance(weights, Tensor) or not isinstance(options[0], bool):  # the overload for a packed sequence
        return NotImplemented
    _, layers, dropout, _, bidirectional, batch_first = options
    (kind, gates), state = CELLS[cell], state if cell == "lstm" else [state]
    directions, width = 1 + bidirectional, weights[1].shape[1]
    if weights[1].shape[0] != len(gates) * width:
        raise InputError("project with a Linear after it: ONNX lacks the proj_size of the LSTM")
    attributes: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if bidirectional else "forward"}
    if cell == "gru":
        attributes["linear_before_reset"] = 1
    if cell == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    y, finals = x.transpose(0, 1) if batch_first else x, []
    length, batch = y.shape[:2]
    shapes = [(length, directions, batch, width), *[(directions, batch, width)] * len(state)]
    count = len(weights) // layers
    for layer in range(layers):
        own = weights[layer * count : (layer + 1) * count]
        packed = [_packed(own[index :: count // directions], gates) for index in range(count // directions)]
        bias = torch.cat(packed[2:], 1) if packed[2:] else None
        first = [part[layer * directions : (layer + 1) * directions] for part in state]
        inputs = [idle_dropout(y, dropout) if layer else y, *packed[:2], bias, None, *first]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            kind, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
        joined = (length, batch, directions * width)
        y = onnx("Reshape", y.transpose(1, 2), torch.tensor([0, 0, directions * width]), shape=joined)
        finals.append(final)
    return y.transpose(0, 1) if batch_first else y, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _packed(directions: Sequence[Tensor], gates: list[int]) -> Tensor:
    """One weight of each direction, stacked, with the gates in ONNX's order."""
    count, (rows, *rest) = len(directions), directions[0].shape
    order = np.arange(count * rows).reshape(count, len(gates), -1)[:, gates].reshape(count, rows, 1).tolist()
    joined = onnx("Concat", *directions, shape=(count * rows, *rest), axis=0)
    return onnx("GatherND", joined, torch.tensor(order), shape=(count, rows, *rest))


for _cell in CELLS:
    rewrites(_cell)(partial(recurrent, _cell))
