"""What an analysis comes to, and the flag to try next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from typing import Any

import qcore
from qcore.accuracy import Requirement
from qcore.quant import Format, Rule
from qcore_analyze.errors.sweeps import Measures

#: The floor of a recipe that states none.
_FLOOR = 20.0
#: To keep a layer in float is worth suggesting from this gain in dB, and for at most this many operations.
_WORTHWHILE, _MOST_NAMES = 1.0, 4
_FLOAT = Format(quantize=False)


def verdict(
    job: qcore.Job, loaded: qcore.Graph, measured: Mapping[str, Measures], table: list[dict[str, Any]]
) -> dict[str, Any]:
    """On the final model, in the evaluator's words. A flag's names are looked up in `loaded`."""
    floor = _FLOOR if job.recipe.min_sqnr is None else job.recipe.min_sqnr
    found: dict[str, Any] = {"passed": True, "sqnr_db": None, "floor_db": floor, "flags": None, "advice": None}
    if (weakest := job.evaluator.evaluate().weakest()) is None:
        return found | {"headline": "The model has no float output to judge it by.", "findings": []}
    sqnr, failure = weakest.sqnr.worst, weakest.failure()
    by_task = weakest.by_task and weakest.binding
    found |= {"passed": failure is None and (by_task or sqnr >= floor), "sqnr_db": round(sqnr, 2)}
    if not job.config.quantizers():
        headline = "Nothing is quantized, so no accuracy is lost."
    elif failure:
        headline = f"{failure[0].upper()}{failure[1:]}."
    elif by_task:
        limit = weakest.metric.show(weakest.metric.tolerance)
        headline = f'"{weakest.name}" has {weakest.brief()}, within the limit of {limit}.'
    else:
        side = "above" if found["passed"] else "below"
        headline = f'"{weakest.name}" has {weakest.brief()}, {side} the floor of {floor:g} dB.'

    findings = []
    if stepped := [row["name"] for row in table if row["stepped_back"]]:
        count = "one layer" if len(stepped) == 1 else f"{len(stepped)} layers"
        findings.append(f'The recipe stepped back {count}, of which "{stepped[0]}" would have done most harm.')
    row = next((row for row in table if row["share"] and not row["stepped_back"]), None)
    if row:
        worst, lead = measured[row["name"]], "Of the rest, " if stepped else ""
        findings.append(f'{lead}"{row["name"]}" adds {row["share"]:.1%} of the noise, {_cause(worst)}.')
        stricter = _lower_tolerance(weakest) if by_task else f"--min-sqnr {math.ceil(max(sqnr + 3, floor))}"
        found |= _keeping(job, loaded, measured, worst) or _stepping_back(job, stricter, found["passed"])
    return found | {"headline": headline, "findings": findings}


def _cause(measures: Measures) -> str:
    site, values = measures.site, measures.values
    if 2 * sum(measures.effects[port] for port in site.weight_ports) > measures.effect:
        return "mostly through its weights"
    cause = "mostly through its activations"
    if values.clipped > 1e-3:
        return f"{cause}, of which {values.clipped:.1%} are clipped"
    return f"{cause}: one channel is {values.spread:.0f} times the median" if (values.spread or 0) >= 8 else cause


def _keeping(
    job: qcore.Job, loaded: qcore.Graph, measured: Mapping[str, Measures], worst: Measures
) -> dict[str, str] | None:
    """Keep the worst layer in float: alone, or with the neighbours that would hold on to its grids."""
    graph, shared = job.graph, job.config.quantizers()
    quantizers = [*worst.site.inputs.values(), *filter(None, [worst.site.output])]
    touching = {port.operation for quantizer in quantizers for port in shared[quantizer]}
    own = worst.site.operation.name
    neighbours = [name for name, other in measured.items() if touching & {name, other.site.tail.name} and name != own]
    effects = {port: noise for measures in measured.values() for port, noise in measures.effects.items()}
    best, found = _WORTHWHILE, None
    for names in ([own], [own, *neighbours]):
        labels = [label for name in names if (label := _label(loaded, graph[name]))]
        if not len(labels) == len(names) <= _MOST_NAMES:
            continue
        plan = job.plan(Rule(tuple(names), weights=_FLOAT, activations=_FLOAT))
        rounded = {port.value(graph) for port, _ in plan.items()}
        left = sum(noise for port, noise in effects.items() if port.value(graph) in rounded) / sum(effects.values())
        if (gain := -10 * math.log10(max(left, 1e-6))) >= best:
            flags = " ".join(map(_keep_float_flag, labels))
            best, found = gain + _WORTHWHILE, {"flags": flags, "advice": f"It should gain about {gain:.0f} dB."}
    return found


def _keep_float_flag(name: str) -> str:
    separator = "=" if name.startswith("-") else " "  # or it would be taken for a flag
    return f"--keep-float{separator}{shlex.quote(name)}"


def _label(loaded: qcore.Graph, operation: qcore.Operation) -> str | None:
    """A name for `--keep-float`, which must also be in the model before any rewrite."""
    weights = (name for name in operation.inputs if name in loaded.constants and loaded.constants[name].ndim > 1)
    return operation.name if operation.name in loaded else next(weights, None)


def _lower_tolerance(requirement: Requirement) -> str:
    """The flag that asks for half the error."""
    tolerance = min(requirement.metric.mean / 2, requirement.metric.tolerance)
    return f"--judge {shlex.quote(f'{requirement.name}={requirement.metric_name}:tolerance={tolerance:.2g}')}"


def _stepping_back(job: qcore.Job, stricter: str, passed: bool) -> dict[str, str]:
    """Where no one layer is to blame, have `step-back` choose several, unless it has tried that and failed."""
    if job.recipe.weights.pinned or job.recipe.activations.pinned:
        advice = "No one layer is to blame, and this recipe pins its formats. int8 steps back the layers that it must."
        return {"flags": f"--recipe int8 {stricter}", "advice": advice}
    advice = "No one layer is to blame. This steps back the few that remove most noise for least time."
    if "step-back" not in job.recipe.passes:
        return {"flags": f"--pass step-back {stricter}", "advice": advice}
    return {"flags": stricter, "advice": advice} if passed else {}
