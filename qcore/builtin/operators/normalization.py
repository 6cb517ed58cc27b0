"""Normalization layers."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qcore.builtin.operators.operands import per_channel, same_device
from qcore.execute.windows import pad_last


@same_device
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Tensor:
    if training_mode or outputs > 1:
        raise NotImplementedError("training mode")
    # torch's own has no gradient for the statistics, and wants one of each for a channel.
    factor = scale * (variance + epsilon).rsqrt()
    return torch.addcmul(per_channel(bias - mean * factor, x), x, per_channel(factor, x)).to(x.dtype)


@same_device
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse_deviation = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else torch.addcmul(bias, y, scale)
    return (y, mean.float(), inverse_deviation.float())[:outputs]


@same_device
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon).to(scale.dtype) * scale


@same_device
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(scale) != x.shape[1]:  # before opset 21, one for each group
        scale, bias = (values.repeat_interleave(x.shape[1] // num_groups) for values in (scale, bias))
    # The CPU's channels-last loop takes the variance as E[x²] - E[x]², which cancels when the mean is large.
    return torch.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)


def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = pad_last(x.square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)).pow(beta)
