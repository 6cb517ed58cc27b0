"""A report as a few lines for a person."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qcore.errors import listing
from qcore.execute.splitting import ONE_IN
from qcore.pipeline.requirement import FEWEST_CHECKED

Report = Mapping[str, Any]

_MODES = {
    "integer": "integer",
    "dynamic": "integer with dynamic ranges",
    "weight-only": "weight-only",
    "float": "float",
}
_MOST_OUTPUTS, _MOST_REASONS = 4, 3


def summarize(report: Report, path: Path | None = None, *, verbose: bool = False) -> list[str]:
    """The verdict comes first. `path` is what was written, if the report is of an export."""
    lines = [*_opening(report, path), _measured(report), *describe_outputs(report["outputs"], verbose=verbose)]
    if "labels" in report:
        lines.append(f"Labels: {report['labels']['text']}")
    if "speedup" in report:
        lines.append(describe_speed(report))
    lines += _layers(report["layers"], verbose)
    warnings = [warning for warning in report["warnings"] if warning not in report["reasons"]]
    return [*lines, *report["notes"], *(f"Warning: {warning}" for warning in warnings)]


def _opening(report: Report, path: Path | None) -> Iterator[str]:
    sentences = [f"{report['verdict'].capitalize()}."] if report["verdict"] else []
    if path:
        name = f"{path}/" if path.is_dir() else path
        part = f", without {' and '.join(report['left_out'])}" if report["left_out"] else ""
        sentences.append(f"Wrote {name}{part}: {describe_sizes(report)}")
    if sentences:
        yield " ".join(sentences)
    yield from describe_reasons(report["reasons"])
    if report["blamed"]:
        yield "  Most of the noise: " + ", ".join(f"{row['name']} ({row['share']:.0%})" for row in report["blamed"])
    yield from (f"  Try: {remedy}" for remedy in report["remedies"])


def describe_reasons(reasons: Sequence[str], most: int = _MOST_REASONS) -> Iterator[str]:
    yield from (f"  {reason}" for reason in reasons[:most])
    if len(reasons) > most:
        yield f"  {len(reasons) - most} more reasons; --json lists them."


def _measured(report: Report) -> str:
    """Where the figures are from, and how far they can be trusted."""
    if not report["measured_on"]:
        if report["outputs"]:  # a run from before there were verdicts
            return "Only simulated, on samples that also set the ranges."
        return f"Accuracy was not measured, as {report['not_run'] or 'no samples were given'}."
    count = report["measured_samples"]
    if not count:
        return "Accuracy was not measured."
    where = f"Measured in {report['runtime']}" if report["runtime"] else "Only simulated,"
    if report["stand_in"]:
        where += ", standing in for the real target,"
    noun = "sample" if count == 1 else "samples"
    if report["untouched"]:
        line = f"{where} on {count} untouched {noun} of {report['samples']}."
    else:
        line = f"{where} on {count} {noun} that the model was also fitted to, which flatters it; none could be spared."
    if report["too_few"]:
        line += f" {describe_too_few(report['samples'], FEWEST_CHECKED * ONE_IN)}"
    return line + (f" The file was not measured: {report['not_run'].rstrip('.')}." if report["not_run"] else "")


def describe_too_few(given: int, fewest: int = FEWEST_CHECKED) -> str:
    """Fewer than `fewest` samples never tell. Past that, it depends on how near the limit is."""
    if given < fewest:
        return f"That is too few to tell; give at least {fewest}."
    return "That is too few to tell, as the result is near its limit; give more."


def _layers(layers: Sequence[Report], verbose: bool) -> Iterator[str]:
    counts = Counter(layer["mode"] for layer in layers)
    modes = ", ".join(f"{counts[mode]} {words}" for mode, words in _MODES.items() if counts[mode])
    stepped = [layer for layer in layers if layer["reason"].startswith("stepped back")]
    yield f"Layers: {modes or 'none with weights'}" + (f"; {len(stepped)} stepped back" if stepped else "")
    if not verbose:
        return
    reasons = defaultdict(list)
    for layer in layers:
        if layer["mode"] in ("weight-only", "float") or layer["reason"].startswith("stepped back"):
            reasons[layer["mode"], layer["reason"]].append(layer["name"])
    yield from (f"  {mode}, {listing(names, 3)}: {reason}" for (mode, reason), names in reasons.items())


def describe_outputs(outputs: Sequence[Report], *, verbose: bool = False) -> list[str]:
    """A line for each output that is judged, or for the noisiest of many, and a count of the rest."""
    judged = [output for output in outputs if output.get("metric") != "none"]
    shown = sorted(judged, key=lambda output: ("error" not in output, output.get("worst_part_db", 0)))[:_MOST_OUTPUTS]
    lines = []
    for output in judged:
        if output in shown:
            metric = "" if output.get("metric", "sqnr") in ("sqnr", output["name"]) else f" ({output['metric']})"
            lines.append(f"Output {output['name']}{metric}: {output.get('text') or _plain_text(output)}")
            if verbose and "detail" in output:
                lines.append(f"  {output['detail']}")
    if len(judged) > len(shown):
        lines.append(f"{len(judged) - len(shown)} more outputs, none of them noisier; --json lists them")
    if rest := [output["name"] for output in outputs if output.get("metric") == "none"]:
        lines.append(f"Not judged by themselves: {listing(rest, 3)}")
    return lines


def _plain_text(output: Report) -> str:
    """For a run of format 1, whose report has only figures."""
    return f"SQNR {output['sqnr_db']:.1f} dB" if "sqnr_db" in output else f"{output['agreement']:.1%} equal to float"


def describe_gain(ratio: float, better: str, worse: str) -> str:
    if round(ratio, 2) == 1:
        return f"no {better}"
    return f"{ratio:.2f}x {better}" if ratio >= 1 else f"{1 / max(ratio, 1e-3):.2f}x {worse}"


def describe_speed(report: Report) -> str:
    times = f"{report['float_ms']:g} ms -> {report['quantized_ms']:g} ms"
    gain = describe_gain(report["speedup"], "faster", "slower")
    work = report.get("timed_work") or f"batch {report['timed_batch']}"
    return f"Speed: {times}, {gain} ({work}, one thread)"


def describe_size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def describe_sizes(report: Report) -> str:
    before, after = report["bytes_before"], report["bytes_after"]
    return f"{describe_size(before)} -> {describe_size(after)}, {describe_gain(before / after, 'smaller', 'larger')}"
