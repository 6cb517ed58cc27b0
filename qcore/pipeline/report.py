"""What a run did and what was measured, as JSON data."""

from __future__ import annotations

from typing import Any

from qcore.execute.operators import find_weights
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.pipeline.proof import Proof
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig

#: The keys of a report on a model that was not measured.
UNMEASURED: dict[str, Any] = {
    "verdict": None,
    "measured_on": None,
    "runtime": None,
    "stand_in": False,
    "not_run": "",
    "measured_samples": 0,
    "untouched": False,
    "too_few": False,
    "reasons": [],
    "blamed": [],
    "remedies": [],
    "outputs": [],
}
_SPEED = ("float_ms", "quantized_ms", "speedup", "timed_batch")


def make_report(job: Job, proof: Proof | None) -> dict[str, Any]:
    figures = _figures(job, proof) if proof else UNMEASURED
    caveats = proof.evaluation.caveats() if proof and proof.evaluation else []
    caveats += [warning for warning in proof.samples.warnings if warning not in job.warnings] if proof else []
    return {
        **figures,
        "recipe": job.recipe.name,
        "backend": job.backend,
        "passes": job.history,
        "samples": job.given.size,
        "layers": layer_rows(job.graph, job.config, job.registry),
        "notes": job.notes,
        "warnings": [*job.warnings, *caveats, *figures.get("labels", {}).get("warnings", ()), *figures["reasons"]],
        "details": job.details,
    }


def of_another_file(report: dict[str, Any]) -> dict[str, Any]:
    """For a file that is written with no samples at hand. Earlier figures then stand only as a simulation does."""
    if not report["outputs"]:
        return report
    kept = {key: value for key, value in report.items() if key not in _SPEED}
    note = "These figures are from when the run was made; give samples to measure this file."
    measured_on = "simulation" if report["verdict"] else None
    return kept | {
        "measured_on": measured_on,
        "runtime": None,
        "stand_in": False,
        "not_run": "",
        "notes": list(dict.fromkeys([*report["notes"], note])),
    }


def _figures(job: Job, proof: Proof) -> dict[str, Any]:
    untouched = bool(job.untouched) or _fits_nothing(job)
    is_flattered = not untouched and proof.verdict.outcome == "passed"
    return {
        "verdict": proof.verdict.outcome,
        "measured_on": "file" if proof.runtime else "simulation",
        "runtime": proof.runtime,
        "stand_in": proof.is_stand_in,
        "not_run": proof.not_run,
        "measured_samples": proof.samples.size,
        "untouched": untouched,
        "too_few": is_flattered or bool(proof.evaluation and proof.evaluation.too_few),
        "reasons": list(proof.verdict.reasons),
        "blamed": [{"name": name, "share": round(share, 3)} for name, share in proof.advice.blamed],
        "remedies": list(proof.advice.remedies),
        "outputs": _output_rows(job, proof),
        **proof.speed,
        **({"labels": proof.labels} if proof.labels else {}),
    }


def _fits_nothing(job: Job) -> bool:
    """Whether at most each weight is rounded by itself. A rule may have been chosen on the samples."""
    recipe = job.recipe
    return not recipe.quantizes or (job.target.weight_only and not recipe.passes and not recipe.rules)


def _output_rows(job: Job, proof: Proof) -> list[dict[str, Any]]:
    """One for each output, and for each judged value that has any noise."""
    if proof.evaluation is None:
        return []
    noisy = [name for name, requirement in proof.evaluation.requirements.items() if requirement.sqnr.noise]
    shown = {*job.graph.outputs, *noisy}
    return [row for row in proof.evaluation.rows() if row["name"] in shown]


def layer_rows(graph: Graph, config: QuantConfig, registry: Registry) -> list[dict[str, Any]]:
    weights = {operation: find_weights(registry, graph, operation) for operation in graph.walk()}
    return [_layer(graph, config, op, found[0].index, found[0].data) for op, found in weights.items() if found]


def _layer(graph: Graph, config: QuantConfig, operation: Operation, weight: int, data: int | None) -> dict[str, Any]:
    stored, read = config.input(operation, weight), None if data is None else config.input(operation, data)
    return {
        "name": operation.name,
        "type": operation.kind,
        "mode": config.mode(graph, operation),
        "weights": str(stored.spec) if stored else "float",
        "activations": str(read.spec) if read else "float",
        "reason": config.reasons.get(operation.name, "the recipe quantizes nothing"),
    }
