"""What is required of one value of a quantized model, and how near it comes to that."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcore.execute.padding import by_sample
from qcore.pipeline.metric import Metric, Values
from qcore.pipeline.sqnr import Sqnr, decibels

#: Other samples differ from these. So a figure must clear its floor by two standard errors, or by this many dB.
LARGEST_MARGIN = 2.5
#: The floor in dB that weighs outputs against each other where none is set.
_NOMINAL_FLOOR = 20.0
#: Only its name tells a matrix of features from one of scores.
_NOT_SCORES = re.compile("embed|hidden|pool|feat|box|state", re.IGNORECASE)


def allowed_noise(floor: float | None) -> float:
    """The share of noise that just meets a floor in dB."""
    return 10 ** (-(_NOMINAL_FLOOR if floor is None else floor) / 10)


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
    #: Whether the metric, once it says enough, takes the floor's place.
    replaces_floor: bool = False
    #: False for a value that is only shown.
    judged: bool = True
    #: Computes, from all the values, what is judged in this one's place.
    decode: Callable[[Values], Tensor] | None = None

    @property
    def has_task(self) -> bool:
        return self.metric is not self.sqnr and self.metric.judges

    @property
    def least_sqnr(self) -> float | None:
        """The floor on SQNR, if one holds."""
        replaced = self.replaces_floor and self.binding and self.metric.suffices
        return None if replaced or not self.sqnr.is_float else self.floor

    @property
    def by_task(self) -> bool:
        """Whether the task's metric speaks for the value, and not its SQNR."""
        return self.has_task and self.least_sqnr is None

    def add(self, feed: Values, reference: Values, found: Values, samples: Sequence[int]) -> None:
        reference, found = self._decoded(reference), self._decoded(found)
        for number, expected, given in self._samples(feed, reference[self.name], found[self.name], samples):
            self.sqnr.add(number, expected, given)
        if not self.has_task:
            return
        before, after = self.metric.read(reference, self.name), self.metric.read(found, self.name)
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
        if self.has_task:
            self.metric.merge(other.metric)

    def headroom(self, margin: float = LARGEST_MARGIN) -> float:
        """By how many dB the noise could grow before it fails, keeping at most `margin` in hand."""
        sqnr, metric, rooms = self.sqnr, self.metric, [math.inf]
        if (floor := self.least_sqnr) is not None:
            rooms.append(sqnr.worst - min(2 * sqnr.uncertainty_db, margin) - floor)
            rooms.append(sqnr.typical - floor)
        if self.binding and self.has_task and (metric.suffices or self.floor is None or metric.power == 1):
            room = metric.power * decibels(metric.tolerance, metric.mean)
            doubt = metric.power * decibels(metric.mean + 2 * metric.uncertainty, metric.mean) if metric.mean else 0
            rooms.append(room - min(max(doubt, 0), margin))
        return min(rooms)

    def failure(self) -> str | None:
        """How it fails on these samples, in words."""
        if self.headroom(0) >= 0:
            return None
        sqnr, metric, floor = self.sqnr, self.metric, self.least_sqnr
        for subject, ratio in (
            (f'"{self.name}"', sqnr.overall),
            (f'a small-valued part of "{self.name}"', sqnr.worst),
            (f'the typical sample of "{self.name}"', sqnr.typical),
        ):
            if floor is not None and ratio < floor:
                return f"{subject} has {ratio:.1f} dB, below the floor of {floor:g} dB"
        return f'"{self.name}" has {self._task_figure()}, past the limit of {metric.show(metric.tolerance)}'

    def brief(self) -> str:
        """The figure that it is judged by."""
        return self._task_figure() if self.by_task else f"{min(self.sqnr.worst, self.sqnr.typical):.1f} dB"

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
        """Its entry in `--json`, with the line of the summary as "text"."""
        sqnr, metric = self.sqnr, self.metric
        if not sqnr.is_float:
            text = f"{sqnr.agreement:.1%} equal to float"
            return {"name": self.name, "agreement": round(sqnr.agreement, 4), "text": text}
        row = {"name": self.name, "sqnr_db": round(sqnr.overall, 2), "worst_part_db": round(sqnr.worst, 2)}
        text = sqnr.describe()
        if self.has_task:
            row |= {"error": _finite(metric.mean), "tolerance": metric.tolerance, **metric.figures()}
            text = metric.describe() if self.by_task else f"{metric.describe()}; {text}"
        elif metric is sqnr and sqnr.top1_agreement is not None and not _NOT_SCORES.search(self.name):
            row["top1_agreement"] = round(sqnr.top1_agreement, 4)
            text += f", top-1 agreement {row['top1_agreement']:.1%}"
        shown = metric if self.has_task else sqnr
        errors = shown.errors
        if len(errors) > 1 and any(errors.values()):
            worst, typical = max(errors, key=errors.__getitem__), statistics.median(errors.values())
            row |= {"typical_error": _finite(typical), "worst_error": _finite(errors[worst]), "worst_sample": worst}
            text += f". Typical sample {shown.show(typical)}, worst {shown.show(errors[worst])} (sample {worst})"
        return row | {"metric": self.metric_name, "text": text}


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return float(f"{number:.4g}") if math.isfinite(number) else None
