"""The net effect of a run of reshapes and transposes, apart from any graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from qcore.onnx.sizes import Size, Sizes, product


@dataclass(eq=False)
class Factor:
    """A part of an axis that no step of the run splits."""

    size: Size


Axis = list[Factor]


def flat(axes: Sequence[Axis]) -> list[Factor]:
    return [factor for axis in axes for factor in axis]


def shape_of(axes: Sequence[Axis]) -> Sizes:
    return tuple(product(factor.size for factor in axis) or 0 for axis in axes)


def arrangement(axes: Sequence[Axis], order: Sequence[Factor]) -> list[int] | None:
    """The permutation of whole axes that puts their factors in this order. Axes of size 1 stay where they are."""
    filled = [index for index, axis in enumerate(axes) if axis]
    moved = iter(sorted(filled, key=lambda index: order.index(axes[index][0])))
    permutation = [next(moved) if axis else index for index, axis in enumerate(axes)]
    return permutation if flat([axes[index] for index in permutation]) == list(order) else None


class Movement:
    """Each axis of the first tensor (`start`) and of the latest (`end`) as a list of the same factors."""

    def __init__(self, shape: Sizes) -> None:
        self.start: list[Axis] = [[] if size == 1 else [Factor(size)] for size in shape]
        self.end: list[Axis] = [list(axis) for axis in self.start]

    def transpose(self, permutation: Sequence[int]) -> None:
        self.end = [self.end[index] for index in permutation]

    def reshape(self, shape: Sizes) -> bool:
        """Regroup the factors. False if the new axes cut across them, as from [2, 3] to [3, 2]."""
        waiting, self.end = flat(self.end), []
        for size in shape:
            axis: Axis = []
            while size != 1:
                if not waiting:
                    return False
                if (rest := product([size], [waiting[0].size])) is not None:
                    axis.append(waiting.pop(0))
                    size = rest
                elif (minor := product([waiting[0].size], [size])) is not None:
                    waiting[:1] = self._split(waiting[0], size, minor)
                else:
                    return False
            self.end.append(axis)
        return not waiting

    def _split(self, factor: Factor, major: Size, minor: Size) -> Axis:
        parts = [Factor(major), Factor(minor)]
        self.start = [flat([parts if item is factor else [item] for item in axis]) for axis in self.start]
        return parts

    def runs(self) -> list[Axis]:
        """The fewest axes, in their first order, on which one transpose does the whole movement."""
        neighbours = set(pairwise(flat(self.end)))
        runs: list[Axis] = []
        for factor in flat(self.start):
            if runs and (runs[-1][-1], factor) in neighbours:
                runs[-1].append(factor)
            else:
                runs.append([factor])
        return runs

    def as_transpose(self) -> list[int] | None:
        """The permutation, if the axes at the end are those at the start."""
        unused = dict(enumerate(self.start))
        permutation = []
        for axis in self.end:
            if (index := next((index for index, other in unused.items() if other == axis), None)) is None:
                return None
            permutation.append(index)
            del unused[index]
        return None if unused else permutation
