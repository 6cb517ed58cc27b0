"""Number formats: from ranges to scales, from values to codes, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from qcore.errors import InputError

if TYPE_CHECKING:
    from qcore.quant.spec import QuantSpec

#: Small enough for any real tensor, and large enough that the product of two is still a normal float32.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-60, 2.0**120
#: Zeros fit any scale. A fine one keeps a bias, whose scale derives from it, precise.
_SCALE_OF_ZEROS = 2.0**-12


def power_of_two_above(scale: Tensor) -> Tensor:
    return scale.double().log2().ceil().exp2().float()


class NumberFormat:
    """How values become codes. A subclass needs `name`, `limits` and `encode`, and `decode` unless that is linear.

    Codes are handled as floats. Scales and zero points come in the shape that `QuantSpec.extremes` gives, except in
    `encode` and `decode`, where they broadcast against the tensor.
    """

    #: As recipes and saved runs spell it.
    name: str
    #: The fields of a `QuantSpec` that go with this format, unless a recipe pins them.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: Whether all whole numbers within `limits` are codes, and stand for evenly spaced values.
    uniform: ClassVar[bool] = False
    #: How many neighbours along `spec.axis` are coded together, as one vector of a table. Each still has a code.
    vector: ClassVar[int] = 1

    def check(self, spec: QuantSpec) -> None:
        """Raise an `InputError` for fields that the format cannot have. By default, all but its `defaults`."""
        for field, value in self.defaults.items():
            if getattr(spec, field) != value:
                raise InputError(f"{self.name} has {field} = {value}, not {getattr(spec, field)}")

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        """The lowest and the highest code."""
        raise NotImplementedError

    def dtype(self, spec: QuantSpec) -> torch.dtype:
        """The narrowest torch type that holds the codes."""
        signed = self.limits(spec)[0] < 0
        if spec.bits > 8:
            return torch.int16 if signed else torch.uint16
        return torch.int8 if signed else torch.uint8

    def fit(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scales and zero points that span these ranges, each of which holds zero."""
        lowest, highest = self.decode(spec, low.new_tensor(self.limits(spec)), low.new_ones(()), low.new_zeros(()))
        scale = usable_scale(torch.maximum(high / highest, low / lowest))
        return self.storable(spec, scale, torch.zeros_like(scale))

    def storable(self, spec: QuantSpec, scale: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and zero points near these that a file can hold, where they are themselves coded."""
        return (power_of_two_above(scale) if spec.power_of_two else scale), zero_point

    def couples_scales(self) -> bool:
        """Whether what a file can hold for one scale depends on its neighbours in a way that `fit_block` ignores."""
        return type(self).storable is not NumberFormat.storable

    def fit_block(
        self, spec: QuantSpec, low: Tensor, high: Tensor, weight: Tensor, block: int
    ) -> tuple[Tensor, Tensor]:
        """As `fit`, for one block of a weight of [features, channels], so that a file can hold all its blocks."""
        return self.fit(spec, low, high)

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """The codes nearest to `x`, in a new tensor."""
        raise NotImplementedError

    def encode_vector(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor, costs: Tensor) -> Tensor:
        """As `encode`, for [groups, vector, channels]. `costs`, [groups, vector, 1], weigh the squared errors."""
        return self.encode(spec, x, scale, zero_point)

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """The values of codes. Gradients must reach the scale."""
        return (codes - zero_point) * scale

    def levels(self, spec: QuantSpec) -> Tensor | None:
        """For a codebook, the value of each code from 0 up, to be multiplied by the scale."""
        return None

    def bits_per_weight(self, spec: QuantSpec) -> float:
        """What a weight takes in a file, with its share of a block's scale."""
        return spec.bits + (32 / spec.block if spec.granularity == "block" else 0)

    def label(self, spec: QuantSpec) -> str:
        """Its name in a report."""
        return self.name

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NumberFormat) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


def usable_scale(scale: Tensor) -> Tensor:
    return torch.where(scale > 0, scale.clamp(SMALLEST_SCALE, LARGEST_SCALE), _SCALE_OF_ZEROS)


def _half_up(x: Tensor) -> Tensor:
    floor = x.floor()  # x + 0.5 would round the float just below a half upwards
    return floor + (x - floor >= 0.5)


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "half_even": Tensor.round_,
    "half_up": _half_up,
    "half_down": lambda x: -_half_up(-x),
    "half_away": lambda x: _half_up(x.abs()).copysign(x),
    "half_toward_zero": lambda x: (-_half_up(-x.abs())).copysign(x),
}


class Integer(NumberFormat):
    """Evenly spaced values of any width, exactly as ONNX's QuantizeLinear has them."""

    name = "int"
    uniform = True

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        lowest = -(1 << (spec.bits - 1)) if spec.signed else 0
        return lowest + spec.narrow, lowest + (1 << spec.bits) - 1

    def fit(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        lowest, highest = self.limits(spec)
        middle = 0 if spec.signed else 1 << (spec.bits - 1)
        if spec.symmetric:
            scale = torch.maximum(high / (highest - middle), low / (lowest - middle))
        else:
            scale = (high - low) / (highest - lowest)
        scale, zero_point = self.storable(spec, usable_scale(scale), torch.full_like(scale, middle))
        if not spec.symmetric:
            zero_point = (lowest - low / scale).round().clamp(lowest, highest)
        return scale, zero_point

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return _ROUNDINGS[spec.rounding](x / scale).add_(zero_point).clamp_(*self.limits(spec))

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        steps = codes - zero_point
        return steps * scale if scale.requires_grad else steps.mul_(scale)

    def label(self, spec: QuantSpec) -> str:
        return f"{'int' if spec.signed else 'uint'}{spec.bits}"


@dataclass(frozen=True, eq=False, repr=False)
class Float8(NumberFormat):
    """An 8-bit float, whose codes are its own values."""

    name: str
    type: torch.dtype

    defaults: ClassVar[Mapping[str, Any]] = {"bits": 8, "signed": True, "symmetric": True, "rounding": "half_even"}

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return -torch.finfo(self.type).max, torch.finfo(self.type).max

    def dtype(self, spec: QuantSpec) -> torch.dtype:
        return self.type

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x / scale).clamp_(*self.limits(spec)).to(self.type).float()

    def label(self, spec: QuantSpec) -> str:
        return f"fp8 {self.name}"


INTEGER, E4M3, E5M2 = Integer(), Float8("e4m3", torch.float8_e4m3fn), Float8("e5m2", torch.float8_e5m2)
#: ONNX's own formats, which a `QuantSpec` knows by name alone.
STANDARD: dict[str, NumberFormat] = {format.name: format for format in (INTEGER, E4M3, E5M2)}
