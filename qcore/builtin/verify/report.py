"""All the checks on one file, as JSON data."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qcore.builtin.onnxruntime.session import Session
from qcore.builtin.onnxruntime.verify.inspection import inspect_file
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.builtin.verify.outputs import compare_outputs
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.reading import read_samples
from qcore.files import files_in, model_files
from qcore.graph.graph import CUSTOM_OPS
from qcore.pipeline import saved, stages
from qcore.pipeline.backend import backend_for, load_backend
from qcore.pipeline.job import Job
from qcore.plugin import options
from qcore.plugin.entries import FrontendEntry
from qcore.plugin.registry import Registry, surest

_TIMED_SAMPLES = 3

Outputs = Iterable[Mapping[str, Any]]


def verify(
    model: Any,
    quantized: str | os.PathLike[str],
    data: Any,
    *,
    min_sqnr: float = 10.0,
    backend: str | None = None,
    frontend: str | None = None,
    registry: Registry | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Compare a file or folder with the float model that it was made from. It has passed if "failures" is empty.

    `model`, `data` and the other keywords, such as `reader` and `samples`, are those of `quantize`. Without `backend`,
    the ending of `quantized` chooses it.
    """
    registry, quantized = registry or Registry(), Path(quantized).expanduser()
    by_ending = backend_for(f"{quantized}/" if quantized.is_dir() else quantized, registry)
    backend = backend or by_ending
    checker = load_backend(backend, registry) if backend else None
    if checker and not quantized.exists():
        raise InputError(f'the model "{quantized}" does not exist')
    is_onnx = not (by_ending or (checker and quantized.is_dir()))
    job = stages.start(
        model, data, recipe="float", backend="onnxruntime", frontend=frontend, registry=registry, **settings
    )
    with tempfile.TemporaryDirectory() as scratch:
        original = _Original(job, _onnx_file(model, frontend, registry), Path(scratch))
        verdict = _ask_backend(checker, original, quantized)
        notes = verdict.get("notes", ())
        report: dict[str, Any] = {
            "runtime": "onnxruntime",
            "samples": job.samples.size,
            "outputs": [],
            "bytes_before": original.size,
            "bytes_after": _size(quantized, verdict, getattr(checker, "companions", ())),
            "broken_rules": list(verdict.get("broken_rules", ())),
            "notes": [*job.notes, *([notes] if isinstance(notes, str) else notes)],
            "warnings": [],
        }
        results: Outputs | None = verdict.get("outputs") or None
        if results is not None:
            report["runtime"] = verdict.get("runtime", backend)
        if is_onnx:
            results = _add_runtime_checks(report, original, quantized, results)
        elif results is None and not report["broken_rules"]:
            raise InputError(f'the backend "{backend}" cannot run "{quantized}", so its accuracy cannot be measured')
        if results is not None:
            expected = map(original.runner.run, job.progress(job.samples, "verifying"))
            with torch.no_grad():
                report["outputs"] = compare_outputs(zip(expected, results, strict=True))
    if checker and not hasattr(checker, "verify"):
        report["notes"].append(f'The backend "{backend}" has no checks of its own.')
    if report["outputs"] and not any("sqnr_db" in output for output in report["outputs"]):
        report["notes"].append("No output is a float tensor, so the floor on SQNR checks nothing.")
    report["failures"] = [*_below(report["outputs"], min_sqnr), *report["broken_rules"]]
    return report | {"passed": not report["failures"]}


class _Original:
    """The float model. It is written as ONNX, and opened in ONNX Runtime, only for a check that needs that."""

    def __init__(self, job: Job, file: Path | None, scratch: Path) -> None:
        self.job, self._file, self._scratch = job, file, scratch
        #: What computes its outputs: ONNX Runtime where that also runs the quantized file.
        self.runner: Session | Executor = job.executor(quantized=False)
        files = [path for path in set(job.graph.sources) - set(job.samples.sources) if not saved.is_run(path)]
        weights = sum(tensor.nbytes for tensor in job.graph.constants.values())
        self.size = max(sum(path.stat().st_size for path in files), weights)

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


def _size(quantized: Path, verdict: Mapping[str, Any], companions: Iterable[str]) -> int:
    files = verdict.get("files") or (files_in(quantized) if quantized.is_dir() else model_files(quantized))
    return sum(file.stat().st_size for file in files if file == quantized or not any(map(file.match, companions)))


def _add_runtime_checks(
    report: dict[str, Any], original: _Original, quantized: Path, results: Outputs | None
) -> Outputs | None:
    """Add speed and kernels in ONNX Runtime. Returns the file's outputs as floats: the backend's, or else its own."""
    job = original.job
    custom_ops = job.graph.metadata.get(CUSTOM_OPS, ())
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


def _below(outputs: list[dict[str, Any]], floor: float) -> list[str]:
    return [
        ("" if output["sqnr_db"] < floor else "a small-valued part of ")
        + f'"{output["name"]}" has {output["sqnr_db" if output["sqnr_db"] < floor else "worst_part_db"]:.1f} dB, '
        + f"below the floor of {floor:g} dB"
        for output in outputs
        if output.get("worst_part_db", floor) < floor
    ]
