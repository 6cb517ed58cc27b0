"""Values whose axes are stored in another order than the model's, so that a Transpose is needed only to move data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qcore_litert.file.program import Program, Shape, Tensor


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    #: For each axis of the tensor, the model's axis that it is.
    order: Shape

    @classmethod
    def plain(cls, tensor: Tensor) -> Value:
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        """As the model has it."""
        return tuple(self.tensor.shape[self.place(axis)] for axis in range(self.rank))

    def place(self, axis: int) -> int:
        """Where one of the model's axes is stored."""
        return self.order.index(axis % self.rank)

    def holding(self, tensor: Tensor) -> Value:
        return Value(tensor, self.order)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def arranged(program: Program, value: Value, order: Sequence[int] | None = None) -> Tensor:
    """The value with its axes stored in this order; by default, the model's."""
    return program.transpose(value.tensor, [value.place(axis) for axis in order or range(value.rank)])


def with_last(program: Program, value: Value, axis: int) -> Value:
    """The value with one axis stored last, and the others as they are."""
    last = axis % value.rank
    order = (*(other for other in value.order if other != last), last)
    return Value(arranged(program, value, order), order)


def aligned(program: Program, values: Sequence[Value]) -> tuple[list[Tensor], Shape]:
    """Operands that broadcast as they are stored, and their order: that of the largest, which then need not move."""
    rank = max(value.rank for value in values)
    widened = [reshaped(program, value, (1,) * (rank - value.rank) + value.shape) for value in values]

    def weight(value: Value) -> tuple[bool, int, bool]:
        return value.tensor.data is None, len(_long_axes(value.shape)), value.order != tuple(range(rank))

    order = max(widened, key=weight).order
    return [_without_leading_ones(program, arranged(program, value, order)) for value in widened], order


def _without_leading_ones(program: Program, tensor: Tensor) -> Tensor:
    """A constant as kernels expect a bias or a scalar."""
    if tensor.data is None:
        return tensor
    return program.reshape(tensor, tensor.shape[min(_long_axes(tensor.shape), default=len(tensor.shape)) :])


def reshaped(program: Program, value: Value, shape: Sequence[int]) -> Value:
    """A Reshape splits and merges runs of axes. Each run must be stored in one piece, but the runs in any order."""
    shape = tuple(shape)
    if shape == value.shape:
        return value
    runs = sorted(_runs(value.shape, shape), key=lambda run: min(map(value.place, run[0])))
    before = _completed(value.shape, [axis for old, _ in runs for axis in old])
    after = _completed(shape, [axis for _, new in runs for axis in new])
    return Value(program.reshape(arranged(program, value, before), [shape[axis] for axis in after]), after)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after a Reshape, that hold the same elements."""
    old_axes, new_axes, runs = _long_axes(old), _long_axes(new), []
    while old_axes:
        before, after = [old_axes.pop(0)], [new_axes.pop(0)]
        have, want = old[before[0]], new[after[0]]
        while have != want:
            if have < want:
                before.append(old_axes.pop(0))
                have *= old[before[-1]]
            else:
                after.append(new_axes.pop(0))
                want *= new[after[-1]]
        runs.append((before, after))
    return runs


def _completed(shape: Shape, long_axes: list[int]) -> Shape:
    """An order of all axes with those above 1 in the given order: a usual one, if that fits."""
    for order in (tuple(range(len(shape))), channels_last(len(shape))):
        if [axis for axis in order if shape[axis] != 1] == long_axes:
            return order
    return (*(axis for axis, size in enumerate(shape) if size == 1), *long_axes)
