"""Learned quantizers for more than a scale: with learned codes, with fixed codes, and with a learned zero point."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from qcore import Quantizer
from qcore.calibration import LearnedQuantizer
from qcore.quant import PAIR_LIMIT

Rounding = Literal["adaround", "straight-through", "fixed"]

#: How far from its code a weight starts at most, if an earlier pass chose that code.
_COMMITMENT = 0.25


class LearnedWeight(LearnedQuantizer):
    """Each weight has a `position` among the codes, whose nearest code is at first the one that it has now.

    Under "adaround" (Nagel et al. 2020) the layer computes with the position itself, which stays between two codes
    while `settle` drives it to one of them. Under "straight-through" it computes with the nearest code.
    """

    def __init__(self, original: Quantizer, weight: Tensor, rounding: Rounding, *, learn: bool) -> None:
        super().__init__(original, weight.device, learn=learn and not original.spec.power_of_two)
        scale, self.offset = original.grid(weight)
        self.soft, self.start = rounding == "adaround", original.encode(weight).float()
        reach = 0.499 if original.codes is None else _COMMITMENT
        leaning = (weight / scale + self.offset - self.start).clamp(-reach, reach)
        self.position = (self.start + leaning).clamp(self.spec.lowest, self.spec.highest)
        self.floor = self.position.floor().clamp(max=self.spec.highest - 1)
        self.position.requires_grad_()

    def __call__(self, tensor: Tensor) -> Tensor:
        codes = self.position if self.soft else self.position + (self.position.round() - self.position).detach()
        return (codes - self.offset) * self.spec.expand(self.scale, tensor.shape)

    @torch.no_grad()
    def settle(self, push: float) -> None:
        """After a step: push soft positions away from the middle, and keep all within their bounds."""
        if self.soft:
            share = self.position - self.floor
            torch.add(self.floor, share.add_(share - 0.5, alpha=push).clamp_(0, 1), out=self.position)
        else:
            self.position.clamp_(self.spec.lowest, self.spec.highest)

    @torch.no_grad()
    def frozen(self) -> Quantizer:
        codes = self.position.nan_to_num().round()
        if self.spec.pair_bound:
            codes = self._within_pair_bound(codes)
        return replace(super().frozen(), codes=codes.to("cpu", self.spec.dtype))

    def _within_pair_bound(self, codes: Tensor) -> Tensor:
        """A pair that broke the bound goes back to the codes that it began with."""
        rows = self.spec.rows(torch.arange(codes.numel(), device=codes.device).reshape(codes.shape))
        pairs = rows[:, : rows.shape[1] // 2 * 2].reshape(-1, 2)
        broken = pairs[codes.take(pairs).sum(1).abs() > PAIR_LIMIT]
        return codes.put(broken, self.start.take(broken))


class LearnedGrid(LearnedQuantizer):
    """A weight in any format whose codes stay. It computes with scales that a file can hold."""

    def __init__(self, original: Quantizer, weight: Tensor, device: torch.device | None, *, learn: bool) -> None:
        super().__init__(original, device, learn=learn and not original.spec.power_of_two)
        self.fixed = original.encode(weight).to(device)

    def __call__(self, tensor: Tensor) -> Tensor:
        assert self.zero_point is not None
        spec, codes, exact = self.spec, self.fixed.to(tensor.dtype), self.scale
        scale, zero_point = spec.format.storable(spec, exact.detach(), self.zero_point)
        scale = scale + (exact - exact.detach())
        if spec.granularity == "block" and codes.shape[spec.axis] % spec.block == 0:
            # Scales that broadcast over their blocks cost much less than expanded ones.
            axis = spec.axis % codes.ndim
            codes = codes.unflatten(axis, (-1, spec.block))
            scale, zero_point = scale.unsqueeze(axis + 1), zero_point.unsqueeze(axis + 1)
        else:
            scale, zero_point = spec.expand(scale, codes.shape), spec.expand(zero_point, codes.shape)
        return spec.format.decode(spec, codes, scale, zero_point).reshape(tensor.shape)

    def frozen(self) -> Quantizer:
        return replace(super().frozen(), codes=self.fixed.cpu())


class LearnedRange(LearnedQuantizer):
    """An asymmetric grid whose zero point is learned too, so that each end of its range can move by itself."""

    def __init__(self, original: Quantizer, device: torch.device | None) -> None:
        super().__init__(original, device)
        #: How far the zero point has moved, as a share of all codes.
        self.shift = torch.zeros_like(self.log_gain, requires_grad=True)

    @staticmethod
    def suits(quantizer: Quantizer) -> bool:
        """Whether it is a plain integer grid with room on both sides of zero."""
        spec, zero_point = quantizer.spec, quantizer.zero_point
        plain = spec.kind == "int" and spec.rounding == "half_even" and not (spec.symmetric or spec.power_of_two)
        if not plain or quantizer.fixed_range or zero_point is None:
            return False
        return bool(((spec.lowest < zero_point) & (zero_point < spec.highest)).all())

    @property
    def zero_point(self) -> Tensor:
        lowest, highest = self.spec.lowest, self.spec.highest
        exact = (self._first_zero_point + self.shift * (highest - lowest)).clamp(lowest, highest)
        return exact.detach().round() + (exact - exact.detach())

    @zero_point.setter
    def zero_point(self, first: Tensor) -> None:
        self._first_zero_point = first
