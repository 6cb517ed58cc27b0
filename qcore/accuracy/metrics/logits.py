"""The metric for scores over classes or tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.perplexity import Perplexity
from qcore.accuracy.metrics.sources import has_offset, source_of
from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.metric import Claim, Example, Metric

#: Probabilities below this count as this, so that one which rounds to zero does not make the divergence infinite.
_LEAST_PROBABILITY = 1e-6
#: Logits beyond this are a mask's.
_LARGEST_LOGIT = 1e9
#: Rows with a wider spread are quantities in some unit: as logits they would leave all but one class impossible.
_WIDEST_SPREAD = 20.0
#: A table with fewer rows may hold hours or shops, and an output that is as wide a forecast.
_SMALL_VOCABULARY = 256
#: A winning class lies this many deviations above its row's mean. The largest of 1,000 random numbers lies near 3.2.
_CLEAR_WINNER = 4.0
#: Rows that differ by fewer nats than this are alike, but for rounding.
_LEAST_INFORMATION = 1e-5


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
    if sample.shape[-1] in _vocabulary_sizes(graph):
        return True
    if sample.std(-1).median() > _WIDEST_SPREAD:
        return False
    if has_offset(sample) and sample.shape[-1] > 8:  # an offset that differs from row to row would hide their noise
        return True
    return _follows_pooling(graph, source)


def _follows_pooling(graph: Graph, layer: Operation) -> bool:
    """An image classifier's last layer does. In MobileNetV3 and its kin, a layer with a swish lies between them."""
    before = source_of(graph, layer.inputs[0])
    if before and before.kind in ("HardSwish", "Mul"):
        factors = filter(None, (source_of(graph, name) for name in before.inputs))
        hidden = next((factor for factor in factors if factor.kind in ("Conv", "Gemm", "MatMul")), None)
        before = source_of(graph, hidden.inputs[0]) if hidden else None
    return before is not None and before.kind in ("GlobalAveragePool", "AveragePool", "ReduceMean")


def _picks_a_class(example: Example, name: str) -> bool:
    """Whether a layer on pooled features gives each sample one score that stands far out.

    Such a head may be trained to put all other classes near one low level, which moves from sample to sample and with
    the noise. No choice of a class sees that.
    """
    scores, source = example.floats[name], source_of(example.graph, name)
    if scores.ndim != 2 or source is None or source.kind not in ("Gemm", "MatMul"):
        return False
    leads = (scores.amax(1) - scores.mean(1)) / scores.std(1)
    return bool(leads.mean() > _CLEAR_WINNER) and (
        "logit" in name.casefold() or _follows_pooling(example.graph, source)
    )


def _scores_tokens(example: Example, name: str, sample: Tensor) -> bool:
    """Whether a model of tokens gives a row over its vocabulary for each. Two of three signs must say so."""
    reads_tokens = any(isinstance(ids, Tensor) and not ids.is_floating_point() for ids in example.feed.values())
    width = sample.shape[-1]
    signs = "logit" in name.casefold(), width in _vocabulary_sizes(example.graph), width >= _SMALL_VOCABULARY
    return reads_tokens and sum(signs) >= 2


def _vocabulary_sizes(graph: Graph) -> set[int]:
    tables = (graph.constant(operation, 0) for operation in graph.walk() if operation.kind == "Gather")
    return {len(table) for table in tables if table is not None and table.ndim == 2 and len(table) > table.shape[1]}


@dataclass
class Logits(Metric):
    """The KL divergence from the float model's distribution, and how often the top choice agrees.

    It takes logits or probabilities. An offset in a row of logits changes neither figure. It replaces the floor on
    SQNR for a language model's logits, and adds to it for a classifier's. Where one of many classes clearly wins, that
    floor is on the whole of the scores, and the divergence judges what varies.
    """

    #: The largest mean divergence, in nats.
    tolerance: float = 0.04
    #: The axis of the classes.
    axis: int = -1
    _agreeing: int = field(default=0, init=False, repr=False)
    _rows: int = field(default=0, init=False, repr=False)
    #: Over the float model's rows, by their width: the sum of the probabilities. And that of all their entropies.
    _probabilities: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)
    _entropy: float = field(default=0.0, init=False, repr=False)
    _perplexity: Perplexity = field(default_factory=Perplexity, init=False, repr=False)

    title = "KL divergence"
    leniency = 6.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            if is_logits(example.graph, name, sample):
                certain = _scores_tokens(example, name, sample)
                # Another metric's name says more than the shape of the last layer.
                sureness = 0.6 if certain or "logit" in name.casefold() else 0.45
                yield Claim(name, sureness, certain=certain, ignores_offset=_picks_a_class(example, name))

    @property
    def suffices(self) -> bool:
        """A classifier gives one row for each sample, and a few dozen rows rarely hold a close call."""
        return self._rows > len(self.errors) and self.chance < math.inf

    @property
    def chance(self) -> float:
        """The best constant is the mean distribution. Its divergence is its entropy less that of the mean row."""
        pooled = sum(
            float(sums.sum() * torch.special.entr(sums / sums.sum()).sum()) for sums in self._probabilities.values()
        )
        information = (pooled - self._entropy) / max(self._rows, 1)
        return information if information > _LEAST_INFORMATION else math.inf

    def _add_probabilities(self, sums: Tensor) -> None:
        self._probabilities[len(sums)] = sums + self._probabilities.get(len(sums), 0)

    def _log_probabilities(self, reference: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        if reference.ndim > 2 and reference.shape[2:].numel() == 1:  # scores straight from a pooled Conv
            reference, found = reference.flatten(1), found.flatten(1)
        if not -reference.ndim <= self.axis < reference.ndim or (self.axis != -1 and reference.shape[self.axis] < 2):
            shape = list(reference.shape)
            raise InputError(f'the metric "logits" finds no classes on axis {self.axis} of a sample of shape {shape}')
        reference, found = reference.float().movedim(self.axis, -1), found.float().movedim(self.axis, -1)
        if are_probabilities(reference):
            reference, found = reference.clamp(min=_LEAST_PROBABILITY).log(), found.clamp(min=_LEAST_PROBABILITY).log()
        return reference.clamp(min=-_LARGEST_LOGIT).log_softmax(-1), found.clamp(min=-_LARGEST_LOGIT).log_softmax(-1)

    def error(self, reference: Tensor, found: Tensor) -> float:
        expected, given = self._log_probabilities(reference, found)
        self._agreeing += int((expected.argmax(-1) == given.argmax(-1)).sum())
        self._rows += expected.shape[:-1].numel()
        probabilities = expected.exp()
        self._add_probabilities(probabilities.reshape(-1, expected.shape[-1]).sum(0).double())
        self._entropy -= float((probabilities * expected).sum(-1).double().sum())
        return max(float((probabilities * (expected - given)).sum(-1).mean()), 0.0)

    def add_feed(self, feed: Mapping[str, Any], reference: Tensor, found: Tensor) -> None:
        self._perplexity.add(feed, reference, found)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._perplexity.merge(other._perplexity)
        self._agreeing += other._agreeing
        self._rows += other._rows
        self._entropy += other._entropy
        for sums in other._probabilities.values():
            self._add_probabilities(sums)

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
        return f"top-1 agrees on {self._agreeing:,} of {self._rows:,}, {super().describe()}"

    def figures(self) -> dict[str, float]:
        return {"top1_agreement": round(self.agreement, 4), **self._perplexity.figures()}


def _divergence(expected: Tensor, given: Tensor) -> Tensor:
    return (expected.exp() * (expected - given)).sum(-1).mean()
