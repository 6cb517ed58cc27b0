"""A format together with the scales chosen for one tensor, or for several that share a grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.graph.deferred import stored
from qcore.quant.formats import power_of_two_above
from qcore.quant.observer import Observer
from qcore.quant.spec import PAIR_LIMIT, QuantSpec

#: The least peak that a row is divided by, so that a row of zeros stays finite.
SMALLEST_PEAK = 1e-12
#: The elements of a matrix in blocks that are coded at once.
_PIECE = 1 << 18


@dataclass(eq=False)
class Quantizer:
    """Calling it gives a tensor as its codes would decode. Values on the same grid share one object.

    `scale` and `zero_point` are float32 in ONNX's shapes: a scalar, one for each channel, or one for each block.
    """

    #: Its format.
    spec: QuantSpec = field(default_factory=QuantSpec)
    #: The size of a step: one, or one for each channel or block. None until it is calibrated.
    scale: Tensor | None = None
    #: The code of zero, in the shape of `scale`. None stands for 0.
    zero_point: Tensor | None = None
    #: A weight's codes, where a pass chose others than the nearest.
    codes: Tensor | None = field(default=None, repr=False)
    #: The observer that calibration uses, as `NAME[:key=value,…]`.
    observer: str = "minmax"
    #: A range that the user fixed, which calibration takes as it is.
    fixed_range: tuple[float, float] | None = None
    #: The observer that saw its values, from which another format can take its range without a sweep. It is not saved.
    observed: Observer | None = field(default=None, init=False, repr=False)
    #: For the weight of a float kernel: the length of the blocks in which that rounds its input to int8, if it does.
    input_block: int = 0

    @property
    def calibrated(self) -> bool:
        """Whether it has a scale, or takes one at run time."""
        return self.spec.dynamic or self.scale is not None

    def set_range(self, low: Tensor | float, high: Tensor | float) -> Quantizer:
        """Choose the scale and zero point that span a range, widened to hold zero. Chosen codes are dropped.

        The bounds have the shape that `spec.extremes` gives. A narrower range than `fit` chooses breaks a `pair_bound`.
        """
        low, high = torch.as_tensor(low).float().clamp(max=0), torch.as_tensor(high).float().clamp(min=0)
        self.scale, self.zero_point = self.spec.format.fit(self.spec, low, high)
        self.codes = None
        return self

    def fit(self, tensor: Tensor) -> Quantizer:
        """Choose the scales that clip nothing of a tensor, and that keep the pair bound if the format has it."""
        spec = self.spec
        low, high = spec.extremes(tensor.detach())
        if spec.pair_bound:
            high = torch.maximum(high, spec.pair_sums(tensor.detach()) * (spec.highest / (PAIR_LIMIT - 1)))
        return self.set_range(low, high)

    def widen(self, least: Tensor) -> None:
        """Raise a weight's scales to at least these, or its one scale to their largest. Chosen codes are dropped."""
        assert self.scale is not None
        least = (least if self.scale.ndim else least.max()).to(self.scale)
        if (least > self.scale).any():
            least = power_of_two_above(least) if self.spec.power_of_two else least
            self.scale, self.codes = torch.maximum(self.scale, least), None

    def grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point, shaped to broadcast against a tensor and on its device."""
        if self.scale is None:
            raise InputError(f"a quantizer ({self.spec}) has no scale yet: calibrate it, or call its fit or set_range")
        zero_point = torch.zeros_like(self.scale) if self.zero_point is None else self.zero_point
        scale, zero_point = (self.spec.expand(part.to(like.device), like.shape) for part in (self.scale, zero_point))
        return scale, zero_point

    @property
    def has_own_rows(self) -> bool:
        """Whether no two rows of its matrix share a scale."""
        return (self.spec.granularity, self.spec.axis) in (("block", 1), ("channel", 0)) and self.scale is not None

    def of_rows(self, rows: Tensor) -> Quantizer:
        """The quantizer of some of those rows."""
        parts = (self.scale, self.zero_point, self.codes)
        scale, zero_point, codes = (None if part is None else part[rows] for part in parts)
        return Quantizer(self.spec, scale, zero_point, codes)

    def encode(self, tensor: Tensor) -> Tensor:
        """A tensor's codes, in the format's own type."""
        if self.codes is not None:
            return self.codes.to(tensor.device, self.spec.dtype)
        with torch.no_grad():
            return self._in_pieces(Quantizer._nearest_codes, tensor, self.spec.dtype)

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.spec.dynamic:
            return self._dynamic(tensor)
        return self._in_pieces(Quantizer._static, tensor, torch.promote_types(tensor.dtype, torch.float32))

    def _in_pieces(self, function: Callable[[Quantizer, Tensor], Tensor], tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The `grid` of a matrix in blocks is twice its size, which for a language model's head is gigabytes."""
        spec, scale = self.spec, self.scale
        if spec.granularity != "block" or tensor.numel() <= _PIECE or scale is None or scale.ndim != 2:
            return function(self, tensor)
        if torch.is_grad_enabled() and (tensor.requires_grad or scale.requires_grad):
            return function(self, tensor)
        axis, across = spec.axis % 2, 1 - spec.axis % 2
        zero_point = torch.zeros_like(scale) if self.zero_point is None else stored(self.zero_point)
        codes = None if self.codes is None else stored(self.codes).to(tensor.device)
        source, scale = stored(tensor) if codes is None else codes, stored(scale)
        step, result = max(1, _PIECE // tensor.shape[axis]), torch.empty_like(source, dtype=dtype)
        for start in range(0, tensor.shape[across], step):
            where = (slice(None),) * across + (slice(start, start + step),)
            piece = source[where].to(tensor.dtype)
            if piece.shape[axis] % spec.block:
                part = Quantizer(spec, scale[where], zero_point[where], None if codes is None else piece)
                result[where] = function(part, piece)
                continue
            blocks = piece.unflatten(axis, (-1, spec.block))
            steps, zeros = (grid[where].unsqueeze(axis + 1).to(piece.device) for grid in (scale, zero_point))
            part = _Broadcast(replace(spec, axis=axis + 1), steps, zeros, None if codes is None else blocks)
            result[where] = function(part, blocks).flatten(axis, axis + 1)
        return result

    def _nearest_codes(self, tensor: Tensor) -> Tensor:
        return self.spec.format.encode(self.spec, tensor, *self.grid(tensor)).to(self.spec.dtype)

    def _static(self, tensor: Tensor) -> Tensor:
        if self.codes is not None:
            return self.spec.format.decode(self.spec, self.codes.to(tensor.device, tensor.dtype), *self.grid(tensor))
        return fake_quantize(self.spec, tensor, *self.grid(tensor))

    def _dynamic(self, tensor: Tensor) -> Tensor:
        peaks = None
        if self.spec.granularity == "row" and tensor.numel():
            peaks = tensor.detach().abs().amax(-1, keepdim=True).clamp_(min=SMALLEST_PEAK)
            tensor = tensor / peaks
        fitted = Quantizer(self.spec).set_range(*self.spec.extremes(tensor.detach()))
        result = fake_quantize(self.spec, tensor, *fitted.grid(tensor))
        return result if peaks is None else result * peaks


class _Broadcast(Quantizer):
    """Its scale and zero point broadcast against the tensor as they are."""

    def grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        assert self.scale is not None
        assert self.zero_point is not None
        return self.scale, self.zero_point


def round_in_blocks(x: Tensor, block: int) -> Tensor:
    return Quantizer(QuantSpec(narrow=True, granularity="block", axis=-1, block=block, dynamic=True))(x)


def span(spec: QuantSpec, scale: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value that codes can stand for. A format's scales may be negative."""
    one, other = (
        spec.format.decode(spec, torch.full_like(scale, code), scale, zero_point) for code in spec.format.limits(spec)
    )
    return torch.minimum(one, other), torch.maximum(one, other)


def fake_quantize(spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`x` as its codes decode. Gradients pass through the rounding, to `x` and the scale (Esser et al. 2020)."""
    with torch.no_grad():
        codes = spec.format.encode(spec, x, scale, zero_point)
    rounded = spec.format.decode(spec, codes, scale, zero_point)
    if not (torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad)):
        return rounded
    low, high = span(spec, scale.detach(), zero_point)
    steps = x.where((low <= x) & (x <= high), 0) / scale
    return rounded + (steps - steps.detach()) * scale
