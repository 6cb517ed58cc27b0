"""Labels say which elements of a tensor must be scaled by the same factor.

They are an integer tensor that broadcasts against the value: [C, 1, 1] for an image's channels, [heads, 1, size] inside
attention. Since they line up from the right, as broadcasting does, most operators need not know the value's rank.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: The label of the elements that must stay as they are.
PINNED = 0


class UnionFind:
    """Sets of labels, joined a tensor at a time. The lowest label stands for its set, so `PINNED` always does."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._parents = torch.arange(count)

    def fresh(self, *shape: int) -> Tensor:
        start, self.count = self.count, self.count + math.prod(shape)
        if self.count > len(self._parents):
            self._parents = torch.cat([self._parents, torch.arange(len(self._parents), 2 * self.count)])
        return torch.arange(start, self.count).reshape(shape)

    def find(self, labels: Tensor) -> Tensor:
        roots = self._parents[labels]
        while not torch.equal(higher := self._parents[roots], roots):
            self._parents[roots] = self._parents[higher]
            roots = higher
        return roots

    def tie(self, first: Tensor, second: Tensor) -> None:
        first, second = (labels.flatten() for labels in torch.broadcast_tensors(first, second))
        while not torch.equal(first := self.find(first), second := self.find(second)):
            self._parents.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")

    def pin(self, labels: Tensor) -> None:
        self._parents[self.find(labels)] = PINNED

    def free(self, labels: Tensor) -> int:
        """How many of the labels are not pinned."""
        return int((self.find(labels) != PINNED).sum())


def pinned() -> Tensor:
    return torch.tensor(PINNED)


def ranked(labels: Tensor, rank: int) -> Tensor:
    """The labels with leading axes of size 1 added, or dropped, to give this rank."""
    return labels.reshape(((1,) * rank + tuple(labels.shape))[labels.ndim :])


def varying(labels: Tensor) -> list[int]:
    """The axes along which the labels differ, counted from the end."""
    return [axis - labels.ndim for axis, size in enumerate(labels.shape) if size > 1]


def compact(labels: Tensor) -> Tensor:
    """The smallest tensor that broadcasts to the same labels."""
    for axis in varying(labels):
        first = labels.narrow(axis, 0, 1)
        labels = first if (labels == first).all() else labels
    return ranked(labels, -min(varying(labels), default=0))


def along(labels: Tensor, axis: int, size: int) -> Tensor | None:
    """One label for each index of an axis, counted from the end, if they differ along no other."""
    return labels.flatten().expand(size) if varying(labels) in ([], [axis]) and labels.numel() in (1, size) else None


def pooled(values: Tensor, labels: Tensor, count: int, how: str = "amax") -> Tensor:
    """For each of `count` labels the "amax", "amin" or "sum" of its values; zero for a label that has none."""
    labels = ranked(labels, rank := max(values.ndim, labels.ndim)).to(values.device)
    values = ranked(values, rank)
    if axes := [axis for axis, size in enumerate(labels.shape) if size == 1]:
        values = getattr(values, how)(axes, keepdim=True)
    values, labels = torch.broadcast_tensors(values, labels)
    return values.new_zeros(count).scatter_reduce_(0, labels.flatten(), values.flatten(), how, include_self=False)
