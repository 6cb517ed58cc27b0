"""The metric for scores over classes or tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from qcore.accuracy.metrics.sources import source_of
from qcore.graph.graph import Graph
from qcore.pipeline.metric import Claim, Example, Metric

#: Probabilities below this count as this, so that one which rounds to zero does not make the divergence infinite.
_LEAST_PROBABILITY = 1e-6
#: Logits beyond this are a mask's.
_LARGEST_LOGIT = 1e9
#: Logits whose mean is this many times their spread would pass any floor on SQNR, whatever they said.
_LARGE_OFFSET = 5.0


def are_probabilities(value: Tensor, axis: int = -1) -> bool:
    return bool((value >= 0).all() and ((value.sum(axis) - 1).abs() < 1e-2).all())


def is_logits(graph: Graph, name: str, sample: Tensor) -> bool:
    source = source_of(graph, name)
    if sample.ndim not in (2, 3) or sample.shape[-1] < 2:
        return False
    if "logit" in name.casefold():
        return True
    if source and source.kind in ("Softmax", "LogSoftmax"):
        probabilities = sample if source.kind == "Softmax" else sample.exp()
        return sample.ndim == 2 and are_probabilities(probabilities)
    if not source or source.kind not in ("Gemm", "MatMul"):
        return False
    has_offset = sample.mean(-1).abs().median() > _LARGE_OFFSET * sample.std(-1).median()
    if sample.shape[-1] in _vocabulary_sizes(graph) or (has_offset and sample.shape[-1] > 8):
        return True
    before = source_of(graph, source.inputs[0])  # an image classifier's last layer follows a pooling
    return before is not None and before.kind in ("GlobalAveragePool", "AveragePool", "ReduceMean")


def _vocabulary_sizes(graph: Graph) -> set[int]:
    tables = (graph.constant(operation, 0) for operation in graph.walk() if operation.kind == "Gather")
    return {len(table) for table in tables if table is not None and table.ndim == 2 and len(table) > table.shape[1]}


@dataclass
class Logits(Metric):
    """The KL divergence from the float model's distribution, and how often the top choice agrees.

    It takes logits or probabilities. An offset in a row of logits changes neither figure.
    """

    #: The largest mean divergence, in nats.
    tolerance: float = 0.04
    #: The axis of the classes.
    axis: int = -1
    _agreeing: int = field(default=0, init=False, repr=False)
    _rows: int = field(default=0, init=False, repr=False)

    title = "KL divergence"
    leniency = 6.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            if is_logits(example.graph, name, sample):
                yield Claim(name, 0.6)

    @property
    def suffices(self) -> bool:
        """A classifier gives one row for each sample, and a few dozen rows rarely hold a close call."""
        return self._rows > len(self.errors)

    def _log_probabilities(self, reference: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        if reference.ndim > 2 and reference.shape[2:].numel() == 1:  # scores straight from a pooled Conv
            reference, found = reference.flatten(1), found.flatten(1)
        reference, found = reference.float().movedim(self.axis, -1), found.float().movedim(self.axis, -1)
        if are_probabilities(reference):
            reference, found = reference.clamp(min=_LEAST_PROBABILITY).log(), found.clamp(min=_LEAST_PROBABILITY).log()
        return reference.clamp(min=-_LARGEST_LOGIT).log_softmax(-1), found.clamp(min=-_LARGEST_LOGIT).log_softmax(-1)

    def error(self, reference: Tensor, found: Tensor) -> float:
        expected, given = self._log_probabilities(reference, found)
        self._agreeing += int((expected.argmax(-1) == given.argmax(-1)).sum())
        self._rows += expected.shape[:-1].numel()
        return max(float(_divergence(expected, given)), 0.0)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._agreeing += other._agreeing
        self._rows += other._rows

    @property
    def agreement(self) -> float:
        """The share of the rows whose top choice is the float model's."""
        return self._agreeing / self._rows if self._rows else 1.0

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """Near zero, the divergence is twice the squared distance between the roots of the probabilities."""
        expected, given = self._log_probabilities(reference, found)
        scale: float = (2 / expected.shape[:-1].numel()) ** 0.5
        return ((given / 2).exp() - (expected / 2).exp()) * scale

    def loss(self, reference: Tensor, found: Tensor) -> Tensor:
        return _divergence(*self._log_probabilities(reference, found))

    def describe(self) -> str:
        return f"{super().describe()}, the top choice agrees in {self.agreement:.1%}"

    def figures(self) -> dict[str, float]:
        return {"top1_agreement": round(self.agreement, 4)}


def _divergence(expected: Tensor, given: Tensor) -> Tensor:
    return (expected.exp() * (expected - given)).sum(-1).mean()
