"""The operators that have weights: convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.operators.operands import per_channel, same_device, sliding_window, spatial_rank
from qcore.execute.windows import pad_last, split_padding

_CONV = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_CONV_TRANSPOSE = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}
#: A product through oneDNN copies its weight, which pays from this many rows, and needs little memory at these sizes.
_ONEDNN_ROWS, _ONEDNN_WEIGHTS = 256, range(2**16, 2**24)


@same_device
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any) -> Tensor:
    window = sliding_window(weight.shape[2:], geometry)
    rank, (before, after) = spatial_rank(x), window.padding(x)
    if x.ndim == 4 and x.is_cpu:
        # oneDNN reorders any other layout on the way in and out. Later operators keep this one, so it is copied once.
        x = x.contiguous(memory_format=torch.channels_last)
    if before != after:
        x, before = pad_last(x, before, after), [0] * rank
    return _CONV[rank](x, weight, bias, window.strides, before, window.dilations, group)


@same_device
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    window = sliding_window(weight.shape[2:], geometry)
    rank, (before, after) = spatial_rank(x), window.padding(x)
    extra = list(output_padding or [0] * rank)
    if output_shape or window.auto_pad.startswith("SAME"):
        scaled = [size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True)]
        wanted = output_shape[-rank:] or scaled
        totals = [scaled[i] - window.strides[i] + window.spans[i] + extra[i] - wanted[i] for i in range(rank)]
        before, after = split_padding([max(0, total) for total in totals], window.auto_pad)
        if output_shape:
            extra = [amount + max(0, -total) for amount, total in zip(extra, totals, strict=True)]
    # torch crops both ends alike, and then gives back less than a stride at the far one.
    back = [start - end + amount for start, end, amount in zip(before, after, extra, strict=True)]
    function = _CONV_TRANSPOSE[rank]
    if all(0 <= amount < stride for amount, stride in zip(back, window.strides, strict=True)):
        return function(x, weight, bias, window.strides, before, back, group, window.dilations)
    y = function(x, weight, None, window.strides, 0, 0, group, window.dilations)
    y = pad_last(y, [-start for start in before], [amount - end for amount, end in zip(extra, after, strict=True)])
    return y if bias is None else y + per_channel(bias, y)


@same_device
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.t() if transB else b
    if c is not None and a.ndim == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    y = matmul(a, b) if alpha == 1 else (alpha * matmul(a, b)).to(a.dtype)
    return y if c is None or beta == 0 else y + (c if beta == 1 else (beta * c).to(a.dtype))


@same_device
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. torch leaves that to MKL, which on AMD's CPUs with AVX-512 is half as fast as oneDNN."""
    if _suits_onednn(a, b):
        return torch.nn.functional.linear(a.to_mkldnn(), b.T).to_dense()
    return a @ b


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    # A captured module must run on any machine.
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if not all(type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad for x in (a, b)):
        return False
    large = b.ndim == 2 and b.numel() in _ONEDNN_WEIGHTS and a.shape[:-1].numel() >= _ONEDNN_ROWS
    return large and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@same_device
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs).to(inputs[0].dtype)
