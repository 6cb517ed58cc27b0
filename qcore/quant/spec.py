"""A number format, and which elements of a tensor share a scale under it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from qcore.errors import InputError, suggest
from qcore.quant.formats import STANDARD, NumberFormat

Granularity = Literal["tensor", "channel", "block", "row"]
Rounding = Literal["half_even", "half_up", "half_down", "half_away", "half_toward_zero"]

#: The most that two neighbouring codes may sum to under `pair_bound`.
PAIR_LIMIT = 128


@dataclass(frozen=True)
class QuantSpec:
    """How a tensor's values are coded. The default is symmetric int8 with one scale."""

    bits: int = 8
    #: The number format: "int", "e4m3", "e5m2", or any other as its object.
    kind: str | NumberFormat = "int"
    signed: bool = True
    #: Whether the zero point is fixed: at 0, or at the middle code of an unsigned format.
    symmetric: bool = True
    #: Whether the lowest code is left unused, so that there are as many below zero as above.
    narrow: bool = False
    #: One scale for the tensor, for each index of `axis`, or for each `block` elements along `axis`. "row" is for
    #: dynamic ranges: each run along the last axis is divided by its own peak before the tensor's range is taken.
    granularity: Granularity = "tensor"
    axis: int = 0
    block: int = 64
    #: Per channel: the first axis is split into this many runs, each with channels of its own.
    groups: int = 1
    power_of_two: bool = False
    rounding: Rounding = "half_even"
    #: Whether the range is taken from each tensor at run time.
    dynamic: bool = False
    #: Whether codes 2k and 2k + 1 of each of `rows` sum to at most 128 in size, so that 16-bit sums cannot saturate.
    pair_bound: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("granularity", Granularity), ("rounding", Rounding)):
            if (value := getattr(self, name)) not in get_args(choices):
                raise InputError(f'{name} cannot be "{value}"{suggest(str(value), get_args(choices))}')
        if not 2 <= self.bits <= 16:
            raise InputError(f"bits must be from 2 to 16, not {self.bits}")
        if isinstance(self.kind, str) and self.kind not in STANDARD:
            raise InputError(f'kind cannot be "{self.kind}"{suggest(self.kind, STANDARD)}')
        self.format.check(self)
        if self.block < 1 or self.groups < 1:
            raise InputError("block and groups must be at least 1")
        if self.granularity == "row" and not self.dynamic:
            raise InputError('granularity "row" needs dynamic ranges')

    @property
    def format(self) -> NumberFormat:
        """The object that its `kind` stands for."""
        return STANDARD[self.kind] if isinstance(self.kind, str) else self.kind

    @property
    def lowest(self) -> float:
        """The lowest code."""
        return self.format.limits(self)[0]

    @property
    def highest(self) -> float:
        """The highest code."""
        return self.format.limits(self)[1]

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest torch type that holds the codes."""
        return self.format.dtype(self)

    def to_dict(self) -> dict[str, Any]:
        """Its fields as JSON data, with the format by name. `Registry.format` turns that back."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"kind": self.format.name}

    def __str__(self) -> str:
        name = self.format.label(self)
        unit = f"in blocks of {self.block}" if self.granularity == "block" else f"per {self.granularity}"
        return f"{name} {unit}" + ", dynamic" * self.dynamic + ", power of two" * self.power_of_two

    def rows(self, weight: Tensor) -> Tensor:
        """One row for each channel, in the order that a kernel sums it: by position, then by input channel."""
        axis = self.axis % weight.ndim
        grouped: Tensor = weight.unflatten(0, (self.groups, -1)).movedim(axis + 1, 1).flatten(0, 1)
        return (grouped.movedim(1, -1) if grouped.ndim > 2 else grouped).reshape(len(grouped), -1)

    def pair_sums(self, weight: Tensor) -> Tensor:
        """Under each scale, the largest size of a sum of two neighbours in `rows`."""
        rows = self.rows(weight)
        even = rows.shape[1] // 2 * 2
        sums = (rows[:, 0:even:2] + rows[:, 1:even:2]).abs_().amax(1) if even else rows.new_zeros(len(rows))
        return sums.amax() if self.granularity == "tensor" else sums

    def extremes(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest value under each scale, in the shape that the scales have."""
        units = self.units(tensor)
        return units.amin(-1), units.amax(-1)

    def sums(self, tensor: Tensor) -> Tensor:
        """The sum of the values under each scale, in the shape that the scales have."""
        return self.units(tensor).sum(-1)

    def units(self, tensor: Tensor) -> Tensor:
        """The elements that share a scale along the last axis, filled up with zeros."""
        if self.granularity == "channel":
            return self.rows(tensor)
        if self.granularity == "block":
            moved = tensor.movedim(self.axis, -1)
            block = min(self.block, moved.shape[-1])
            padded = torch.nn.functional.pad(moved, (0, -moved.shape[-1] % block))
            return padded.reshape(*moved.shape[:-1], -1, block).movedim(-2, self.axis % tensor.ndim)
        return tensor.flatten() if tensor.numel() else tensor.new_zeros(1)

    def expand(self, parameter: Tensor, shape: torch.Size) -> Tensor:
        """Scales or zero points, shaped to broadcast against a tensor of `shape`."""
        if parameter.ndim == 0:
            return parameter
        if self.granularity == "block":
            length = shape[self.axis]
            return parameter.repeat_interleave(min(self.block, length), self.axis).narrow(self.axis, 0, length)
        sizes = [1] * len(shape)
        sizes[0] = self.groups
        sizes[self.axis] = -1
        shaped = parameter.reshape(sizes)
        # Channels along the first axis run through the groups.
        is_grouped = self.groups > 1 and self.axis % len(shape) > 0
        return shaped.repeat_interleave(shape[0] // self.groups, 0) if is_grouped else shaped
