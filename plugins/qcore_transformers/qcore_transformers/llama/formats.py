"""The arithmetic that llama.cpp's block types share.

A block of 16 or 32 weights along a row has a scale, and in some types an offset. The plain types store each as a
float16. The K types store a small integer for each, and one float16 step for the blocks of 256 weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import qcore
from qcore import QuantSpec

SUPERBLOCK = 256
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0
#: A superblock's widest block has no choice of scale. At two bits, this share of its range rounds it best.
_TWO_BIT_SHARE = 0.85


def blocks_of(size: int, *, bits: int, signed: bool = True, symmetric: bool = True) -> dict[str, Any]:
    """The fields of a `QuantSpec` for one type."""
    return {"bits": bits, "granularity": "block", "block": size, "signed": signed, "symmetric": symmetric}


@dataclass(frozen=True)
class Multiples:
    """Each number is an integer in these limits, times a float16 step that the numbers of a superblock share."""

    lowest: int
    highest: int
    #: Whether only odd integers are stored.
    odd: bool = False

    @property
    def _longest(self) -> int:
        return max(self.lowest, self.highest, key=abs)

    def split(self, values: Tensor, *, nonzero: bool = False) -> tuple[Tensor, Tensor]:
        """The step and the integers of the numbers along the last axis.

        The largest number gets the longest integer, so that numbers which are stored exactly split the same way again.
        """
        step, largest = self._step(values)
        return step, self._integers(values, step, self.lowest, nonzero).scatter_(-1, largest, self._longest)

    def in_place_of(self, values: Tensor, index: int, wanted: Tensor, *, nonzero: bool) -> Tensor:
        """Numbers near `wanted` that can replace one column of `values` and leave the steps as they are."""
        step, largest = (part[:, 0] for part in self._step(values))
        integers = self._integers(wanted, step, max(self.lowest, -self.highest), nonzero)
        return step * integers.where(largest != index, self._longest)

    def _step(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """With the position of the number that fixes it."""
        largest = values.abs().max(-1, keepdim=True).indices
        return _half_at_least(values.gather(-1, largest) / self._longest), largest

    def _integers(self, values: Tensor, step: Tensor, lowest: int, nonzero: bool) -> Tensor:
        ratios = (values / step).nan_to_num_(0)
        integers = ((ratios / 2).floor_() * 2 + 1 if self.odd else ratios.round()).clamp_(lowest, self.highest)
        return integers.where(integers != 0, ratios.sign()) if nonzero else integers


def _nonzero(scale: Tensor) -> Tensor:
    """Weights are divided by it."""
    return scale.abs().clamp(min=_SMALLEST_HALF).copysign(scale)


def _half_at_least(values: Tensor) -> Tensor:
    """The float16 values that are next to these, away from zero."""
    sizes = values.abs().clamp(max=_LARGEST_HALF)
    nearest = sizes.half()
    above = (nearest.view(torch.int16) + (nearest < sizes)).view(torch.float16)
    return above.float().copysign(values)


class BlockFormat(qcore.NumberFormat):
    """One of llama.cpp's types. The zero point of a quantizer is the offset that is subtracted after scaling."""

    defaults: ClassVar[Mapping[str, Any]]
    #: How a superblock stores its scales and offsets. None where each block has a float16 of its own.
    multiples: ClassVar[Multiples | None] = None
    #: The bytes that `span` weights take.
    size: ClassVar[int]

    @property
    def span(self) -> int:
        """The weights that are stored together, and which must therefore divide a row."""
        return SUPERBLOCK if self.multiples else int(self.defaults["block"])

    def bits_per_weight(self, spec: QuantSpec) -> float:
        return 8 * self.size / self.span

    def couples_scales(self) -> bool:
        return False

    def spanning(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and offsets that span these ranges, before they are rounded for the file."""
        raise NotImplementedError

    def fit(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self.storable(spec, *self.spanning(spec, low, high))

    def fit_block(
        self, spec: QuantSpec, low: Tensor, high: Tensor, weight: Tensor, block: int
    ) -> tuple[Tensor, Tensor]:
        """A superblock's steps follow from the range of its weights, and each block takes multiples of them."""
        if self.multiples is None:
            return self.fit(spec, low, high)
        superblock, index = divmod(block, SUPERBLOCK // spec.block)
        blocks = weight.narrow(0, superblock * SUPERBLOCK, SUPERBLOCK).unflatten(0, (-1, spec.block))
        share = _TWO_BIT_SHARE if spec.bits == 2 else 1.0
        lows, highs = blocks.amin(1).T.clamp(max=0), blocks.amax(1).T.clamp(min=0)
        scales, offsets = self.spanning(spec, share * lows, share * highs)
        scale, offset = self.spanning(spec, low, high)
        scale = self.multiples.in_place_of(_nonzero(scales), index, _nonzero(scale), nonzero=True)
        return scale, offset if spec.symmetric else self.multiples.in_place_of(offsets, index, offset, nonzero=False)

    def storable(self, spec: QuantSpec, scale: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        stored_offset = zero_point if spec.symmetric else self._stored(spec, zero_point, nonzero=False)
        return self._stored(spec, _nonzero(scale), nonzero=True), stored_offset

    def _stored(self, spec: QuantSpec, values: Tensor, *, nonzero: bool) -> Tensor:
        if self.multiples is None:
            return values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()
        if self.multiples.lowest == 0:
            values = values.clamp(min=_SMALLEST_HALF if nonzero else 0)
        superblocks = values.movedim(spec.axis, -1).unflatten(-1, (-1, SUPERBLOCK // spec.block))
        step, integers = self.multiples.split(superblocks, nonzero=nonzero)
        stored: Tensor = (step * integers).flatten(-2).movedim(-1, spec.axis)
        return stored

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        """The fields of each span's bytes, in order. Each argument has a row for each span."""
        raise NotImplementedError


class Centred(BlockFormat):
    """Values around zero. A scale may be negative, which gives a block's largest weight the longer end of the codes."""

    def spanning(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        longest = self.decode(spec, low.new_tensor(spec.lowest), low.new_ones(()), low.new_zeros(()))
        scale = torch.where(high > -low, high, low) / longest
        return scale, torch.zeros_like(scale)


class Symmetric(Centred):
    """Signed integers times the scale."""

    uniform = True

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return -(1 << (spec.bits - 1)), (1 << (spec.bits - 1)) - 1

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x / scale).round_().clamp_(*self.limits(spec))

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return codes * scale


_LEVELS = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
#: Neighbouring levels meet at multiples of a half, so the nearest one can be looked up, for each half from -128 up.
_NEAREST = torch.bucketize(torch.arange(-128, 128, 0.5) + 0.25, (_LEVELS[1:] + _LEVELS[:-1]) / 2).float()


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.to(indices.device).index_select(0, indices.int().flatten()).reshape(indices.shape)


class NonLinear(Centred):
    """One of sixteen levels, which lie closer together near zero, times the scale."""

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return 0, len(_LEVELS) - 1

    def levels(self, spec: QuantSpec) -> Tensor:
        return _LEVELS

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        halves = (x / scale).add_(128).mul_(2)
        return _look_up(_NEAREST, halves.nan_to_num_().clamp_(0, len(_NEAREST) - 1))

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return _look_up(_LEVELS, codes) * scale


class WithOffset(BlockFormat):
    """Unsigned integers times the scale, less the offset."""

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return 0, (1 << spec.bits) - 1

    def spanning(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return (high - low) / spec.highest, -low

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x + zero_point).div_(scale).round_().clamp_(*self.limits(spec))

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return codes * scale - zero_point
