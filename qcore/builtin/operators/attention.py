"""The fused transformer operators of opset 23."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qcore.builtin.operators.operands import same_device
from qcore.execute.windows import pad_last


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """As [batch, head, position, feature], from that or from [batch, position, head × feature]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


def _heads_like(y: Tensor, x: Tensor) -> Tensor:
    return y.transpose(1, 2).flatten(2) if x.ndim == 3 else y


@same_device
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = _split_heads(query, q_num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    # How far each key lies behind each query. The queries are the last positions of a cache, if there is one.
    positions = torch.arange(q.shape[2], device=q.device)[:, None]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
        positions = positions + past_key.shape[2]
    keys = torch.arange(k.shape[2], device=q.device)
    hidden = torch.zeros_like(keys, dtype=torch.bool)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        positions, hidden = positions + lengths - q.shape[2], keys >= lengths
    if left_window_size >= 0:
        hidden = hidden | (positions - keys > left_window_size)
    if is_causal or right_window_size >= 0:
        hidden = hidden | (keys - positions > (0 if is_causal else right_window_size))
    bias = q.new_zeros(())
    if mask is not None:
        mask = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask.to(q.dtype)
        bias = pad_last(mask, [0], [len(keys) - mask.shape[-1]], -math.inf)
    bias = torch.where(hidden, -math.inf, bias)

    # Several query heads may share each key head.
    shared_k, shared_v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    scores = q * (q.shape[3] ** -0.5 if scale is None else scale) @ shared_k.mT
    capped = softcap * (scores / softcap).tanh() if softcap > 0 else scores
    # A query that may see nothing gives zeros. Unmasking it first keeps NaN out of the gradient too.
    blind = bias.isneginf().all(-1, keepdim=True)
    weights = (capped + bias.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    stage = capped + bias if qk_matmul_output_mode == 2 else weights if qk_matmul_output_mode == 3 else capped
    return _heads_like(weights @ shared_v, query), k, v, stage if qk_matmul_output_mode else scores


@same_device
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (cos, sin))
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    real, imaginary = heads[..., :width].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], axis).flatten(-2)
    return _heads_like(torch.cat([turned, heads[..., width:]], -1), x)
