"""What a run did, as JSON data and as a few lines for a person."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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
_NO_SAMPLES = "Accuracy was not measured, as no samples were given."
_MOST_LINES = 8


def make_report(job: Job) -> dict[str, Any]:
    if job.data is None and job.earlier.get("passes") == job.history:
        note = ["These figures are from when the run was made; give samples to measure it again."]
        notes = job.earlier["notes"] + (note if job.earlier["samples"] else [])
        return job.earlier | {"notes": list(dict.fromkeys(notes))}
    outputs, warnings = _outputs(job) if job.data and job.recipe.quantizes else ([], [])
    weights = job.executor(quantized=False).weights
    return {
        "recipe": job.recipe.name,
        "backend": job.backend,
        "passes": job.history,
        "samples": job.data.size + job.untouched.size if job.data else 0,
        "outputs": outputs,
        "layers": [_layer(job, op, weights(op)[0].index, weights(op)[0].data) for op in job.layers()],
        "notes": job.notes,
        "warnings": [*job.warnings, *warnings],
        "details": job.details,
    }


def _outputs(job: Job) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each output and for each judged value that has any noise; and the failures."""
    evaluation = job.evaluator.evaluate()
    noisy = [name for name, requirement in evaluation.requirements.items() if requirement.sqnr.noise]
    shown = {*job.graph.outputs, *noisy}
    return [row for row in evaluation.rows() if row["name"] in shown], evaluation.failures()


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


def describe_outputs(outputs: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each output that is judged, or for the noisiest of many, and a count of the rest."""
    judged = [output for output in outputs if output.get("metric") != "none"]
    shown = sorted(judged, key=lambda output: ("error" not in output, output.get("worst_part_db", 0)))[:_MOST_LINES]
    lines = []
    for output in judged:
        if output in shown:
            metric = "" if output.get("metric", "sqnr") == "sqnr" else f" ({output['metric']})"
            lines.append(f"Output {output['name']}{metric}: {output.get('text') or _plain_text(output)}")
    if len(judged) > len(shown):
        lines.append(f"{len(judged) - len(shown)} more outputs, none of them noisier; --json lists them")
    if rest := [output["name"] for output in outputs if output.get("metric") == "none"]:
        lines.append(f"Not judged by themselves: {listing(rest, 3)}")
    return lines


def _plain_text(output: Mapping[str, Any]) -> str:
    """For a run of format 1, whose report has only figures."""
    return f"SQNR {output['sqnr_db']:.1f} dB" if "sqnr_db" in output else f"{output['agreement']:.1%} equal to float"


def describe_gain(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.2f}x {better}" if ratio >= 1 else f"{1 / max(ratio, 1e-3):.2f}x {worse}"


def describe_speed(report: Mapping[str, Any]) -> str:
    times = f"{report['float_ms']:.3g} ms -> {report['quantized_ms']:.3g} ms"
    gain = describe_gain(report["speedup"], "faster", "slower")
    return f"Speed: {times}, {gain} (batch {report['timed_batch']}, one thread)"


def summarize(report: Mapping[str, Any]) -> list[str]:
    lines = describe_outputs(report["outputs"])
    if "speedup" in report:
        lines.append(describe_speed(report))
    lines.append(f"Samples: {report['samples']}" if report["samples"] else _NO_SAMPLES)
    counts = Counter(layer["mode"] for layer in report["layers"])
    lines.append(
        "Layers: "
        + (", ".join(f"{counts[m]} {words}" for m, words in _MODES.items() if counts[m]) or "none with weights")
    )
    reasons = defaultdict(list)
    for layer in report["layers"]:
        if layer["mode"] in ("weight-only", "float") or layer["reason"].startswith("stepped back"):
            reasons[layer["mode"], layer["reason"]].append(layer["name"])
    lines += [f"  {mode}, {listing(names, 3)}: {reason}" for (mode, reason), names in reasons.items()]
    return [*lines, *report["notes"], *(f"Warning: {warning}" for warning in report["warnings"])]
