"""The grid that a quantizer puts a tensor on."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

import qcore


def per_tensor(quantizer: qcore.Quantizer, low: Tensor | float, high: Tensor | float) -> qcore.Quantizer:
    """A static quantizer itself; for a dynamic one, the grid that it takes for this range."""
    if not quantizer.spec.dynamic:
        return quantizer
    return qcore.Quantizer(replace(quantizer.spec, dynamic=False, granularity="tensor")).set_range(low, high)


def ends(quantizer: qcore.Quantizer) -> tuple[float, float, float]:
    """The least and greatest value of a grid with one scale, and that scale."""
    scale, zero_point = map(float, quantizer.grid(torch.zeros(())))
    return (quantizer.spec.lowest - zero_point) * scale, (quantizer.spec.highest - zero_point) * scale, scale


def clipping_limits(quantizer: qcore.Quantizer | None) -> tuple[float, float] | None:
    """Beyond these a value loses more than rounding would take. Dynamic ranges clip nothing."""
    if quantizer is None or quantizer.spec.dynamic:
        return None
    low, high, step = ends(quantizer)
    return low - step / 2, high + step / 2
