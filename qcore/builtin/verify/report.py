"""All the checks on one file, as JSON data."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qcore.builtin.onnxruntime.verify.inspection import inspect_file
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.builtin.verify.dumps import compare_dumps, describe_gap
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.precision import full_precision
from qcore.execute.reading import read_samples
from qcore.execute.screening import screen
from qcore.files import files_in
from qcore.onnx.session import Session
from qcore.pipeline import saved, stages
from qcore.pipeline.backend import backend_for, default_backend, load_backend
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.evaluator import Evaluator
from qcore.pipeline.job import Job
from qcore.plugin import options
from qcore.plugin.entries import FrontendEntry
from qcore.plugin.registry import Registry, surest

_TIMED_SAMPLES = 3
#: Below this SQNR in dB a file is broken, whatever its recipe was.
_FLOOR = 10.0

Outputs = Iterable[Mapping[str, Any]]


@full_precision()
def verify(
    model: Any,
    quantized: str | os.PathLike[str],
    data: Any,
    *,
    min_sqnr: float | None = None,
    backend: str | None = None,
    frontend: str | None = None,
    dumps: str | os.PathLike[str] | None = None,
    registry: Registry | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Compare a file or folder with the float model that it was made from. It has passed if "failures" is empty.

    `model`, `data` and the other keywords, such as `reader` and `samples`, are those of `quantize`. Without `backend`,
    the ending of `quantized` chooses it. Each output is held to its metric, more leniently than in `quantize`, or with
    `min_sqnr` to that. `dumps` is a folder of the tensors that a device computed for the first sample.

    The report, which `qcore verify --json` prints, has these keys:

    - `passed`, and the lists of sentences `failures`, `broken_rules`, `warnings` and `notes`.
    - `runtime` and `samples`: where accuracy was measured, and on how many samples.
    - `outputs`: each has a `name`, with `sqnr_db`, `worst_part_db` and perhaps `top1_agreement`; or with `agreement`.
    - `bytes_before` and `bytes_after`, which count external weights.
    - `float_ms`, `quantized_ms`, `speedup` and `timed_batch`.
    - `kernels`, the count for each mode, and `layers`, each with `name`, `type`, `mode` and `reason`.
    - `saturating`, the names of the layers that can saturate, and `mistakes`, sentences on wrong scales.
    - `exactness`: how many values were `checked`, the `first_mismatch` or null, and why it was `skipped`, if so.
    - `dumps`, if they were given: a row for each of the `layers`, the `first_mismatch`, and the `unmatched` files.
    """
    registry, quantized = registry or Registry(), Path(quantized).expanduser()
    by_ending = backend_for(f"{quantized}/" if quantized.is_dir() else quantized, registry)
    by_ending = None if by_ending == default_backend(registry) else by_ending
    backend = backend or by_ending
    checker = load_backend(backend, registry) if backend else None
    if checker and not quantized.exists():
        raise InputError(f'the model "{quantized}" does not exist')
    is_onnx = not (by_ending or (checker and quantized.is_dir()))
    job = stages.start(
        model, data, recipe="float", backend="onnxruntime", frontend=frontend, registry=registry, **settings
    )
    if dumps and not is_onnx:
        raise InputError(f'dumps are compared with a Q/DQ ONNX file, which "{quantized}" is not')
    device = _compare_with_device(job, quantized, Path(dumps).expanduser()) if dumps else None
    with tempfile.TemporaryDirectory() as scratch:
        file = None if settings.get("outputs") else _onnx_file(model, frontend, registry)
        original = _Original(job, file, Path(scratch))
        verdict = _ask_backend(checker, original, quantized)
        notes = verdict.get("notes", ())
        if "samples" in verdict:
            job.data = read_samples(verdict["samples"], job.graph, registry=registry)
        report: dict[str, Any] = {
            "runtime": "onnxruntime",
            "samples": job.samples.size,
            "outputs": [],
            "bytes_before": original.size,
            "bytes_after": _size(quantized, verdict, getattr(checker, "companions", ())),
            "broken_rules": list(verdict.get("broken_rules", ())),
            "notes": [*job.notes, *([notes] if isinstance(notes, str) else notes)],
            "warnings": list(verdict.get("warnings", ())),
            **verdict.get("details", {}),
        }
        results: Outputs | None = verdict.get("outputs") or None
        if results is not None:
            report["runtime"] = verdict.get("runtime", backend)
        if is_onnx:
            results = _add_runtime_checks(report, original, quantized, results)
        elif results is None and not report["broken_rules"]:
            raise InputError(f'the backend "{backend}" cannot run "{quantized}", so its accuracy cannot be measured')
        failures = []
        if results is not None:
            evaluation = _evaluate(original, results, min_sqnr)
            report["outputs"], failures = evaluation.rows(), evaluation.failures()
    report["warnings"] += screen(job.samples).warnings
    if checker and not hasattr(checker, "verify"):
        report["notes"].append(f'The backend "{backend}" has no checks of its own.')
    if report["outputs"] and not any("sqnr_db" in output for output in report["outputs"]):
        report["notes"].append("No output is a float tensor, so the floor on SQNR checks nothing.")
    report["failures"] = [*failures, *report["broken_rules"]]
    if device:
        report["dumps"] = device
        if row := device["first_mismatch"]:
            report["failures"].append(
                f'"{row["layer"]}" is the first layer that the device gets wrong: {describe_gap(row)}'
            )
    return report | {"passed": not report["failures"]}


def _compare_with_device(job: Job, quantized: Path, folder: Path) -> dict[str, Any]:
    file = QuantizedFile(quantized, job.graph.custom_ops, job.registry)
    file.check_interface(job.graph)
    first = read_samples(job.samples[:1], job.graph, batch_size=1, registry=job.registry)[0]
    return compare_dumps(job.graph, file, folder, first)


class _Original:
    """The float model. It is written as ONNX, and opened in ONNX Runtime, only for a check that needs that."""

    def __init__(self, job: Job, file: Path | None, scratch: Path) -> None:
        self.job, self._file, self._scratch = job, file, scratch
        #: What computes its outputs: ONNX Runtime where that also runs the quantized file.
        self.runner: Session | Executor = job.executor(quantized=False)
        self.size = job.graph.source_bytes or job.graph.weight_bytes()

    @cached_property
    def file(self) -> Path:
        return self._file or stages.finish(self.job).export(self._scratch / "float.onnx").files[0]


def _onnx_file(model: Any, frontend: str | None, registry: Registry) -> Path | None:
    if not isinstance(model, str | os.PathLike) or saved.is_run(model):
        return None
    name = options.parse(frontend or "")[0]
    entry = registry.get(FrontendEntry, name) if name else surest(registry.entries(FrontendEntry), model)
    return Path(model).expanduser() if entry and entry.name == "onnx" else None


def _ask_backend(backend: Any, original: _Original, quantized: Path) -> Mapping[str, Any]:
    if not hasattr(backend, "verify"):
        return {}
    source = original.job.graph if takes_graph(backend) else original.file
    verdict: Mapping[str, Any] = backend.verify(source, quantized, original.job.samples)
    return verdict


def takes_graph(backend: Any) -> bool:
    """Whether a backend's `verify` wants the float model as a `Graph`, and not as an ONNX file."""
    return next(iter(inspect.signature(backend.verify).parameters)) == "graph"


def _model_files(path: Path) -> list[Path]:
    """A model, and the file of weights that goes with it under either of the usual names."""
    weights = path.with_name(f"{path.name}.data"), path.with_suffix(".bin")
    return [file for file in dict.fromkeys([path, *weights]) if file.is_file()]


def _size(quantized: Path, verdict: Mapping[str, Any], companions: Iterable[str]) -> int:
    files = verdict.get("files") or (files_in(quantized) if quantized.is_dir() else _model_files(quantized))
    return sum(file.stat().st_size for file in files if file == quantized or not any(map(file.match, companions)))


def _add_runtime_checks(
    report: dict[str, Any], original: _Original, quantized: Path, results: Outputs | None
) -> Outputs | None:
    """Add speed and kernels in ONNX Runtime. Returns the file's outputs as floats: the backend's, or else its own."""
    job = original.job
    custom_ops = job.graph.custom_ops
    try:
        file = QuantizedFile(quantized, custom_ops, job.registry)
        file.check_interface(job.graph)
        session = Session(quantized, custom_ops=custom_ops)
        original.runner = reference = Session(original.file, custom_ops=custom_ops)
        singles = read_samples(job.samples, job.graph, batch_size=1, registry=job.registry)
        report |= inspect_file(file, reference, session, singles.subset(_TIMED_SAMPLES))
    except InputError as error:
        if results is None and not report["broken_rules"]:
            raise
        report["notes"].append(f"Speed and kernels were not checked: {error}.")  # the file is another runtime's
        return results
    return map(file.decode, results or (session.run(file.encode(feed)) for feed in job.samples))


def _evaluate(original: _Original, results: Outputs, min_sqnr: float | None) -> Evaluation:
    job, outputs = original.job, iter(results)
    recipe = replace(job.recipe, min_sqnr=_FLOOR if min_sqnr is None else min_sqnr, by_task=min_sqnr is None)
    evaluator = Evaluator(replace(job, recipe=recipe), lenient=True)
    # Where the backend's outputs end early, the evaluator names the first that is missing.
    return evaluator.measure(lambda feed: next(outputs, {}), original.runner.run, job.samples)
