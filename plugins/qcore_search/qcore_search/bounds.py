"""What the user demands of a model, and measuring an exported one against it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import qcore
from qcore_search.exported import Exported, exported

UserMetric = Callable[[Callable[[Any], dict[str, Any]]], Any]

#: The most dB that are kept in hand because samples differ.
_LARGEST_MARGIN = 1.0


class BoundNotMet(Exception):
    """No choice of formats meets the bound. `result` is the model that came closest, and `best` its figure."""

    def __init__(self, message: str, result: qcore.Result, best: float) -> None:
        super().__init__(message)
        self.result, self.best = result, best


@dataclass(frozen=True)
class Measurement:
    """One file's figure, beside the least that the user accepts."""

    name: str
    unit: str
    figure: float
    least: float
    #: By how many dB the noise could grow; infinite, of either sign, where only a pass or a failure can be told.
    headroom: float
    simulated: bool

    @property
    def met(self) -> bool:
        return self.headroom >= 0


Measure = Callable[[qcore.Result], Measurement]


def by_requirements(job: qcore.Job, float_model: Exported, samples: qcore.Samples) -> Measure:
    """Against what the recipe requires of the outputs.

    The figure is the least SQNR under a floor on that, and else the headroom.
    """
    required = job.evaluator.requirements()
    values = list(required.requirements)

    def measure(model: Exported) -> Measurement:
        evaluation = job.evaluator.measure(model, float_model, model.accepted(samples), copy.deepcopy(required))
        without_margin = evaluation.headroom(0)
        # The verdict is taken on the untouched samples, which are fewer, and so differ more.
        widening = math.sqrt(1 + samples.size / job.untouched.size) if job.untouched else 1.0
        headroom = without_margin - min((without_margin - evaluation.headroom()) * widening, _LARGEST_MARGIN)
        if job.recipe.by_task:
            return Measurement("headroom", " dB", without_margin, 0, headroom, model.simulated)
        ratios = [item.sqnr.worst for item in evaluation.requirements.values() if item.least_sqnr is not None]
        figure, least = min(ratios, default=without_margin), job.recipe.min_sqnr or 0
        return Measurement("SQNR", " dB", figure, least, headroom, model.simulated)

    return _once_for_each_file(measure, values)


def by_user_metric(metric: UserMetric, max_drop: float, float_model: Exported) -> Measure:
    """Against a largest drop of the user's metric from the float model's."""
    baseline = _call(metric, float_model)
    if not math.isfinite(baseline):
        raise qcore.InputError("the metric of the float model is not a finite number")
    least = baseline - max_drop

    def measure(model: Exported) -> Measurement:
        figure = _call(metric, model)
        # The slack keeps a drop of exactly the allowed size from failing on a rounding error.
        headroom = math.inf if figure + 1e-12 * abs(figure) >= least else -math.inf
        return Measurement("metric", "", figure, least, headroom, model.simulated)

    return _once_for_each_file(measure)


def _once_for_each_file(measure: Callable[[Exported], Measurement], values: Sequence[str] = ()) -> Measure:
    known: dict[tuple[str, ...], Measurement] = {}

    def export_and_measure(result: qcore.Result) -> Measurement:
        with exported(result, values) as model:
            if model.digest not in known:
                known[model.digest] = measure(model)
            return known[model.digest]

    return export_and_measure


def _call(metric: UserMetric, model: Exported) -> float:
    try:
        value = metric(model)
    except Exception as error:
        raise qcore.InputError(f"the metric failed with {type(error).__name__}: {error}") from error
    try:
        figure = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise qcore.InputError(f"the metric must return one number, not a {type(value).__name__}") from None
    return -math.inf if math.isnan(figure) else figure
