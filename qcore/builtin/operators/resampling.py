"""Resize, Upsample and GridSample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qcore.builtin.operators.operands import ints, same_device

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One axis of a resize. `start` and `end` are the region of interest, as fractions."""

    index: int
    length: int
    size: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    def places(self, mode: str) -> Tensor:
        """Where in the input each output lies. In float32 as in ONNX Runtime, so that ties round the same way."""
        steps, last = torch.arange(self.size, dtype=torch.float32, device="cpu"), self.length - 1
        centred = (steps + 0.5) / self.scale
        match mode:
            case "asymmetric":
                return steps / self.scale
            case "half_pixel":
                return centred - 0.5
            case "pytorch_half_pixel":
                return centred - 0.5 if self.size > 1 else steps
            case "half_pixel_symmetric":
                return (self.length - self.size / self.scale) / 2 + centred - 0.5
            case "tf_half_pixel_for_nn":
                return centred
            case "align_corners":
                return steps * last / max(self.size - 1, 1)
            case "tf_crop_and_resize" if self.size > 1:
                return self.start * last + steps * (self.end - self.start) * last / (self.size - 1)
            case "tf_crop_and_resize":
                return steps + (self.start + self.end) / 2 * last
        raise NotImplementedError(f"the coordinate mode {mode}")

    def spread(self, values: Tensor, x: Tensor) -> Tensor:
        """One value for each output, shaped to broadcast along this axis of `x`."""
        return values.to(x.device).reshape(-1, *[1] * (x.ndim - 1 - self.index))

    def take(self, x: Tensor, places: Tensor) -> Tensor:
        return x.index_select(self.index, places.long().clamp(0, self.length - 1).to(x.device))


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    coordinates = coordinate_transformation_mode
    if opset < 11:  # the second input was the scales
        roi, scales, coordinates = None, roi, "asymmetric"
    cropping = coordinates == "tf_crop_and_resize"
    plan = _plan(x, roi if cropping else None, scales, sizes, axes, keep_aspect_ratio_policy)
    if not cropping and all(axis.size == axis.length for axis in plan):
        return x
    if mode != "nearest" and (mode not in ("linear", "cubic") or not x.is_floating_point()):
        raise NotImplementedError("an unknown mode, or integers, which the runtime interpolates in fixed point")
    enlarged = None if antialias else _by_torch(x, plan, mode, coordinates, nearest_mode if opset >= 11 else "floor")
    if enlarged is not None:
        return enlarged
    for axis in plan:
        places = axis.places(coordinates)
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "ceil" if axis.scale < 1 else "floor"
            x = axis.take(x, _ROUNDINGS[rounding](places))
        else:
            a = cubic_coeff_a if mode == "cubic" else None
            x = _filtered(x, axis, places, a, min(axis.scale, 1) if antialias else 1, bool(exclude_outside))
        if cropping:
            x = x.masked_fill(axis.spread((places < 0) | (places > axis.length - 1), x), extrapolation_value)
    return x


def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    return resize(x, torch.as_tensor(scales), mode=mode, opset=10)


def _plan(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, axes: Sequence[int], policy: str
) -> list[_Axis]:
    """The axes that change."""
    indices = [axis % x.ndim for axis in axes or range(x.ndim)]
    lengths = np.array([x.shape[index] for index in indices], np.float32)
    if scales is not None and scales.numel():
        factors = np.array(scales.tolist(), np.float32)
        targets = lengths * factors
    else:
        targets = np.array(ints(sizes), np.float32)
        factors = np.divide(targets, lengths, out=np.ones_like(lengths), where=lengths > 0)
        if policy != "stretch":
            factors = np.full_like(factors, factors.min() if policy == "not_larger" else factors.max())
            targets = lengths * factors + 0.5
    region = [(0.0, 1.0)] * len(indices) if roi is None else roi.reshape(2, -1).t().tolist()
    plan = [
        _Axis(index, x.shape[index], int(target), float(factor), *bounds)
        for index, target, factor, bounds in zip(indices, targets, factors, region, strict=True)
    ]
    return [axis for axis in plan if (axis.scale, axis.start, axis.end) != (1, 0, 1)]


def _by_torch(x: Tensor, plan: list[_Axis], mode: str, coordinates: str, rounding: str) -> Tensor | None:
    """Enlarging an image by whole factors, the usual case, in one pass that keeps its memory layout."""
    if x.ndim != 4 or not x.is_floating_point() or any(axis.index < 2 or axis.scale % 1 for axis in plan):
        return None
    sizes = {axis.index: axis.size for axis in plan}
    size = [sizes.get(index, x.shape[index]) for index in (2, 3)]
    y: Tensor | None = None
    if (mode, coordinates, rounding) == ("nearest", "asymmetric", "floor"):
        # The "exact" mode samples at pixel centres, where no rounding error can pick the wrong neighbour.
        y = functional.interpolate(x, size, mode="nearest-exact")
    elif mode == "linear" and coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        y = functional.interpolate(x, size, mode="bilinear", align_corners=coordinates == "align_corners")
    return y


def _filtered(x: Tensor, axis: _Axis, places: Tensor, a: float | None, sharpness: float, inside_only: bool) -> Tensor:
    """Interpolate with a tent, or with Keys's cubic of parameter `a`. A sharpness below 1 widens it to antialias."""
    reach = math.ceil((1 if a is None else 2) / sharpness)
    taps = places.floor() + torch.arange(1 - reach, 1 + reach, device="cpu")[:, None]
    d = (taps - places).abs() * sharpness
    if a is None:
        weights = (1 - d).clamp(min=0)
    else:
        weights = torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < axis.length))
    weights = (weights / weights.sum(0)).to(x.dtype)
    y = axis.take(x, taps[0]) * axis.spread(weights[0], x)
    for tap, weight in zip(taps[1:], weights[1:], strict=True):
        y = torch.addcmul(y, axis.take(x, tap), axis.spread(weight, x))
    return y


@same_device
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if not x.is_floating_point() or x.ndim not in ((4,) if mode == "bicubic" else (4, 5)):
        raise NotImplementedError("torch samples float images and volumes, and only images with a cubic")
    return functional.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))
