"""A quantizer whose scale is learned by gradient descent, for every pass and module that trains."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from qcore.quant.formats import INTEGER
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec


class LearnedQuantizer(Quantizer):
    """Stands in for a calibrated quantizer during training. Give its `log_gain` to the optimizer.

    Its scale is the original's times `exp(log_gain)`. So the scale stays positive, one learning rate suits scales of
    every size, and weight decay pulls it back to its calibrated value. A range that is fixed stays as it is.

    With probability `drop`, drawn from `generator`, an element passes unquantized (QDrop, Wei et al. 2022).
    """

    def __init__(
        self,
        original: Quantizer,
        device: torch.device | None = None,
        *,
        learn: bool = True,
        drop: float = 0.0,
        generator: torch.Generator | None = None,
    ) -> None:
        assert original.scale is not None
        scale = original.scale.to(device)
        zero_point = torch.zeros_like(scale) if original.zero_point is None else original.zero_point.to(device)
        super().__init__(**_with_grid(original, scale, zero_point))
        self.log_gain = torch.zeros_like(scale, requires_grad=learn and not self.fixed_range)
        self.drop, self.generator = drop, generator

    @property
    def scale(self) -> Tensor:
        if self.fixed_range:
            return self._initial
        gain = self.log_gain.exp()
        if self.spec.power_of_two:
            gain = (self.log_gain.detach() / math.log(2)).round().exp2() + (gain - gain.detach())
        return self._initial * gain

    @scale.setter
    def scale(self, initial: Tensor) -> None:
        self._initial = initial

    def __call__(self, tensor: Tensor) -> Tensor:
        kept = self._kept(tensor) if self.drop else None
        if self.spec.format != INTEGER or self.spec.rounding != "half_even":
            rounded = super().__call__(tensor)
            return rounded if kept is None else torch.lerp(tensor, rounded, kept)
        result: Tensor = _RoundToIntegers.apply(tensor, *self.grid(tensor), self.spec, kept)  # type: ignore[no-untyped-call]
        return result

    def _kept(self, tensor: Tensor) -> Tensor:
        """1 where an element is quantized. Drawing is slow, so the samples of a batch share one mask."""
        draws = torch.empty_like(tensor[:1] if tensor.ndim > 1 else tensor, device="cpu")
        return draws.uniform_(generator=self.generator).ge_(self.drop).to(tensor.device)

    @torch.no_grad()
    def frozen(self) -> Quantizer:
        """A plain quantizer on the CPU, with the present scale as a file can hold it."""
        assert self.zero_point is not None
        stored = self.spec.format.storable(self.spec, self.scale, self.zero_point)
        scale, zero_point = (part.to("cpu", copy=True) for part in stored)
        return Quantizer(**_with_grid(self, scale, zero_point))


def _with_grid(quantizer: Quantizer, scale: Tensor, zero_point: Tensor) -> dict[str, Any]:
    """The arguments for a quantizer that differs from this one only in its grid."""
    arguments = {field.name: getattr(quantizer, field.name) for field in fields(Quantizer) if field.init}
    return arguments | {"scale": scale, "zero_point": zero_point, "codes": None}


class _RoundToIntegers(torch.autograd.Function):
    """A `Quantizer`'s values and gradients (LSQ, Esser et al. 2020), at a third of the cost of deriving them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor, spec: QuantSpec, kept: Tensor | None) -> Tensor:
        steps, low, high = x / scale, spec.lowest - zero_point, spec.highest - zero_point
        # Bounds that are numbers take a much faster kernel.
        clamped = steps.clamp(float(low), float(high)) if low.ndim == 0 and low.is_cpu else steps.clamp(low, high)
        passes = torch.eq(clamped, steps, out=torch.empty_like(steps))
        rounded = clamped.round()
        slope = torch.addcmul(rounded, clamped, passes, value=-1, out=clamped)
        if kept is not None:
            rounded, passes, slope = torch.lerp(steps, rounded, kept), torch.maximum(passes, 1 - kept), slope.mul_(kept)
        ctx.save_for_backward(passes, slope, scale)
        return rounded.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes, slope, scale = ctx.saved_tensors
        passed = gradient * passes
        to_scale = (gradient * slope).sum_to_size(scale.shape) if ctx.needs_input_grad[1] else None
        # Only what is clipped moves with the zero point (Bhalgat et al. 2020).
        to_zero_point = (passed - gradient).sum_to_size(scale.shape) * scale if ctx.needs_input_grad[2] else None
        return passed, to_scale, to_zero_point, None, None
