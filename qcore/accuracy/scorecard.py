"""The figures of a quantized model's outputs, and whether they are good enough. Every command asks this."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from qcore.accuracy.fidelity import EXACT_DB, Fidelity, decibels
from qcore.accuracy.metrics.logits import Logits
from qcore.accuracy.metrics.sqnr import Sqnr, Unjudged
from qcore.accuracy.tasks import Choice, choose_metrics
from qcore.data.padding import batch_size, by_sample
from qcore.errors import InputError, suggest
from qcore.graph.graph import Graph
from qcore.graph.tensors import to_torch
from qcore.onnx.ending import Tail
from qcore.pipeline.metric import Metric
from qcore.pipeline.recipe import Recipe
from qcore.plugin import options
from qcore.plugin.entries import MetricEntry
from qcore.plugin.registry import Registry

#: Other samples differ from these. So a figure must clear its floor by two standard errors, or by this many dB.
_LARGEST_MARGIN = 2.5
#: The floor in dB that weighs outputs against each other where none is set.
_NOMINAL_FLOOR = 20.0
#: Only its name tells a matrix of features from one of scores.
_NOT_SCORES = re.compile("embed|hidden|pool|feat|box|state", re.IGNORECASE)

Values = Mapping[str, Any]


@dataclass
class Score:
    """One value's figures, and what is demanded of it."""

    name: str
    metric_name: str
    metric: Metric
    #: Whether the metric's tolerance must hold.
    binding: bool = False
    #: The least SQNR in dB, and whether it holds even where the metric says enough.
    floor: float | None = None
    strict: bool = True
    #: False for a value that is only shown.
    judged: bool = True
    fidelity: Fidelity = field(default_factory=Fidelity)
    sqnr: Sqnr = field(default_factory=Sqnr)
    #: For what may be scores over classes: the rows whose largest value stays in its place, and all rows.
    votes: Counter[str] = field(default_factory=Counter)

    def add(self, feed: Values, reference: Values, found: Values, samples: Sequence[int]) -> None:
        for number, expected, given in _samples(feed, reference[self.name], found[self.name], samples):
            self.fidelity.add(expected, given)
            if expected.is_floating_point():
                self.sqnr.add(number, expected, given)
                self._vote(expected, given)
        if self.has_task:
            before, after = (self.metric.read(side, self.name) for side in (reference, found))
            for number, expected, given in _samples(feed, before, after, samples):
                self._add_to_metric(number, expected, given)

    def _vote(self, expected: Tensor, given: Tensor) -> None:
        if expected.ndim > 2 and expected.shape[2:].numel() == 1:  # scores straight from a pooled Conv
            expected, given = expected.flatten(1), given.flatten(1)
        if isinstance(self.metric, Sqnr) and expected.ndim == 2 and expected.shape[1] > 1 and expected.numel():
            same = expected.shape == given.shape and int((expected.argmax(1) == given.argmax(1)).sum())
            self.votes.update(same=same, rows=len(expected))

    def _add_to_metric(self, number: int, expected: Tensor, given: Tensor) -> None:
        try:
            self.metric.add(number, expected, given)
        except RuntimeError:
            if expected.shape == given.shape:
                raise
            self.metric.errors[number] = math.inf

    def merge(self, other: Score) -> None:
        self.fidelity.merge(other.fidelity)
        self.sqnr.merge(other.sqnr)
        self.metric.merge(other.metric)
        self.votes.update(other.votes)

    @property
    def has_task(self) -> bool:
        return not isinstance(self.metric, Sqnr | Unjudged)

    @property
    def least_sqnr(self) -> float | None:
        """The floor on SQNR, if one holds."""
        replaced = not self.strict and self.binding and self.metric.suffices
        return None if replaced or not self.fidelity.is_float else self.floor

    def headroom(self, margin: float = _LARGEST_MARGIN) -> float:
        """By how many dB the noise could grow before a demand fails, keeping at most `margin` in hand."""
        rooms = [math.inf]
        if (floor := self.least_sqnr) is not None:
            rooms.append(self.fidelity.worst - min(2 * self.fidelity.uncertainty, margin) - floor)
            rooms.append(self.sqnr.typical - floor)
        if self.binding and self.has_task and (self.metric.suffices or self.floor is None or self.metric.power == 1):
            metric = self.metric
            room = metric.power * decibels(metric.tolerance, metric.mean)
            doubt = metric.power * decibels(metric.mean + 2 * metric.uncertainty, metric.mean) if metric.mean else 0
            rooms.append(room - min(max(doubt, 0), margin))
        return min(rooms)

    def failure(self) -> str | None:
        """The demand that it fails on these samples, in words."""
        fidelity, metric, floor = self.fidelity, self.metric, self.least_sqnr
        if self.headroom(0) >= 0:
            return None
        if floor is None or min(fidelity.worst, self.sqnr.typical) >= floor:
            figure, limit = metric.show(metric.mean), metric.show(metric.tolerance)
            return f'"{self.name}" has {metric.title} {figure}, past the limit of {limit}'
        for subject, ratio in (
            (f'"{self.name}"', fidelity.sqnr),
            (f'a small-valued part of "{self.name}"', fidelity.worst),
            (f'the typical sample of "{self.name}"', self.sqnr.typical),
        ):
            if ratio < floor:
                return f"{subject} has {ratio:.1f} dB, below the floor of {floor:g} dB"
        return None

    def brief(self) -> str:
        """The figure that it is judged by."""
        if self.has_task and self.least_sqnr is None:
            return f"{self.metric.title} {self.metric.show(self.metric.mean)}"
        return f"{min(self.fidelity.worst, self.sqnr.typical):.1f} dB"

    def row(self) -> dict[str, Any]:
        """JSON data, with the line of the summary as "text"."""
        fidelity = self.fidelity
        if not fidelity.is_float:
            agreement = fidelity.agreement
            return {"name": self.name, "agreement": round(agreement, 4), "text": f"{agreement:.1%} equal to float"}
        row = {"name": self.name, "sqnr_db": round(fidelity.sqnr, 2), "worst_part_db": round(fidelity.worst, 2)}
        text = f"SQNR {fidelity.sqnr:.1f} dB"
        if fidelity.worst < fidelity.sqnr:
            text += f" ({fidelity.worst:.1f} dB in its small-valued part)"
        shown = self.metric if self.has_task else self.sqnr
        if self.has_task:
            text = shown.describe() if self.least_sqnr is None else f"{shown.describe()}; {text}"
            row |= {"error": _finite(shown.mean), "tolerance": shown.tolerance}
        if isinstance(shown, Logits):
            row["top1_agreement"] = round(shown.agreement, 4)
        elif self.votes and not _NOT_SCORES.search(self.name):
            row["top1_agreement"] = round(self.votes["same"] / self.votes["rows"], 4)
            text += f", top-1 agreement {row['top1_agreement']:.1%}"
        if len(shown.errors) > 1 and any(shown.errors.values()):
            worst, typical = max(shown.errors, key=shown.errors.__getitem__), statistics.median(shown.errors.values())
            row |= {
                "typical_error": _finite(typical),
                "worst_error": _finite(shown.errors[worst]),
                "worst_sample": worst,
            }
            text += f". Typical sample {shown.show(typical)}, worst {shown.show(shown.errors[worst])} (sample {worst})"
        return row | {"metric": self.metric_name, "text": text}

    def residuals(self, feed: Values, reference: Values, found: Values) -> list[Tensor]:
        """For each sample, differences whose squares sum to about 1 where the value just meets its demands."""
        if not self.judged:
            return []
        if self.has_task and self.least_sqnr is None:
            sides = (by_sample(feed, self.metric.read(side, self.name)) for side in (reference, found))
            return [self.metric.residuals(*pair) / self.metric.tolerance**0.5 for pair in zip(*sides, strict=True)]
        allowed = 10 ** (-(_NOMINAL_FLOOR if self.floor is None else self.floor) / 10) / max(len(self.sqnr.errors), 1)
        pairs = zip(by_sample(feed, reference[self.name]), by_sample(feed, found[self.name]), strict=True)
        return [((b - a) * (self.fidelity.importance(a) / allowed).sqrt()).nan_to_num(0, 0, 0) for a, b in pairs]

    def loss(self, feed: Values, reference: Values, found: Values) -> Tensor:
        if self.judged and self.has_task and self.least_sqnr is None:
            sides = (by_sample(feed, self.metric.read(side, self.name)) for side in (reference, found))
            losses = [self.metric.loss(*pair) / self.metric.tolerance for pair in zip(*sides, strict=True)]
        else:
            losses = [residuals.square().sum() for residuals in self.residuals(feed, reference, found)]
        return torch.stack(losses).mean() if losses else torch.zeros(())


class Scorecard:
    """A `Score` for each of some values. Give it the float and the quantized values of each batch."""

    def __init__(self, scores: Iterable[Score], floor: float | None = None, tail: Tail | None = None) -> None:
        #: The share of noise that stands for "just good enough", whatever the metric.
        self.unit: float = 10 ** (-(_NOMINAL_FLOOR if floor is None else floor) / 10)
        self.scores = {score.name: score for score in scores}
        self._count, self._tail = 0, tail

    @classmethod
    def of(
        cls,
        graph: Graph,
        recipe: Recipe,
        feed: Values,
        values: Values,
        *,
        judged: Iterable[str] | None = None,
        lenient: bool = False,
        registry: Registry | None = None,
    ) -> Scorecard:
        """With the recipe's demands, and metrics told from the float model's `values` on one feed.

        Only the `judged` values, by default all, must meet the demands. `lenient` widens the default tolerances.
        """
        registry, values = registry or Registry(), {name: to_torch(value) for name, value in values.items()}
        chosen, asked = choose_metrics(graph, feed, values), asked_metrics(recipe, values, registry)
        if tail := _box_decoding(graph, feed, values, asked) if recipe.by_task else None:
            first, *others = tail.graph.inputs
            chosen |= {name: ("none", {}) for name in others} | {first: ("boxes", {})}
        for name, (_, settings) in asked.items():
            if settings.get("scores") in values and settings["scores"] not in asked:
                chosen[settings["scores"]] = "none", {}
            if name in chosen and chosen[name][0] == asked[name][0] and "scores" not in settings:
                asked[name] = asked[name][0], chosen[name][1] | settings
        scores = []
        for name in values:
            metric_name, settings = asked.get(name) or chosen.get(name, ("sqnr", {}))
            metric = registry.build(MetricEntry, metric_name, **settings)
            if lenient and "tolerance" not in settings:
                metric.tolerance *= metric.leniency
            score = Score(
                name, metric_name, metric, recipe.by_task or name in asked, recipe.min_sqnr, not recipe.by_task
            )
            if isinstance(metric, Sqnr):
                score.binding, score.floor = False, recipe.min_sqnr if metric.floor is None else metric.floor
            if (isinstance(metric, Unjudged) and score.binding) or (judged is not None and name not in judged):
                score.judged, score.binding, score.floor = False, False, None
            scores.append(score)
        return cls(scores, recipe.min_sqnr, tail)

    def add(self, feed: Values, reference: Values, found: Values, samples: Sequence[int] | None = None) -> None:
        """`samples` numbers those of the batch, by default on from the last. Any beyond them only fill the batch."""
        if samples is None:
            samples = range(self._count, self._count + batch_size(feed))
        self._count += len(samples)
        for name in self.scores.keys() - found.keys():
            raise InputError(f'the quantized model gave no output "{name}"')
        reference, found = (self._decoded(_on_host(side, self.scores)) for side in (reference, found))
        with torch.no_grad():
            for score in self.scores.values():
                score.add(feed, reference, found, samples)

    def merge(self, other: Scorecard) -> None:
        for name, score in self.scores.items():
            score.merge(other.scores[name])

    def headroom(self, margin: float = _LARGEST_MARGIN) -> float:
        """By how many dB the noise could grow before any demand fails. Below 0, one does, or may on other samples."""
        return min([EXACT_DB, *(score.headroom(margin) for score in self.scores.values())])

    def weakest(self) -> Score | None:
        """The float value that is nearest to failing; where nothing is demanded, the noisiest."""
        scores = [s for s in self.scores.values() if s.fidelity.is_float and s.fidelity.count]
        return min(scores, key=lambda s: (s.headroom(), not s.judged, s.fidelity.worst), default=None)

    def failures(self) -> list[str]:
        return list(filter(None, (score.failure() for score in self.scores.values())))

    def rows(self) -> list[dict[str, Any]]:
        return [score.row() for score in self.scores.values() if score.fidelity.count or score.metric.errors]

    def residuals(self, feed: Values, reference: Values, found: Values) -> list[Tensor]:
        """Of every value that is in `found`. The squares of one sample's sum to about 1 at the floor."""
        reference, found = self._decoded(reference), self._decoded(found)
        scores = (score for score in self.scores.values() if _is_float(found.get(score.name)))
        return [residuals for score in scores for residuals in score.residuals(feed, reference, found)]

    def loss(self, feed: Values, reference: Values, found: Values) -> Tensor:
        reference, found = self._decoded(reference), self._decoded(found)
        scores = (score for score in self.scores.values() if _is_float(found.get(score.name)))
        return sum((score.loss(feed, reference, found) for score in scores), torch.zeros(()))

    def _decoded(self, values: Values) -> Values:
        """Where box decoding was cut off, its result takes the place of the first value that it reads."""
        if self._tail is None or not self._tail.graph.inputs.keys() <= values.keys():
            return values
        return {**values, next(iter(self._tail.graph.inputs)): self._tail.decode(values)}


def _box_decoding(graph: Graph, feed: Values, values: Values, asked: Mapping[str, Choice]) -> Tail | None:
    """What was cut off the model, if it turns these values into boxes, and no other metric is asked for them."""
    tail = Tail.of(graph)
    if tail is None or not tail.graph.inputs.keys() <= values.keys():
        return None
    first, *others = tail.graph.inputs
    if first in asked:
        return tail if asked[first][0] == "boxes" else None
    if not asked.keys().isdisjoint(others):
        return None
    (output,) = tail.graph.outputs
    metric, _ = choose_metrics(tail.graph, feed, {output: tail.decode(values)}).get(output, ("none", {}))
    return tail if metric == "boxes" else None


def asked_metrics(recipe: Recipe, names: Iterable[str], registry: Registry) -> dict[str, Choice]:
    """The metrics that the recipe gives to some of these values. Each pattern must match, and each metric exist."""
    asked: dict[str, Choice] = {}
    for pattern, text in recipe.judge.items():
        registry.build(MetricEntry, text)
        matching = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matching:
            raise InputError(f'the pattern "{pattern}" matches no output{suggest(pattern.strip("*"), names)}')
        asked |= dict.fromkeys(matching, options.parse(text))
    return asked


def _on_host(values: Values, names: Iterable[str]) -> dict[str, Any]:
    tensors = {name: to_torch(values[name]) for name in names}
    return {name: value.detach().cpu() if isinstance(value, Tensor) else value for name, value in tensors.items()}


def _samples(feed: Values, reference: Any, found: Any, numbers: Sequence[int]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each sample's number and its two tensors. A sequence of tensors counts as the first sample's."""
    if isinstance(reference, list):
        yield from (
            (numbers[0], a.cpu(), b.cpu()) for a, b in zip(reference, found, strict=False) if isinstance(a, Tensor)
        )
    elif isinstance(reference, Tensor):
        expected, given = by_sample(feed, reference), by_sample(feed, found)
        if len(expected) != len(given):  # such as the boxes that are left after suppression
            expected, given = [reference], [found]
        yield from zip(numbers, expected, given, strict=False)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return float(f"{number:.4g}") if math.isfinite(number) else None
