"""Convolutions, pooling, activations and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore import InputError
from qcore_fxfront.lowering.rewriting import onnx, rewrites

Ints = Sequence[int]

#: The key, among the notes on a Dropout, of its layer's class.
LAYER = "qcore_fxfront.layer"
#: The layer that drops whole channels, by the rank of its input.
_CHANNEL_DROPOUTS = {3: "Dropout1d", 4: "Dropout2d", 5: "Dropout3d"}


@rewrites("conv1d", "conv2d", "conv3d")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> Any:
    """The exporter would give a bias of zeros to a layer that has none, and training would change it."""
    if isinstance(padding, str):
        return NotImplemented
    if x.ndim < weight.ndim:
        return convolution(x[None], weight, bias, stride, padding, dilation, groups).squeeze(0)
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * (x.ndim - 2), groups)


@rewrites("batch_norm")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor | None, variance: Any, training: bool, *rest: Any
) -> Any:
    if training and mean is not None:
        raise InputError("call eval() before exporting the module: a BatchNorm is in training mode")
    return NotImplemented


@rewrites("instance_norm")
def instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own_statistics: bool, *rest: Any) -> Any:
    """With stored statistics it is a BatchNorm, and can be folded as one."""
    return NotImplemented if own_statistics else torch.batch_norm(x, weight, bias, mean, variance, False, *rest)


def adaptive_pool(kind: str, x: Tensor, cells: Ints) -> Tensor:
    """The exporter lacks the maximum, and writes the mean with operators that have no integer kernels."""
    shape, whole_images = [*x.shape[: -len(cells)], *cells], x.ndim == len(cells) + 2
    if whole_images and all(count == 1 for count in cells):
        return onnx(f"Global{kind}", x, shape=shape)
    sizes, cells = [int(size) for size in x.shape[-len(cells) :]], [int(count) for count in cells]
    if sizes == cells:
        return x.clone()
    if whole_images and all(size % count == 0 for size, count in zip(sizes, cells, strict=True)):
        kernel = [size // count for size, count in zip(sizes, cells, strict=True)]
        return onnx(kind, x, shape=shape, kernel_shape=kernel, strides=kernel)
    # Uneven cells overlap, so each is reduced by itself.
    reduce = torch.amax if kind == "MaxPool" else torch.mean
    for axis, (size, count) in enumerate(zip(sizes, cells, strict=True), -len(cells)):
        spans = [(cell * size // count, math.ceil((cell + 1) * size / count)) for cell in range(count)]
        x = torch.cat([reduce(x.narrow(axis, start, end - start), axis, True) for start, end in spans], axis)
    return x


@rewrites("_adaptive_avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, cells: Ints) -> Tensor:
    return adaptive_pool("AveragePool", x, cells)


@rewrites("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, cells: Ints) -> tuple[Tensor, Tensor]:
    """The indices are torch's own, which the exporter refuses if they are read."""
    indices = getattr(torch.ops.aten, f"adaptive_max_pool{len(cells)}d")(x, cells)[1]
    return adaptive_pool("MaxPool", x, cells), indices


@rewrites("upsample_linear1d")
def linear_resize(x: Tensor, sizes: Ints | None, corners: bool, factors: Any) -> Any:
    """The exporter makes a Resize of the overload that takes sizes, and a dozen operations of this one."""
    if isinstance(factors, list) and float(factors[0]).is_integer():
        sizes, factors = [x.shape[2] * int(factors[0])], None
    return NotImplemented if factors else torch.ops.aten.upsample_linear1d.default(x, sizes, corners)


@rewrites("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Any:
    return onnx("Softplus", x, shape=x.shape) if beta == 1 and threshold >= 20 else NotImplemented


@rewrites("gelu")
def gelu(x: Tensor, approximate: str) -> Any:
    """The approximation, in the order that ONNX Runtime turns into one kernel."""
    if approximate == "none":
        return NotImplemented
    return (x * 0.5) * (torch.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def idle_dropout(x: Tensor, p: float, layer: str = "Dropout") -> Tensor:
    """A Dropout that does nothing until the new module trains. The exporter would leave it out."""
    return onnx("Dropout", x, torch.scalar_tensor(p), shape=x.shape, notes={LAYER: layer}) if p else x


def dropout(layer: str | None, x: Tensor, p: float, training: bool) -> Tensor:
    if training and p:
        raise InputError("use eval mode, and pass training=self.training: a dropout is active")
    return idle_dropout(x, p, layer or _CHANNEL_DROPOUTS.get(x.ndim, "Dropout"))


rewrites("dropout", "dropout_")(partial(dropout, "Dropout"))
rewrites("feature_dropout", "feature_dropout_")(partial(dropout, None))
rewrites("alpha_dropout", "alpha_dropout_")(partial(dropout, "AlphaDropout"))
rewrites("feature_alpha_dropout", "feature_alpha_dropout_")(partial(dropout, "FeatureAlphaDropout"))
