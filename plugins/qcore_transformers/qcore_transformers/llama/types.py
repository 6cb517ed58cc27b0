"""llama.cpp's types: the format of each, and the layout of its bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from qcore import QuantSpec
from qcore_transformers.bits import interleave
from qcore_transformers.llama.formats import Multiples, NonLinear, Symmetric, WithOffset, blocks_of
from qcore_transformers.llama.vectors import Vectors


def _half(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _split(multiples: Multiples, values: Tensor, bias: int = 0) -> tuple[Tensor, Tensor]:
    """The bytes of a superblock's step, and its integers with `bias` added."""
    step, integers = multiples.split(values)
    return _half(step), (integers + bias).to(torch.int16).to(torch.uint8)


def _six_bit_scales(multiples: Multiples, scale: Tensor, offset: Tensor) -> list[Tensor]:
    """Two steps, then eight scales and eight offsets in twelve bytes. The last four of each are cut in two."""
    (scale_step, scales), (offset_step, offsets) = _split(multiples, scale), _split(multiples, offset)
    firsts = [part[:, :4] | (part[:, 4:] >> 4 << 6) for part in (scales, offsets)]
    return [scale_step, offset_step, *firsts, (scales[:, 4:] & 15) | (offsets[:, 4:] << 4)]


class Q8_0(Symmetric):
    name, size = "Q8_0", 34
    defaults = blocks_of(32, bits=8)

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return -127, 127  # the x86 kernels negate codes, which -128 does not survive

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [_half(scale), codes.view(torch.uint8)]


class Q5_1(WithOffset):
    name, size = "Q5_1", 24
    defaults = blocks_of(32, bits=5, signed=False, symmetric=False)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [_half(scale), _half(-offset), interleave(codes >> 4, 1), interleave(codes, 4, 16)]


class Q5_0(Symmetric):
    name, size = "Q5_0", 22
    defaults = blocks_of(32, bits=5)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        codes = codes + 16
        return [_half(scale), interleave(codes >> 4, 1), interleave(codes, 4, 16)]


class Q4_1(WithOffset):
    name, size = "Q4_1", 20
    defaults = blocks_of(32, bits=4, signed=False, symmetric=False)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [_half(scale), _half(-offset), interleave(codes, 4, 16)]


class Q4_0(Symmetric):
    name, size = "Q4_0", 18
    defaults = blocks_of(32, bits=4)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [_half(scale), interleave(codes + 8, 4, 16)]


class IQ4_NL(NonLinear):
    name, size = "IQ4_NL", 18
    defaults = blocks_of(32, bits=4, signed=False)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [_half(scale), interleave(codes, 4, 16)]


class IQ4_XS(NonLinear):
    name, size = "IQ4_XS", 136
    defaults = blocks_of(32, bits=4, signed=False)
    multiples = Multiples(-32, 31)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        step, scales = _split(self.multiples, scale, 32)
        return [step, interleave(scales >> 4, 2), interleave(scales, 4), interleave(codes, 4, 16)]


class Q6_K(Symmetric):
    name, size = "Q6_K", 210
    defaults = blocks_of(16, bits=6)
    multiples = Multiples(-128, 127)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        (step, scales), codes = _split(self.multiples, scale), codes + 32
        return [interleave(codes, 4, 64), interleave(codes >> 4, 2, 32), scales, step]


class Q5_K(WithOffset):
    name, size = "Q5_K", 176
    defaults = blocks_of(32, bits=5, signed=False, symmetric=False)
    multiples = Multiples(0, 63)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        scales = _six_bit_scales(self.multiples, scale, offset)
        return [*scales, interleave(codes >> 4, 1, 32), interleave(codes, 4, 32)]


class Q4_K(WithOffset):
    name, size = "Q4_K", 144
    defaults = blocks_of(32, bits=4, signed=False, symmetric=False)
    multiples = Multiples(0, 63)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        return [*_six_bit_scales(self.multiples, scale, offset), interleave(codes, 4, 32)]


class Q3_K(Symmetric):
    name, size = "Q3_K", 110
    defaults = blocks_of(16, bits=3)
    multiples = Multiples(-32, 31)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        (step, scales), codes = _split(self.multiples, scale, 32), codes + 4
        weights = [interleave(codes >> 2, 1, 32), interleave(codes, 2, 32)]
        return [*weights, interleave(scales, 4, 8), interleave(scales >> 4, 2, 4), step]


class Q2_K(WithOffset):
    name, size = "Q2_K", 84
    defaults = blocks_of(16, bits=2, signed=False, symmetric=False)
    multiples = Multiples(0, 15)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        (scale_step, scales), (offset_step, offsets) = _split(self.multiples, scale), _split(self.multiples, offset)
        return [scales | (offsets << 4), interleave(codes, 2, 32), scale_step, offset_step]


def _odd_scales(kind: Vectors, scale: Tensor, unit: int) -> tuple[Tensor, Tensor]:
    """The bytes of the step, which the file holds `unit` times as large, and the four bits of each odd multiple."""
    step, integers = kind.multiples.split(scale)
    return _half(step * unit), integers.long() // 2


def _seven_signs(codes: Tensor) -> Tensor:
    return interleave(codes < 0, 1).long() & 127


def _signs_and_scales(codes: Tensor, scales: Tensor) -> Tensor:
    """Four bytes for each block of 32: four times seven signs, and then its scale."""
    signs = _seven_signs(codes).unflatten(1, (-1, 4)) << torch.arange(0, 28, 7)
    return _little_endian(signs.sum(2) | (scales << 28), 4)


def _little_endian(values: Tensor, size: int) -> Tensor:
    return (values[..., None] >> torch.arange(0, 8 * size, 8)).to(torch.uint8).flatten(1)


class IQ3_S(Vectors):
    name, size, vector = "IQ3_S", 110, 4
    defaults = blocks_of(32, bits=3)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        (step, scales), indices = _odd_scales(self, scale, 1), self.indices(codes)
        signs = interleave(codes < 0, 1)
        return [step, _little_endian(indices, 1), interleave(indices >> 8, 1), signs, interleave(scales, 4)]


class IQ3_XXS(Vectors):
    name, size, vector, has_parity = "IQ3_XXS", 98, 8, True
    defaults = blocks_of(32, bits=3)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        step, scales = _odd_scales(self, scale, 4)
        return [step, _little_endian(self.indices(codes), 1), _signs_and_scales(codes, scales)]


class IQ2_S(Vectors):
    name, size, vector = "IQ2_S", 82, 8
    defaults = blocks_of(16, bits=2)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        (step, scales), indices = _odd_scales(self, scale, 8), self.indices(codes)
        signs = interleave(codes < 0, 1)
        return [step, _little_endian(indices, 1), signs, interleave(indices >> 8, 2), interleave(scales, 4)]


class IQ2_XS(Vectors):
    name, size, vector, has_parity = "IQ2_XS", 74, 8, True
    defaults = blocks_of(16, bits=2)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        step, scales = _odd_scales(self, scale, 8)
        return [step, _little_endian(self.indices(codes) | (_seven_signs(codes) << 9), 2), interleave(scales, 4)]


class IQ2_XXS(Vectors):
    name, size, vector, has_parity = "IQ2_XXS", 66, 8, True
    defaults = blocks_of(32, bits=2)

    def pack(self, codes: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
        step, scales = _odd_scales(self, scale, 8)
        halves = _little_endian(self.indices(codes), 1), _signs_and_scales(codes, scales)
        return [step, torch.cat([half.unflatten(1, (-1, 4)) for half in halves], 2).flatten(1)]


_WIDE = (Q8_0, Q6_K, Q5_1, Q5_K, Q5_0, Q4_1, Q4_K, IQ4_NL, Q4_0, IQ4_XS)
_NARROW = (IQ3_S, Q3_K, IQ3_XXS, Q2_K, IQ2_S, IQ2_XS, IQ2_XXS)
#: From the widest to the narrowest.
TYPES = {kind.name: kind() for kind in (*_WIDE, *_NARROW)}
