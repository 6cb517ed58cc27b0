"""What the user demands of a model, and measuring an exported one against it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import qcore
from qcore.execute import Store
from qcore_search.exported import Exported, exported

Metric = Callable[[Callable[[Any], dict[str, Any]]], Any]

#: The most dB that are kept in hand because samples differ.
_LARGEST_MARGIN = 1.0


class BoundNotMet(Exception):
    """No choice of formats meets the bound. `result` is the model that came closest, and `best` its figure."""

    def __init__(self, message: str, result: qcore.Result, best: float) -> None:
        super().__init__(message)
        self.result, self.best = result, best


@dataclass(frozen=True)
class Measurement:
    figure: float
    #: By how many dB the noise could grow; infinite, of either sign, where only a pass or a failure can be told.
    headroom: float
    #: What goes into a report about each output.
    outputs: Sequence[Mapping[str, Any]] = ()
    simulated: bool = False

    @property
    def met(self) -> bool:
        return self.headroom >= 0


class Bound:
    """A least figure. A subclass says how the figure is measured."""

    name = unit = ""

    def __init__(self, least: float, values: Sequence[str] = ()) -> None:
        self.least, self._values = least, values
        self._known: dict[tuple[str, ...], Measurement] = {}

    def measure(self, result: qcore.Result) -> Measurement:
        with exported(result, self._values) as model:
            if model.digest not in self._known:
                self._known[model.digest] = replace(self._run(model), simulated=model.simulated)
            return self._known[model.digest]

    def _run(self, model: Exported) -> Measurement:
        raise NotImplementedError


class JudgedBound(Bound):
    """The recipe's demands on the outputs. The float model's values are computed once, and wait in `store`.

    The figure is the least SQNR under a floor on that, and else the headroom.
    """

    unit = " dB"

    def __init__(self, job: qcore.Job, reference: qcore.Result, samples: qcore.Samples, store: Store) -> None:
        if not job.judged():
            raise qcore.InputError("the model has no float output to take an SQNR of; give a metric instead")
        self._by_sqnr = not job.recipe.by_task
        self.name = "SQNR" if self._by_sqnr else "headroom"
        self._evaluator, self._empty = job.judge, job.judge.requirements()
        super().__init__((job.recipe.min_sqnr or 0) if self._by_sqnr else 0, list(self._empty.requirements))
        self._samples, self._store = samples, store
        with exported(reference, self._values) as model:
            for index, outputs in enumerate(map(model, samples)):
                store.update({(index, name): outputs[name] for name in self._values})

    def _run(self, model: Exported) -> Measurement:
        stored = ({name: self._store[index, name] for name in self._values} for index in range(len(self._samples)))
        card = self._evaluator.measure(model, lambda feed: next(stored), self._samples, copy.deepcopy(self._empty))
        ratios = [item.sqnr.worst for item in card.requirements.values() if item.least_sqnr is not None]
        figure = min(ratios) if self._by_sqnr and ratios else card.headroom(0)
        return Measurement(figure, card.headroom(_LARGEST_MARGIN), card.rows())


class MetricBound(Bound):
    """A largest drop of the user's metric from the float model's."""

    name = "metric"

    def __init__(self, metric: Metric, max_drop: float, reference: qcore.Result) -> None:
        self._metric = metric
        with exported(reference) as model:
            baseline = self._score(model)
        if not math.isfinite(baseline):
            raise qcore.InputError("the metric of the float model is not a finite number")
        super().__init__(baseline - max_drop)

    def _run(self, model: Exported) -> Measurement:
        figure = self._score(model)
        # The slack keeps a drop of exactly the allowed size from failing on a rounding error.
        return Measurement(figure, math.inf if figure + 1e-12 * abs(figure) >= self.least else -math.inf)

    def _score(self, model: Exported) -> float:
        try:
            value = self._metric(model)
        except Exception as error:
            raise qcore.InputError(f"the metric failed with {type(error).__name__}: {error}") from error
        try:
            figure = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise qcore.InputError(f"the metric must return one number, not a {type(value).__name__}") from None
        return -math.inf if math.isnan(figure) else figure
