"""Quantize a model, and account for its error layer by layer."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import qcore
from qcore.accuracy import describe_outputs
from qcore.execute import full_precision
from qcore_analyze.dump import write_dump
from qcore_analyze.errors import rows
from qcore_analyze.errors.sites import describe
from qcore_analyze.errors.sums import decibels
from qcore_analyze.errors.sweeps import Measures, measure
from qcore_analyze.report.page import render
from qcore_analyze.report.text import summarize
from qcore_analyze.saturation.features import Settings
from qcore_analyze.saturation.graphs import GraphFeatures
from qcore_analyze.saturation.spectrum import Saturation
from qcore_analyze.tables import csv_bytes
from qcore_analyze.verdict import verdict

#: The widest covariance, and the float64 numbers that all of them may take together.
_MAX_WIDTH, _COVARIANCE_ROOM = 1024, 1 << 26


@dataclass(repr=False)
class Analysis:
    """`report` is JSON data, with `layers` worst first. `result` is the quantized model that it describes.

    `write_html(path)`, `write_csv(path)` and `dump(folder)` write what the flags of `qcore analyze` do.
    """

    report: dict[str, Any]
    result: qcore.Result
    _job: qcore.Job
    _charts: dict[str, Any]
    #: Whether those methods also replace files that qcore did not write.
    force: bool = False

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One file that needs nothing else to be read."""
        self._write(path, render(self.report | self._charts).encode("utf-8"))

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """The table of layers."""
        layers = self.report["layers"]
        self._write(path, csv_bytes([*layers[:1], *(layer.values() for layer in layers)]))

    def dump(self, folder: str | os.PathLike[str]) -> None:
        """Each layer's float and integer values for the first sample, with an `index.json`."""
        with qcore.FilePlan(force=self.force).write(folder, self.result.graph, folder=True) as scratch:
            write_dump(self._job, scratch)

    def _write(self, path: str | os.PathLike[str], content: bytes) -> None:
        with qcore.FilePlan(force=self.force).write(path, self.result.graph) as scratch:
            scratch.write_bytes(content)

    def __str__(self) -> str:
        return "\n".join(summarize(self.report))


@full_precision()
def analyze(model: Any, data: Any, **settings: Any) -> Analysis:
    """Quantize as `qcore.quantize` would with the same keywords, and measure what each layer does to the accuracy."""
    job = qcore.start(model, data, **settings)
    loaded = job.graph.copy()
    job.samples  # noqa: B018  (without any it raises, before the work)
    job.run_through("tune")
    tuned = replace(job, graph=job.graph.copy(), config=job.config.copy())
    result = qcore.finish(job)
    tuned.check_samples = job.check_samples

    layers, notes = job.layers(), list(result.report["notes"])
    width = min(_MAX_WIDTH, math.isqrt(_COVARIANCE_ROOM // max(len(layers), 1)))
    features = GraphFeatures(job, layers, Settings(max_width=width), notify=lambda sentence: None)
    final = measure(job, features.watch)
    saturation = {record.layer: record for record in features.results()}
    if capped := sum(record.features > record.width for record in saturation.values()):
        notes.append(f"The saturation of {capped} wide layers is that of {width} of their features.")

    stepped = _stepped_back(tuned, job)
    earlier = measure(tuned) if stepped else {}
    stepped &= earlier.keys()
    shown = final | {name: earlier[name] for name in stepped}
    table = _table(job, tuned, shown, stepped, saturation)
    for row in table:
        row["remaining_effect_db"] = decibels(final[row["name"]].effect) if row["name"] in final else None
    report = {
        "model": Path(model).name if isinstance(model, str | os.PathLike) else job.graph.name,
        "recipe": job.recipe.name,
        "backend": job.backend,
        "samples": job.held_out().size,
        "verdict": verdict(job, loaded, final, table),
        "outputs": result.report["outputs"],
        "layers": table,
        "notes": notes,
    }
    charts = {
        "lines": describe_outputs(report["outputs"]),
        "charts": [rows.charts(shown[row["name"]]) for row in table],
        "built_up": {"final": _curve(final, table), "earlier": _curve(earlier, table) if stepped else None},
        "partitions": _partition_picture(job),
    }
    return Analysis(report, result, job, charts)


@runtime_checkable
class _Drawing(Protocol):
    """A pass that can show its outcome, such as what leaves an NPU."""

    def picture(self, job: qcore.Job) -> str | None:
        """As SVG."""


def _partition_picture(job: qcore.Job) -> str | None:
    steps = (job.build_pass(name) for name in job.target.passes)
    return next((step.picture(job) for step in steps if isinstance(step, _Drawing)), None)


def _stepped_back(tuned: qcore.Job, job: qcore.Job) -> set[str]:
    """The operations that the last stage gave another format, or another input."""
    kept = [operation for operation in tuned.graph.walk() if operation.name in job.graph]
    return {
        operation.name
        for operation in kept
        if describe(tuned, operation.name) != describe(job, operation.name)
        or (operation.inputs[:1] != job.graph[operation.name].inputs[:1] and job.config.input(operation.name))
    }


def _table(
    job: qcore.Job,
    tuned: qcore.Job,
    shown: dict[str, Measures],
    stepped: set[str],
    saturation: dict[str, Saturation],
) -> list[dict[str, Any]]:
    total, table = sum(measures.effect for measures in shown.values()), []
    for depth, operation in enumerate(operation for operation in job.graph.walk() if operation.name in shown):
        name, now = operation.name, describe(job, operation.name)
        was = describe(tuned, name) if name in stepped else None
        reason = job.config.reasons.get(name) or ("its neighbours are float" if was else "the recipe leaves it alone")
        table.append(
            {"name": name, "type": operation.kind, "depth": depth}
            | {"share": rows.short(shown[name].effect / total) if total else 0.0}
            | rows.figures(shown[name])
            | rows.saturation_figures(saturation.get(name))
            | now
            | {"reason": "its outlying input channels were scaled down" if was == now else reason}
            | {"stepped_back": was and f"weights {was['weights']}, activations {was['activations']}"}
        )
    return sorted(table, key=lambda row: -shown[row["name"]].effect)


def _curve(measured: dict[str, Measures], table: list[dict[str, Any]]) -> list[float | None]:
    """The SQNR that has built up, by depth."""
    names = (row["name"] for row in sorted(table, key=lambda row: row["depth"]))
    return [decibels(measured[name].built_up.share) if name in measured else None for name in names]
