"""The metric for vectors that are compared by their direction."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from qcore.pipeline.metric import Claim, Example, Metric

#: How many samples' vectors are kept, to look for neighbours among.
_MOST_VECTORS = 256
_NAME = re.compile("embed|hidden_state|pooler", re.IGNORECASE)


@dataclass
class Embedding(Metric):
    """The cosine between the float and the quantized vectors, and how many samples keep their nearest neighbour.

    Vectors lie along the last axis. A sample's tokens are averaged to find its neighbour.
    """

    #: The largest mean of one minus the cosine.
    tolerance: float = 0.01
    _pooled: list[Tensor] = field(default_factory=list, init=False, repr=False)

    title = "cosine"
    leniency = 5.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            if _NAME.search(name) and sample.ndim in (2, 3) and sample.shape[-1] > 1:
                yield Claim(name, 0.5)

    @property
    def suffices(self) -> bool:
        """A vector's length may matter to whatever reads it, and the cosine does not see that."""
        return False

    def error(self, reference: Tensor, found: Tensor) -> float:
        if len(self._pooled) < _MOST_VECTORS:
            pair = torch.stack([reference, found]).float().reshape(2, -1, reference.shape[-1])
            self._pooled.append(normalize(pair.mean(1), dim=-1))
        return float(self.loss(reference, found))

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._pooled = [*self._pooled, *other._pooled][:_MOST_VECTORS]

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """One minus the cosine is half the squared distance between unit vectors."""
        scale: float = (2 * reference.shape[:-1].numel()) ** -0.5
        return (normalize(found.float(), dim=-1) - normalize(reference.float(), dim=-1)) * scale

    def show(self, error: float) -> str:
        return f"{1 - error:.4f}"

    def describe(self) -> str:
        if len(self._pooled) < 3 or len({pair.shape for pair in self._pooled}) > 1:
            return super().describe()
        vectors = torch.stack(self._pooled, 1)
        before, after = (vectors @ vectors.mT - 2 * torch.eye(len(self._pooled))).argmax(-1)
        return f"{int((before == after).sum())} of {len(before)} nearest neighbours kept, {super().describe()}"
