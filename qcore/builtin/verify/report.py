"""All the checks on one file, as JSON data."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from qcore.builtin.onnxruntime.verify.inspection import inspect_file
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.builtin.verify.dumps import compare_dumps, describe_gap
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.precision import full_precision
from qcore.execute.reading import read_samples
from qcore.execute.samples import Samples
from qcore.execute.screening import screen
from qcore.files import files_in
from qcore.onnx.refusals import is_quantized
from qcore.onnx.runner import OnnxRunner
from qcore.pipeline import saved, stages
from qcore.pipeline.backend import (
    Backend,
    Checking,
    Runnable,
    backend_entry,
    backend_for,
    companions_among,
    default_backend,
    holds_variants,
    load_backend,
    open_runner,
    refuse_old_verify,
)
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.evaluator import Evaluator, Run
from qcore.pipeline.job import Job
from qcore.pipeline.records import listed_files
from qcore.pipeline.runner import Findings, Runner, WrittenFile
from qcore.plugin import options
from qcore.plugin.entries import FrontendEntry
from qcore.plugin.registry import Registry, surest
from qcore.scratch import scratch_folder

_TIMED_SAMPLES = 3
#: Below this SQNR in dB a file is broken, whatever its recipe was.
_FLOOR = 10.0


@dataclass(frozen=True)
class _Measurement:
    runtime: str
    samples: Samples
    evaluation: Evaluation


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

    - `verdict`, `passed` and `measured_on`; the sentences in `failures`, `broken_rules`, `warnings` and `notes`.
    - `runtime` and `samples`: where accuracy was measured, on how many samples, and whether they are `too_few`.
    - `outputs`: each has a `name`, with `sqnr_db`, `worst_part_db` and perhaps `top1_agreement`; or with `agreement`.
    - `bytes_before` and `bytes_after`, which count external weights.
    - `float_ms`, `quantized_ms`, `speedup` and `timed_batch`.
    - `kernels`, the count for each mode, and `layers`, each with `name`, `type`, `mode` and `reason`.
    - `saturating`, the names of the layers that can saturate, and `mistakes`, sentences on wrong scales.
    - `exactness`: how many values were `checked`, the `first_mismatch` or null, and why it was `skipped`, if so.
    - `labels`, if they were given: the `float` and the `quantized` model's figures on them.
    - `dumps`, if they were given: a row for each of the `layers`, the `first_mismatch`, and the `unmatched` files.
    """
    registry, quantized = registry or Registry(), Path(quantized).expanduser()
    if not quantized.exists():
        raise InputError(f'the model "{quantized}" does not exist')
    if saved.is_run(quantized):
        raise InputError(f'"{quantized}" is a saved run, which no runtime opens; verify a file exported from it')
    _refuse_variants(quantized, backend, registry)
    name, is_onnx = _choose_backend(quantized, backend, registry)
    checker = load_backend(name or default_backend(registry), registry)
    refuse_old_verify(checker, name)
    # The float model is traced only if the file's own backend would trace it.
    loader = name if isinstance(checker, Backend) and checker.target.fixed_graph and not is_onnx else "onnxruntime"
    job = stages.start(model, data, recipe="float", backend=loader, frontend=frontend, registry=registry, **settings)
    if dumps and not is_onnx:
        raise InputError(f'dumps are compared with a Q/DQ ONNX file, which "{quantized}" is not')
    device = _compare_with_device(job, quantized, Path(dumps).expanduser()) if dumps else None

    checks = _Checks(job, quantized, min_sqnr)
    if isinstance(checker, Checking):
        checks.findings += checker.check(checks.file)
    # The default backend's runtime is ONNX Runtime, in which every ONNX file is opened anyway.
    runnable = checker if isinstance(checker, Runnable) and name and not backend_entry(name, registry).default else None
    with scratch_folder() as scratch:
        if is_onnx:
            source = None if settings.get("outputs") else _onnx_file(model, frontend, registry)
            checks.open_in_onnxruntime(source, scratch, required=runnable is None)
        if runnable:
            checks.measure_in_own_runtime(runnable)
        checks.finish_in_onnxruntime()
    if not (checks.measurement or checks.findings.broken_rules):
        raise InputError(f'the backend "{name}" cannot run "{quantized}", so its accuracy cannot be measured')
    if name and not (runnable or isinstance(checker, Checking)):
        checks.findings += Findings(notes=[f'The backend "{name}" has no checks of its own.'])
    return _report(checks, checker, device)


def _refuse_variants(quantized: Path, asked: str | None, registry: Registry) -> None:
    if not quantized.is_dir() or any(file.suffix == ".onnx" for file in files_in(quantized)):
        return
    for file in sorted(quantized.iterdir()):
        if (
            file.is_file()
            and (name := backend_for(file, registry))
            and holds_variants(quantized, asked or name, registry)
        ):
            raise InputError(f'each file in "{quantized}" is a model by itself; verify one, such as "{file}"')


def _choose_backend(quantized: Path, asked: str | None, registry: Registry) -> tuple[str, bool]:
    """The backend's name, which is empty for plain ONNX; and whether the file may be ONNX."""
    by_ending = backend_for(f"{quantized}/" if quantized.is_dir() else quantized, registry)
    name = asked or by_ending or ""
    return name, not (by_ending or (name and quantized.is_dir()))


class _Checks:
    """The steps that open and run a file, and what they have found."""

    def __init__(self, job: Job, quantized: Path, min_sqnr: float | None) -> None:
        self.job = job
        self.file = WrittenFile(quantized, job.graph, job.registry)
        self.findings = Findings()
        #: What ONNX Runtime shows of the file. It is reported after the backend's findings.
        self.inspection = Findings()
        self.measurement: _Measurement | None = None
        recipe = replace(job.recipe, min_sqnr=_FLOOR if min_sqnr is None else min_sqnr, by_task=min_sqnr is None)
        self._evaluator = Evaluator(replace(job, recipe=recipe), lenient=True)
        #: The float model and the file, if ONNX Runtime takes both.
        self._in_onnxruntime: tuple[Runner, Runner] | None = None

    def open_in_onnxruntime(self, source: Path | None, scratch: Path, *, required: bool) -> None:
        """Find the file's speed and kernels there. Unless that is `required`, it may be another runtime's file.

        `source` is the float model as an ONNX file. Without one, it is written to `scratch`.
        """
        job = self.job
        try:
            parsed = QuantizedFile(self.file.path, job.graph.custom_ops, job.registry)
            if job.original and not is_quantized(parsed.graph):
                raise InputError(f'the model is already quantized, and "{self.file.path}" is not; give that one first')
            parsed.check_interface(job.graph)
            runner = OnnxRunner(self.file)
            source = source or stages.finish(job).export(scratch / "float.onnx", measure=False).path
            reference = OnnxRunner(replace(self.file, path=source))
            singles = read_samples(job.samples, job.graph, batch_size=1, registry=job.registry)
            self.inspection = inspect_file(parsed, reference, runner, singles.subset(_TIMED_SAMPLES))
            self._in_onnxruntime = reference, runner
        except InputError as error:
            if required and not self.findings.broken_rules:
                raise
            self.inspection = Findings(notes=[f"Speed and kernels were not checked: {error}."])

    def measure_in_own_runtime(self, backend: Runnable) -> None:
        """A file that breaks a rule need not run."""
        try:
            with closing(open_runner(backend, replace(self.file, threads=torch.get_num_threads()))) as runner:
                self._measure(runner)
        except InputError as error:
            if not self.findings.broken_rules:
                raise
            self.findings += Findings(notes=[f"It was not run: {error}."])

    def finish_in_onnxruntime(self) -> None:
        """Measure the file there if no other runtime has, and let go of both models."""
        if self._in_onnxruntime and not self.measurement:
            self._measure(self._in_onnxruntime[1])
        for runner in self._in_onnxruntime or ():
            runner.close()

    def _measure(self, runner: Runner) -> None:
        samples = runner.accepted(self.job.samples)
        given = Executor(self.job.as_given(), registry=self.job.registry, device=self.job.device)
        reference: Run = self._in_onnxruntime[0].run if self._in_onnxruntime else given.run
        evaluation = self._evaluator.measure(runner.run, reference, samples)
        if self.job.scorer:
            labels = self.job.scorer.score(self.job, runner.run)
            self.findings += Findings(warnings=labels["warnings"], details={"labels": labels})
        self.findings += runner.inspect(samples[0])
        self.measurement = _Measurement(runner.runtime, samples, evaluation)


def _report(checks: _Checks, backend: Backend, device: dict[str, Any] | None) -> dict[str, Any]:
    job, measurement, findings = checks.job, checks.measurement, checks.findings + checks.inspection
    samples = measurement.samples if measurement else job.samples
    outputs = measurement.evaluation.rows() if measurement else []
    notes = [*job.notes, *findings.notes]
    if outputs and not any("sqnr_db" in output for output in outputs):
        notes.append("No output is a float tensor, so the floor on SQNR checks nothing.")
    caveats = measurement.evaluation.caveats() if measurement else []
    failures = [*(measurement.evaluation.failures() if measurement else ()), *findings.broken_rules]
    if device and (row := device["first_mismatch"]):
        failures.append(f'"{row["layer"]}" is the first layer that the device gets wrong: {describe_gap(row)}')
    warnings = [*findings.warnings, *job.warnings, *samples.warnings, *screen(samples).warnings, *caveats]
    return {
        "runtime": measurement.runtime if measurement else "onnxruntime",
        "samples": samples.size,
        "too_few": bool(measurement and not findings.broken_rules and measurement.evaluation.too_few),
        "outputs": outputs,
        "bytes_before": job.graph.size_to_compare(checks.file.path),
        "bytes_after": _size(checks.file.path, findings.files, backend),
        "broken_rules": list(findings.broken_rules),
        "notes": notes,
        "warnings": list(dict.fromkeys(warnings)),
        **findings.details,
        "failures": failures,
        **({"dumps": device} if device else {}),
        "passed": not failures,
        "verdict": "failed" if failures else "passed",
        "measured_on": "file" if measurement else None,
    }


def _compare_with_device(job: Job, quantized: Path, folder: Path) -> dict[str, Any]:
    file = QuantizedFile(quantized, job.graph.custom_ops, job.registry)
    file.check_interface(job.graph)
    first = read_samples(job.samples[:1], job.graph, batch_size=1, registry=job.registry)[0]
    return compare_dumps(job.graph, file, folder, first)


def _onnx_file(model: Any, frontend: str | None, registry: Registry) -> Path | None:
    if not isinstance(model, str | os.PathLike) or saved.is_run(model):
        return None
    name = options.parse(frontend or "")[0]
    entry = registry.get(FrontendEntry, name) if name else surest(registry.entries(FrontendEntry), model)
    return Path(model).expanduser() if entry and entry.name == "onnx" else None


def _model_files(path: Path) -> list[Path]:
    """A model, and the file of weights that goes with it under either of the usual names."""
    weights = path.with_name(f"{path.name}.data"), path.with_suffix(".bin")
    return [file for file in dict.fromkeys([path, *weights]) if file.is_file()]


def _folder_files(folder: Path) -> list[Path]:
    """Those of qcore's export, or else all that are not hidden."""
    visible = (file for file in files_in(folder) if not any(part[0] == "." for part in file.relative_to(folder).parts))
    return [file for file in listed_files(folder, folder=True) if file.is_file()] or list(visible)


def _size(quantized: Path, files: Sequence[Path], backend: Backend) -> int:
    files = files or (_folder_files(quantized) if quantized.is_dir() else _model_files(quantized))
    companions = companions_among((file for file in files if not file.samefile(quantized)), backend)
    return sum(file.stat().st_size for file in files if file not in companions)
