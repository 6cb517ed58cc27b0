"""What a run did, as JSON data and as a few lines for a person."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from qcore.errors import listing
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job

_MODES = {
    "integer": "integer",
    "dynamic": "integer with dynamic ranges",
    "weight-only": "weight-only",
    "float": "float",
}
_MOST_LINES = 8


def make_report(job: Job) -> dict[str, Any]:
    if job.data is None and job.earlier.get("passes") == job.history:
        note = ["These figures are from when the run was made; give samples to measure it again."]
        return job.earlier | {"notes": list(dict.fromkeys(job.earlier["notes"] + note * bool(job.earlier["samples"])))}
    outputs, warnings = job.judge.report() if job.data and job.recipe.quantizes else ([], [])
    weights = job.executor(quantized=False).weights
    return {
        "recipe": job.recipe.name,
        "backend": job.backend,
        "passes": job.history,
        "samples": job.data.size if job.data else 0,
        "outputs": outputs,
        "layers": [_layer(job, op, weights(op)[0].index, weights(op)[0].data) for op in job.layers()],
        "notes": job.notes,
        "warnings": [*job.warnings, *warnings],
        "details": job.details,
    }


def _layer(job: Job, operation: Operation, weight: int, data: int | None) -> dict[str, Any]:
    stored, read = job.config.input(operation, weight), None if data is None else job.config.input(operation, data)
    return {
        "name": operation.name,
        "type": operation.kind,
        "mode": job.config.mode(job.graph, operation),
        "weights": str(stored.spec) if stored else "float",
        "activations": str(read.spec) if read else "float",
        "reason": job.config.reasons.get(operation.name, "the recipe quantizes nothing"),
    }


def summarize(report: Mapping[str, Any]) -> list[str]:
    lines = []
    for output in report["outputs"][:_MOST_LINES]:
        if "agreement" in output:
            lines.append(f"Output {output['name']}: {output['agreement']:.1%} equal to float")
            continue
        part = f" ({output['worst_part_db']:.1f} dB in its small-valued part)"
        lines.append(
            f"Output {output['name']}: SQNR {output['sqnr_db']:.1f} dB"
            + part * (output["worst_part_db"] < output["sqnr_db"])
        )
    if rest := [output["sqnr_db"] for output in report["outputs"][_MOST_LINES:] if "sqnr_db" in output]:
        lines.append(f"{len(rest)} more outputs: SQNR {min(rest):.1f} dB or more")
    if not report["samples"]:
        lines.append("Accuracy was not measured, as no samples were given.")
    counts = Counter(layer["mode"] for layer in report["layers"])
    lines.append(
        "Layers: "
        + (", ".join(f"{counts[m]} {words}" for m, words in _MODES.items() if counts[m]) or "none with weights")
    )
    reasons = defaultdict(list)
    for layer in report["layers"]:
        if layer["mode"] in ("weight-only", "float") or layer["name"] in report["details"].get("step-back", ()):
            reasons[layer["mode"], layer["reason"]].append(layer["name"])
    lines += [f"  {mode}, {listing(names, 3)}: {reason}" for (mode, reason), names in reasons.items()]
    return [*lines, *report["notes"], *(f"Warning: {warning}" for warning in report["warnings"])]
