"""Quantizers with parameters, which stand in for a block's own while it is trained."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from qcore import Quantizer
from qcore_blocktune.feedback import PAIR_LIMIT

Rounding = Literal["adaround", "straight-through", "fixed"]

#: How far from its code a weight starts at most, if an earlier pass chose that code.
_COMMITMENT = 0.25


class _SteppedRound(torch.autograd.Function):
    """Fake quantization with the gradients of LSQ (Esser et al. 2020), at a third of the cost of deriving them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, low: float, high: float, kept: Tensor | None) -> Tensor:
        steps = x / scale
        clamped = steps.clamp(low, high)
        passes = torch.eq(clamped, steps, out=torch.empty_like(steps))
        rounded = clamped.round_()
        if kept is not None:
            rounded, passes = torch.lerp(steps, rounded, kept), torch.maximum(passes, 1 - kept)
        ctx.save_for_backward(passes, torch.addcmul(rounded, steps, passes, value=-1))
        return rounded.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes, slope = ctx.saved_tensors
        return gradient * passes, (gradient * slope).sum() if ctx.needs_input_grad[1] else None, None, None, None


class LearnedScale(Quantizer):
    """The scale is the original's times exp(`growth`): it stays positive, and one learning rate fits all."""

    def __init__(self, original: Quantizer, device: torch.device | None, *, learn: bool) -> None:
        assert original.scale is not None
        super().__init__(original.spec, original.scale, original.zero_point)
        self.initial = original.scale.to(device)
        learn = learn and not original.spec.power_of_two and not original.fixed_range
        self.growth = torch.zeros_like(self.initial, requires_grad=learn)

    def grown(self) -> Tensor:
        return self.initial * self.growth.exp()


class LearnedActivation(LearnedScale):
    """With probability `drop` an element passes unquantized (QDrop, Wei et al. 2022)."""

    def __init__(
        self, original: Quantizer, device: torch.device | None, generator: torch.Generator, *, learn: bool, drop: float
    ) -> None:
        super().__init__(original, device, learn=learn)
        self.generator, self.drop = generator, drop
        self.offset = 0.0 if self.zero_point is None else float(self.zero_point)

    def __call__(self, tensor: Tensor) -> Tensor:
        kept = None
        if self.drop:  # drawing is slow, so the samples of a batch share one mask
            kept = torch.empty_like(tensor[:1] if tensor.ndim > 1 else tensor, device="cpu")
            kept = kept.uniform_(generator=self.generator).ge_(self.drop).to(tensor.device)
        low, high = self.spec.lowest - self.offset, self.spec.highest - self.offset
        result: Tensor = _SteppedRound.apply(tensor, self.grown(), low, high, kept)  # type: ignore[no-untyped-call]
        return result


class LearnedWeight(LearnedScale):
    """Each weight has a `position` among the codes, whose nearest code is at first the one that it has now.

    Under "adaround" (Nagel et al. 2020) the layer computes with the position itself, which stays between two codes
    while `settle` drives it to one of them. Under "straight-through" it computes with the nearest code.
    """

    def __init__(self, original: Quantizer, weight: Tensor, rounding: Rounding, *, learn: bool) -> None:
        super().__init__(original, weight.device, learn=learn)
        scale, self.offset = original.grid(weight)
        self.soft, self.start = rounding == "adaround", original.encode(weight).float()
        reach = 0.499 if original.codes is None else _COMMITMENT
        leaning = (weight / scale + self.offset - self.start).clamp(-reach, reach) * (rounding != "fixed")
        self.position = (self.start + leaning).clamp(self.spec.lowest, self.spec.highest)
        self.floor = self.position.floor().clamp(max=self.spec.highest - 1)
        self.position.requires_grad_(rounding != "fixed")

    def __call__(self, tensor: Tensor) -> Tensor:
        codes = self.position if self.soft else self.position + (self.position.round() - self.position).detach()
        return (codes - self.offset) * self.spec.expand(self.grown(), tensor.shape)

    @torch.no_grad()
    def settle(self, push: float) -> None:
        """After a step: push soft positions away from the middle, and keep all within their bounds."""
        if self.soft:
            share = self.position - self.floor
            torch.add(self.floor, share.add_(share - 0.5, alpha=push).clamp_(0, 1), out=self.position)
        else:
            self.position.clamp_(self.spec.lowest, self.spec.highest)

    @torch.no_grad()
    def hardened(self) -> Quantizer:
        codes = self.position.nan_to_num().round()
        if self.spec.pair_bound:
            codes = self._within_pair_bound(codes)
        scale = self.grown()
        zero_point = torch.zeros_like(scale) if self.zero_point is None else self.zero_point.to(scale.device)
        return Quantizer(self.spec, *self.spec.format.storable(self.spec, scale, zero_point), codes.to(self.spec.dtype))

    def _within_pair_bound(self, codes: Tensor) -> Tensor:
        """A pair that broke the bound goes back to the codes that it began with."""
        rows = self.spec.rows(torch.arange(codes.numel(), device=codes.device).reshape(codes.shape))
        pairs = rows[:, : rows.shape[1] // 2 * 2].reshape(-1, 2)
        broken = pairs[codes.take(pairs).sum(1).abs() > PAIR_LIMIT]
        return codes.put(broken, self.start.take(broken))
