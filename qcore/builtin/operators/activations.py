"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from qcore.builtin.operators.elementwise import unary
from qcore.builtin.operators.operands import number, same_device

hard_swish = unary(functional.hardswish)
mish = unary(functional.mish)
relu = unary(torch.relu)
sigmoid = unary(torch.sigmoid)
softplus = unary(functional.softplus)
tanh = unary(torch.tanh)


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@same_device
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.threshold(x, alpha, 0.0)


@same_device
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (number(bound.reshape(())) if isinstance(bound, Tensor) else bound for bound in (min, max))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        # torch takes two numbers or two tensors, not one of each.
        low, high = (b if b is None else torch.as_tensor(b, dtype=x.dtype, device=x.device) for b in (low, high))
    return x if low is None and high is None else x.clamp(low, high)  # type: ignore[arg-type]


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * functional.elu(x, alpha)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _along(torch.softmax, x, axis, opset)


def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return _along(torch.log_softmax, x, axis, opset)


def _along(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    """Before opset 13, `axis` was the first of the axes that are normalized together."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    axis = 1 if axis is None else axis
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)


def dropout(
    x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0, outputs: int
) -> Tensor | tuple[Tensor, Tensor]:
    if training_mode is not None and training_mode and (ratio is None or ratio != 0):
        raise NotImplementedError("a random mask")
    return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool))
