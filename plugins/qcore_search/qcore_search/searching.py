"""The search: rank with estimates, bisect with measurements, confirm on the file that the recipe gives."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import qcore
from qcore.accuracy import FormatSearch, fallback_formats
from qcore.errors import suggest
from qcore.execute import full_precision
from qcore.quant import Rule
from qcore_search.bounds import BoundNotMet, Measure, Measurement, UserMetric, by_requirements, by_user_metric
from qcore_search.exported import exported
from qcore_search.sizes import fit_size, parse_size, reason
from qcore_search.variants import Variants

log = logging.getLogger(__name__)

_RANKING_SAMPLES, _CONFIRMING_SAMPLES = 32, 128
_OBJECTIVES = ("time", "size")
#: The most choices that are measured once one has passed, and the headroom in dB that is not worth another.
_TRIALS, _SLACK = 7, 0.2
#: The share of a noisy layer's noise that scaling its channels must remove.
_LEAST_GAIN = 0.3
_NOTABLY_SLOWER = 0.95


@full_precision()
def search(
    model: Any,
    data: Any,
    *,
    min_sqnr: float | None = None,
    metric: UserMetric | None = None,
    max_drop: float | None = None,
    max_size: str | float | None = None,
    ending: str = ".onnx",
    minimize: str = "time",
    formats: Iterable[str] | None = None,
    **settings: Any,
) -> qcore.Result:
    """The fastest model, or with `minimize="size"` the smallest, that meets a bound; else raise `BoundNotMet`.

    The bound is `min_sqnr` in dB for every output; the tolerances of the metrics in `judge`; or `max_drop` from the
    float model's `metric`, which is given a callable from a feed to `{name: tensor}` and returns a number, higher being
    better. With `max_size`, in bytes or as "91.7MB", it is the most accurate model whose file with that
    `ending` has at most that size. `formats` names those that layers may be moved to. The other keywords are those of
    `qcore.quantize`. The result's `recipe` reproduces it.

    A feed is a dict of arrays or tensors, a tuple of them, or a model's only input, and the callable runs the exported
    file. The search's account is in `report["details"]["search"]`.
    """
    bounds = sum(bound is not None for bound in (min_sqnr, metric, max_size))
    if bounds > 1 or not (bounds or settings.get("judge")) or (metric is None) != (max_drop is None):
        raise qcore.InputError("give one bound: --min-sqnr, --judge, --max-size, or --metric together with --max-drop")
    _check_values(max_drop if min_sqnr is None else min_sqnr, metric, minimize)
    most = None if max_size is None else parse_size(max_size)
    loaded = qcore.start(model, data, min_sqnr=min_sqnr, **settings)
    steps = fallback_formats(loaded.target, formats, narrower=minimize == "size" or most is not None)
    by_outputs = metric is None and most is None
    ranking, confirming = _split(loaded, needs_rest=by_outputs)
    recipe = _starting_recipe(loaded.recipe, by_outputs=by_outputs, by_task=by_outputs and min_sqnr is None)
    variants = Variants(loaded, recipe)
    if most is not None:
        variants, found = _ranked(loaded, variants, steps, ranking, "bytes")
        return _within_size(variants, found, most, ending, ranking.size)
    if by_outputs and not variants.job.judged():
        raise qcore.InputError("the model has no float output to take an SQNR of; give a metric instead")
    values = variants.job.evaluator.requirements().requirements if by_outputs else {}
    with exported(variants.reference, values) as float_model:
        if metric is not None:
            measure = by_user_metric(metric, float(max_drop or 0), float_model)
        else:
            measure = by_requirements(variants.job, float_model, confirming)
        record = _Record(measure, minimize, ranking.size, 0 if metric else confirming.size)
        if minimize == "time" and record.measure(variants.exact([]), {}).met:
            return record.conclude()
        return _climb(*_ranked(loaded, variants, steps, ranking, minimize), record)


def _ranked(
    loaded: qcore.Job, variants: Variants, steps: dict[str, Rule], samples: qcore.Samples, objective: str
) -> tuple[Variants, FormatSearch]:
    found = variants.search(steps, samples, objective)
    if recipe := _settle_scaling(variants.job, found.noisy_inputs()):
        variants = Variants(loaded, recipe)
        found = variants.search(steps, samples, objective)
    return variants, found


def _layer_changes(job: qcore.Job, changes: Mapping[str, str]) -> dict[str, str]:
    return {layer.name: changes[layer.name] for layer in job.layers() if layer.name in changes}


def _within_size(variants: Variants, found: FormatSearch, most: int, ending: str, ranked: int) -> qcore.Result:
    about = {"minimize": "error", "measure": "size", "bound": most, "ranking_samples": ranked}
    try:
        result, changes, size = fit_size(variants, found, most, ending)
    except BoundNotMet as miss:
        _details(miss.result)["search"] = about | {"met": False, "figure": miss.best}
        raise
    changed = _layer_changes(variants.job, changes)
    if (speed := found.speed(result.config)) < _NOTABLY_SLOWER:
        assert result.job is not None
        result.job.notes.append(f"By its types, this mix should run at {speed:.2f} of the speed of {result.backend}.")
    _details(result)["search"] = about | {"met": True, "figure": size, "changed": changed}
    return result


def _climb(variants: Variants, found: FormatSearch, record: _Record) -> qcore.Result:
    tried: list[tuple[float, Any]] = []

    def measure(choice: Any, *, exact: bool = False) -> float:
        rules = found.rules(choice, reason)
        result = variants.exact(rules) if exact else variants.quick(found, rules)
        measurement = record.measure(result, _layer_changes(variants.job, found.changes(choice)))
        tried.append((measurement.figure, choice))
        return measurement.headroom

    start = found.cheapest()
    choice = found.climb(start, measure(start), measure, trials=_TRIALS, slack=_SLACK)
    # A run from the start can differ a little from a quick one, and it is the one that the user gets.
    if choice is None or not found.climb(choice, measure(choice, exact=True), partial(measure, exact=True), trials=0):
        _, closest = max(tried, key=lambda trial: trial[0])
        measure(closest, exact=True)
    return record.conclude()


class _Record:
    """The measurements so far, and the account of them that goes into the result."""

    _last_result: qcore.Result

    def __init__(self, measure: Measure, minimize: str, ranked: int, confirmed: int) -> None:
        self._measure, self._confirmed = measure, confirmed
        self._about = {"minimize": minimize, "ranking_samples": ranked, "confirming_samples": confirmed}
        self._trials: list[tuple[Measurement, Mapping[str, str]]] = []

    def measure(self, result: qcore.Result, changed: Mapping[str, str]) -> Measurement:
        self._last_result, measurement = result, self._measure(result)
        log.info("%d layers changed: %s %.5g%s", len(changed), measurement.name, measurement.figure, measurement.unit)
        self._trials.append((measurement, changed))
        return measurement

    def conclude(self) -> qcore.Result:
        """Give the result that was measured last its account, and return it if it meets the bound."""
        result, (last, changed) = self._last_result, self._trials[-1]
        trials = [{"changed": len(names), "figure": _finite(m.figure), "met": m.met} for m, names in self._trials]
        _details(result)["search"] = self._about | {
            "met": last.met,
            "measure": last.name,
            "bound": last.least,
            "figure": _finite(last.figure),
            "simulated": last.simulated,
            "changed": dict(changed),
            "trials": trials,
        }
        figure, least = (f"{number:.{4 if last.unit else 6}g}{last.unit}" for number in (last.figure, last.least))
        if not last.met:
            close = ", too close to hold on other samples" if last.figure >= last.least else ""
            message = f"the bound of {least} cannot be met: the best {last.name} reached is {figure}{close}"
            raise BoundNotMet(message, result, last.figure)
        where = "in simulation" if last.simulated else "on the file"
        samples = f" with {self._confirmed} samples" if self._confirmed else ""
        assert result.job is not None
        result.job.notes.append(f"Chosen {where}{samples}: {last.name} {figure}, for a bound of {least}.")
        return result


def _details(result: qcore.Result) -> dict[str, Any]:
    assert result.job is not None
    return result.job.details


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _check_values(bound: object, metric: object, minimize: str) -> None:
    if metric is not None and not callable(metric):
        raise qcore.InputError(f"the metric must be a function, not a {type(metric).__name__}")
    if bound is not None and not (isinstance(bound, Real) and math.isfinite(bound)):
        raise qcore.InputError(f"the bound must be a finite number, not {bound!r}")
    if minimize not in _OBJECTIVES:
        raise qcore.InputError(f'"{minimize}" cannot be minimized{suggest(str(minimize), _OBJECTIVES)}')


def _starting_recipe(recipe: qcore.Recipe, *, by_outputs: bool, by_task: bool) -> qcore.Recipe:
    """The search takes the place of the recipe's own `step-back`. Another bound takes that of the usual limits."""
    activations = recipe.activations
    if not (recipe.weights.quantize and activations.kind in (None, "int") and activations.bits in (None, 8)):
        raise qcore.InputError(
            f'the search cannot start from the recipe "{recipe.name}": it needs quantized weights, and 8-bit integer '
            "or float activations, as int8 has"
        )
    about = f"{recipe.name}, with formats chosen by qcore search"
    recipe = replace(recipe.with_pass("step-back", None), description=about)
    return replace(recipe, by_task=recipe.by_task or by_task, lossy=recipe.lossy or not by_outputs)


def _split(job: qcore.Job, needs_rest: bool) -> tuple[qcore.Samples, qcore.Samples]:
    """Samples to rank with, and others to confirm on."""
    samples = job.samples
    if len(samples) == 1 and samples.size > 1:
        samples = qcore.read_samples(samples, job.graph, batch_size=(samples.size + 1) // 2)
    ranking, rest = samples.split(min(_RANKING_SAMPLES, samples.size // 2))
    if needs_rest and not rest:
        raise qcore.InputError("the search needs at least two batches of samples: one to rank with, one to confirm on")
    return ranking, rest.subset(_CONFIRMING_SAMPLES) if rest else rest


def _settle_scaling(job: qcore.Job, noisy: list[str]) -> qcore.Recipe | None:
    """Name the layers that `scale-channels` acts on, which it would otherwise pick by the formats being searched.

    Scaling costs less than any change of format. So where more layers may gain from it, return a recipe to start again.
    """
    if "scale-channels" not in job.recipe.passes or job.recipe.passes["scale-channels"].get("layers"):
        return None
    scaled = job.details.get("scale-channels", [])
    if more := [name for name in noisy if name not in scaled]:
        return job.recipe.with_pass("scale-channels", {"layers": [*scaled, *more], "min_gain": _LEAST_GAIN})
    job.recipe = job.recipe.with_pass("scale-channels", {"layers": list(scaled)} if scaled else None)
    return None
