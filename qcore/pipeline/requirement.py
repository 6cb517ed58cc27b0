"""What is required of one value of a quantized model, and how near it comes to that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcore.execute.padding import by_sample
from qcore.pipeline.metric import Metric, Values
from qcore.pipeline.rows import make_row
from qcore.pipeline.sqnr import Sqnr, decibels

#: Other samples differ from these. So a figure must clear its floor by two standard errors, or by this many dB.
LARGEST_MARGIN = 2.5
#: The floor in dB that weighs outputs against each other where none is set.
_NOMINAL_FLOOR = 20.0
#: Fewer samples than this give no standard error, however long they are.
FEWEST_CHECKED = 8
#: As shares of the error of an output that knows nothing: the most that a default limit allows, and where ruin begins.
_MOST_OF_CHANCE, _RUIN = 1 / 3, 0.6
#: Fewer changed labels than this may all be close calls.
_FEWEST_MISSES = 4
#: A miss by this many dB beyond its doubt is clear, however few the samples.
_CLEAR_MISS = 10.0
#: A value whose cosine with the float one is below this is negated, whatever its metric makes of that.
_NEGATED = -0.5
_SUBJECTS = {
    "whole": "",
    "varying": "what varies between the samples in ",
    "small": "a small-valued part of ",
    "typical": "the typical sample of ",
}


def allowed_noise(floor: float | None) -> float:
    """The share of noise that just meets a floor in dB."""
    return 10 ** (-(_NOMINAL_FLOOR if floor is None else floor) / 10)


class _Room(NamedTuple):
    """How far one figure is inside its limit."""

    decibels: float
    #: Two standard errors of that.
    doubt: float
    #: Whether the user has set the limit.
    asked: bool


@dataclass
class Requirement:
    """A floor on one value's SQNR, the tolerance of its task's metric, or both; with the figures so far."""

    name: str
    #: The name that its metric is registered by.
    metric_name: str
    #: Its task's metric. Where it has no task, that is `sqnr` itself.
    metric: Metric
    sqnr: Sqnr
    #: Whether the model has a batch axis.
    batched: bool
    #: The least SQNR in dB.
    floor: float | None = None
    #: Whether the metric's tolerance must hold.
    binding: bool = False
    #: Whether the metric was asked for, or the graph leaves no doubt of it.
    certain: bool = False
    #: Whether a certain metric, once it says enough, takes the floor's place.
    replaces_floor: bool = False
    #: Whether the user has set the floor, and the metric's tolerance.
    floor_asked: bool = False
    tolerance_asked: bool = False
    #: False for a value that is only shown.
    required: bool = True
    #: Computes, from all the values, what is judged in this one's place.
    decode: Callable[[Values], Tensor] | None = None
    #: That of the output whose metric reads this one too.
    part_of: Requirement | None = None
    #: The length of the stream that it was also measured over, and whether these figures are the stream's.
    stream_steps: int = 0
    streamed: bool = False
    #: By what factor the standard errors are too small, where the samples that were added repeat a few.
    repetition: float = 1.0
    #: A sample's shape in the float model and in the other one, if they have differed.
    other_shapes: tuple[list[int], list[int]] | None = None

    @property
    def has_task(self) -> bool:
        return self.metric is not self.sqnr and self.metric.judges

    @property
    def _metric_tells(self) -> bool:
        return self.has_task and self.certain and self.metric.suffices

    @property
    def _floor_replaced(self) -> bool:
        return self.replaces_floor and self.binding and self._metric_tells and not self.metric.caveat

    @property
    def judged(self) -> bool:
        """Whether it can fail."""
        return self.required and not (self.part_of and self.part_of._floor_replaced)

    @property
    def least_sqnr(self) -> float | None:
        """The floor on SQNR, if one holds."""
        holds = self.judged and self.sqnr.is_float and not self._floor_replaced
        return self.floor if holds else None

    @property
    def limit(self) -> float | None:
        """The largest mean error of the task's metric, if one holds."""
        metric = self.metric
        holds = self.tolerance_asked or metric.suffices or self.floor is None or metric.power == 1
        if not (self.binding and self.has_task and holds):
            return None
        if self.tolerance_asked or not self._metric_tells:
            return metric.tolerance
        return min(metric.tolerance, metric.chance * _MOST_OF_CHANCE)

    @property
    def by_task(self) -> bool:
        """Whether the task's metric speaks for the value, and not its SQNR."""
        return self.has_task and self.least_sqnr is None

    def add(self, feed: Values, reference: Values, found: Values, samples: Sequence[int]) -> None:
        reference, found = self._decoded(reference), self._decoded(found)
        for number, expected, given in self._samples(feed, reference[self.name], found[self.name], samples):
            self.sqnr.add(number, expected, given)
            if expected.shape != given.shape:
                self.other_shapes = list(expected.shape), list(given.shape)
        if not self.has_task:
            return
        before, after = self.metric.read(reference, self.name), self.metric.read(found, self.name)
        self.metric.add_feed(feed, before, after)
        for number, expected, given in self._samples(feed, before, after, samples):
            try:
                self.metric.add(number, expected, given)
            except RuntimeError:
                if expected.shape == given.shape:
                    raise
                self.metric.errors[number] = math.inf

    def _samples(
        self, feed: Values, reference: Any, found: Any, numbers: Sequence[int]
    ) -> Iterable[tuple[int, Tensor, Tensor]]:
        """Each sample's number and its two tensors. A sequence of tensors counts as the first sample's."""
        if isinstance(reference, list):
            pairs = zip(reference, found, strict=False)
            return [(numbers[0], a.cpu(), b.cpu()) for a, b in pairs if isinstance(a, Tensor)]
        if not isinstance(reference, Tensor):
            return []
        expected, given = by_sample(feed, reference, self.batched), by_sample(feed, found, self.batched)
        if len(expected) != len(given):  # such as the boxes that are left after suppression
            expected, given = [reference], [found]
        return zip(numbers, expected, given, strict=False)

    def _decoded(self, values: Values) -> Values:
        return {**values, self.name: self.decode(values)} if self.decode else values

    def merge(self, other: Requirement) -> None:
        self.sqnr.merge(other.sqnr)
        self.other_shapes = self.other_shapes or other.other_shapes
        if self.has_task:
            self.metric.merge(other.metric)

    @property
    def sqnr_doubt(self) -> float:
        """Two standard errors of the SQNR, in dB."""
        return 2 * self.repetition * self.sqnr.uncertainty_db

    @property
    def error_doubt(self) -> float:
        """Two standard errors of the metric's mean."""
        return 2 * self.repetition * self.metric.uncertainty

    def _rooms(self) -> Iterator[_Room]:
        sqnr, metric = self.sqnr, self.metric
        if (floor := self.least_sqnr) is not None:
            yield _Room(sqnr.worst - floor, self.sqnr_doubt, self.floor_asked)
            yield _Room(sqnr.typical - floor, 0.0, self.floor_asked)
        if (limit := self.limit) is not None:
            doubt = metric.power * decibels(metric.mean + self.error_doubt, metric.mean) if metric.mean else 0
            yield _Room(metric.power * decibels(limit, metric.mean), max(doubt, 0), self.tolerance_asked)

    def headroom(self, margin: float = LARGEST_MARGIN) -> float:
        """By how many dB the noise could grow before it fails, keeping at most `margin` in hand."""
        margin *= self.repetition
        return min((room.decibels - min(room.doubt, margin) for room in self._rooms()), default=math.inf)

    def task_headroom(self) -> float:
        """As `headroom`, but where the usual floor only adds to the limit of a task, that of this limit alone.

        Doubt then counts for the model: it is below 0 only if the limit is clearly missed.
        """
        if self.limit is None or self.least_sqnr is None or self.floor_asked or self.ruined:
            return self.headroom()
        *_, of_task = self._rooms()
        return of_task.decibels + (0 if of_task.asked else min(of_task.doubt, LARGEST_MARGIN))

    @property
    def missed_asked_bound(self) -> bool:
        """Whether it misses a floor or a tolerance that the user has set."""
        return any(room.asked and room.decibels < 0 for room in self._rooms())

    @property
    def too_few(self) -> bool:
        """Whether other samples could well give the other answer: these are a handful, or a limit is within doubt."""
        rooms = list(self._rooms())
        if rooms and 0 < len(self.sqnr.errors) < FEWEST_CHECKED:
            return all(room.decibels > -room.doubt - _CLEAR_MISS for room in rooms)
        clearly_fails = self.ruined or any(room.decibels < -room.doubt for room in rooms)
        return not clearly_fails and any(room.decibels < room.doubt for room in rooms)

    @property
    def ruined(self) -> bool:
        """Whether it is of no use under any recipe: NaN, negated, a constant, or hardly better than one."""
        sqnr, metric = self.sqnr, self.metric
        if not self.judged:
            return False
        if not sqnr.is_float:
            return self._labels_miss(_RUIN)
        if sqnr.has_nan or sqnr.is_stuck or (sqnr.cosine or 0) < _NEGATED:
            return True
        if self._metric_tells:
            return metric.mean > metric.chance * _RUIN
        return sqnr.signal > 0 and sqnr.varying < decibels(1, _RUIN)

    def _labels_miss(self, share_of_chance: float) -> bool:
        """Whether more labels have changed than this share of those that the commonest label would get wrong."""
        sqnr = self.sqnr
        misses, chance = sqnr.count - sqnr.equal, sqnr.count - max(sqnr.labels.values(), default=0)
        return self.judged and min(misses, chance) >= _FEWEST_MISSES and misses > chance * share_of_chance

    def failure(self) -> str | None:
        """How it fails on these samples, in words."""
        reason = self._missed_limit()
        if self.ruined:
            reason = f"{reason}, and is unusable{self._ruin_limit()}" if reason else self._ruin()
        if reason and self.other_shapes:
            expected, given = self.other_shapes
            reason = f'"{self.name}" has the shape {given} for a sample, where the float model has {expected}'
        return f"over a stream of {self.stream_steps} steps, {reason}" if reason and self.streamed else reason

    def _missed_limit(self) -> str | None:
        sqnr, metric, floor, name = self.sqnr, self.metric, self.least_sqnr, f'"{self.name}"'
        if not sqnr.is_float and self._labels_miss(_MOST_OF_CHANCE):
            return f"{name} equals the float model's in only {sqnr.equal} of {sqnr.count}"
        if self.judged and (label := sqnr.vanished_label) is not None:
            return f"{name} keeps the label {label} in only {sqnr.kept[label]:,} of its {sqnr.labels[label]:,} places"
        if self.judged and sqnr.has_nan:
            return f"{name} has NaN or infinity where the float model has numbers"
        lowest, part = sqnr.lowest
        if floor is not None and lowest < floor:
            figure = f"{lowest:.1f}" if round(lowest, 1) < floor else f"{math.floor(lowest * 100) / 100:.2f}"
            return f"{_SUBJECTS[part]}{name} has {figure} dB, below the floor of {floor:g} dB"
        if (limit := self.limit) is not None and metric.mean > limit:
            return f"{name} has {self._task_figure()}, past the limit of {metric.show(limit)}"
        return None

    def _ruin_limit(self) -> str:
        """Where ruin begins, if it is the task's metric that shows it."""
        if not (self._metric_tells and self.metric.mean > (limit := self.metric.chance * _RUIN)):
            return ""
        return f": past {self.metric.show(limit)} it is hardly better than a constant"

    def _ruin(self) -> str:
        if self.sqnr.is_stuck:
            return f'"{self.name}" is the same for every sample'
        if (self.sqnr.cosine or 0) < _NEGATED:
            return f'"{self.name}" has the opposite sign of the float model\'s'
        figure = self._task_figure() if self._metric_tells else f"{self.sqnr.varying:.1f} dB"
        return f'"{self.name}" has {figure}, which is hardly better than a constant'

    def brief(self) -> str:
        """The figure that it is judged by."""
        return self._task_figure() if self.by_task else f"{self.sqnr.lowest[0]:.1f} dB"

    def _task_figure(self) -> str:
        return f"{self.metric.title} {self.metric.show(self.metric.mean)}"

    def noise(self, unit: float) -> float:
        """Its share of noise. A task's metric counts as `unit` when it is just at its tolerance."""
        if self.by_task:
            return float(unit * (self.metric.mean / self.metric.tolerance) ** self.metric.power)
        return 10 ** (-self.sqnr.worst / 10)

    @property
    def uncertainty_db(self) -> float:
        """The standard error of `noise`."""
        metric = self.metric
        if not self.by_task:
            return self.sqnr.uncertainty_db
        return 10 * metric.power * math.log10(1 + metric.uncertainty / metric.mean) if metric.mean else 0.0

    def residuals(self, feed: Values, reference: Values, found: Values) -> list[Tensor]:
        """For each sample, differences whose squares sum to about 1 where the requirement is just met."""
        if not self.judged:
            return []
        pairs = self._judged_pairs(feed, reference, found)
        if self.by_task:
            return [self.metric.residuals(*pair) / self.metric.tolerance**0.5 for pair in pairs]
        allowed = allowed_noise(self.floor) / max(len(self.sqnr.errors), 1)
        return [((b - a) * (self.sqnr.importance(a) / allowed).sqrt()).nan_to_num(0, 0, 0) for a, b in pairs]

    def loss(self, feed: Values, reference: Values, found: Values) -> Tensor:
        if self.judged and self.by_task:
            pairs = self._judged_pairs(feed, reference, found)
            losses = [self.metric.loss(*pair) / self.metric.tolerance for pair in pairs]
        else:
            losses = [residuals.square().sum() for residuals in self.residuals(feed, reference, found)]
        return torch.stack(losses).mean() if losses else torch.zeros(())

    def _judged_pairs(self, feed: Values, reference: Values, found: Values) -> Iterator[tuple[Tensor, Tensor]]:
        metric = self.metric if self.by_task else self.sqnr
        expected, given = (metric.read(self._decoded(side), self.name) for side in (reference, found))
        return zip(by_sample(feed, expected, self.batched), by_sample(feed, given, self.batched), strict=True)

    def row(self) -> dict[str, Any]:
        """Its entry in `--json`, with the line of the summary as "text", and more words as "detail"."""
        return make_row(self)
