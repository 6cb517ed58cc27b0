"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qcore.builtin.operators.operands import sliding_window, spatial_rank
from qcore.execute.windows import Window, pad_last

_MAX: dict[int, Callable[..., Tensor]] = {1: torch.max_pool1d, 2: torch.max_pool2d, 3: torch.max_pool3d}
_AVERAGE: dict[int, Callable[..., Tensor]] = {1: torch.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, outputs: int, **geometry: Any
) -> Tensor:
    if outputs > 1:
        raise NotImplementedError("the indices of the maxima")
    window = sliding_window(kernel_shape, geometry)
    rank, (before, after) = spatial_rank(x), window.padding(x)
    pool, values = _MAX[rank], x if x.is_floating_point() else x.float()
    if not ceil_mode and _torch_can_pad(x, window):
        return pool(values, window.kernel, window.strides, before, window.dilations).to(x.dtype)
    padded = _overhung(pad_last(values, before, after, -math.inf), x, window, ceil_mode, -math.inf)
    return pool(padded, window.kernel, window.strides, 0, window.dilations).to(x.dtype)


def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    window = sliding_window(kernel_shape, geometry)
    rank, (before, after) = spatial_rank(x), window.padding(x)
    has_gaps = any(stride > size + 1 for stride, size in zip(window.strides, window.kernel, strict=True))
    if has_gaps and window.auto_pad.startswith("SAME"):
        raise NotImplementedError("wide gaps between windows, for which ONNX Runtime pads by a negative amount")
    if not ceil_mode and set(window.dilations) == {1} and _torch_can_pad(x, window):
        return _AVERAGE[rank](x, window.kernel, window.strides, before, False, bool(count_include_pad))
    counted = pad_last(x.new_ones(1, 1, *x.shape[2:]), before, after, count_include_pad)
    sums, counts = (
        _window_sums(_overhung(padded, x, window, ceil_mode, 0), window)
        for padded in (pad_last(x, before, after), counted)
    )
    return sums / counts.clamp(min=1)


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), keepdim=True)


def _torch_can_pad(x: Tensor, window: Window) -> bool:
    before, after = window.padding(x)
    axes = zip(before, window.kernel, x.shape[2:], strict=True)
    return before == after and all(2 * pad <= kernel <= size for pad, kernel, size in axes)


def _overhung(padded: Tensor, x: Tensor, window: Window, ceil_mode: int, value: float) -> Tensor:
    return pad_last(padded, [0] * len(window.kernel), window.overhang(x), value) if ceil_mode else padded


def _window_sums(x: Tensor, window: Window) -> Tensor:
    """A box is separable, so sum along one axis at a time."""
    for axis, (span, stride, dilation) in enumerate(zip(window.spans, window.strides, window.dilations, strict=True)):
        x = x.unfold(2 + axis, span, stride)[..., ::dilation].sum(-1)
    return x
