"""A finished quantization: run it, export it, keep it."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError, listing
from qcore.execute.executor import Executor
from qcore.execute.operators import find_weights
from qcore.execute.precision import full_precision
from qcore.files import files_in
from qcore.graph.graph import Graph
from qcore.graph.paging import check_unchanged
from qcore.graph.writing import RECIPE_PROPERTY, set_property
from qcore.pipeline import saved
from qcore.pipeline.backend import (
    KeepsParts,
    WithCard,
    backend_entry,
    choose_backend,
    companions_among,
    holds_variants,
    load_writer,
    plan_export,
    variant_path,
)
from qcore.pipeline.job import Job
from qcore.pipeline.plan import FilePlan, is_read_only
from qcore.pipeline.proof import prove_file, prove_simulation
from qcore.pipeline.recipe import Recipe, parse_recipe
from qcore.pipeline.records import holds_run, written_by_qcore
from qcore.pipeline.report import UNMEASURED, layer_rows, make_report, of_another_file
from qcore.pipeline.states import config_state, graph_state, same_objects
from qcore.pipeline.summary import describe_size, summarize
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig

log = logging.getLogger(__name__)

ONE_FILE_IN_A_RUN = "a saved run holds one file; to save it, ask the backend for only one"
_CARD = "README.md"
_VERDICTS = ("failed", "lossy", None, "passed")


@dataclass(frozen=True)
class Export:
    """What an export wrote, and how that did in its runtime. Printing it gives the summary."""

    #: The file or folder that was asked for.
    path: Path
    #: The backend that wrote it, as `NAME[:key=value,…]`.
    backend: str
    #: The model first, then its side files.
    files: tuple[Path, ...]
    notes: tuple[str, ...] = ()
    #: Those of the files that only a vendor's tools read, such as a float copy of the model.
    companions: tuple[Path, ...] = ()
    #: The parts of the original model that the files lack, such as a vision tower.
    left_out: tuple[str, ...] = ()
    #: What `qcore quantize --json` prints. Empty after `export(measure=False)`.
    report: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: Of a folder with several files that each stand alone, their exports. The verdict is the worst of theirs.
    variants: tuple[Export, ...] = ()

    @property
    def size(self) -> int:
        """The bytes of every file that is deployed."""
        return sum(file.stat().st_size for file in self.files if file not in self.companions)

    @property
    def verdict(self) -> str | None:
        """One of "passed", "lossy" and "failed"; or None if nothing was measured."""
        return self.report.get("verdict")

    def summary(self, *, verbose: bool = False) -> str:
        """With `verbose`, it also says why each layer has its format."""
        if not self.report:
            return repr(self)
        if self.variants:
            return "\n\n".join([*(variant.summary(verbose=verbose) for variant in self.variants), *self.notes])
        lines = summarize(self.report, self.path, verbose=verbose)
        if self.companions:
            extra = describe_size(sum(file.stat().st_size for file in self.companions))
            lines.append(f"Beside it, and not deployed: {', '.join(file.name for file in self.companions)} ({extra})")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


@dataclass(repr=False)
class Result:
    """The float graph and its config, either of which may still be edited."""

    graph: Graph
    config: QuantConfig
    recipe: Recipe = field(default_factory=Recipe)
    #: As `NAME[:key=value,…]`, or empty for the default one.
    backend: str = ""
    #: The report of an earlier measurement of this very model, which stands where there are no samples.
    earlier: dict[str, Any] = field(default_factory=dict)
    registry: Registry = field(default_factory=Registry)
    #: The finished job, with the samples to measure on. It is not saved.
    job: Job | None = None
    #: Where the backend was asked for several files, the results for all but the first. They are not saved.
    others: list[Result] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._report = UNMEASURED | self.earlier if self.earlier else None
        self._reported_state = self._state()

    def _state(self) -> list[object]:
        return [*graph_state(self.graph), *config_state(self.config)]

    @property
    def report(self) -> dict[str, Any]:
        """JSON data: the verdict, outputs, layers, notes, warnings, and the details that passes recorded.

        The figures are those of the file that was last exported. Before that, and after an edit, they are simulated.
        """
        if self._report is None or not same_objects(self._state(), self._reported_state):
            job = self._present_job()
            with full_precision():
                proof = prove_simulation(job) if job and job.data and job.recipe.quantizes else None
            self._keep(make_report(job, proof) if job else self._unmeasured_report())
        assert self._report is not None
        return self._report

    def _keep(self, report: dict[str, Any]) -> None:
        self._report, self._reported_state = report, self._state()

    def _present_job(self) -> Job | None:
        if self.job:
            self.job.graph, self.job.config, self.job.recipe = self.graph, self.config, self.recipe
        return self.job

    def _unmeasured_report(self) -> dict[str, Any]:
        known = {key: self.earlier.get(key, []) for key in ("passes", "notes")}
        return {
            **UNMEASURED,
            **known,
            "not_run": "the model has been edited since" if self.earlier else "",
            "recipe": self.recipe.name,
            "backend": self.backend,
            "samples": self.earlier.get("samples", 0),
            "layers": layer_rows(self.graph, self.config, self.registry),
            "warnings": [],
            "details": self.earlier.get("details", {}),
        }

    def run(self, feed: Mapping[str, Any], outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """Simulate the quantized model: its outputs, or any other values, by name."""
        check_unchanged(self.graph.constants.values())
        with full_precision(), torch.no_grad():
            return Executor(self.graph, self.config, registry=self.registry).run(feed, outputs)

    @full_precision()
    def export(
        self,
        path: str | os.PathLike[str],
        backend: str | None = None,
        *,
        force: bool = False,
        plan: FilePlan | None = None,
        measure: bool = True,
    ) -> Export:
        """Write the model for its backend, or for another that can express the same formats, and measure the file.

        A file that fails is written too, so look at the `verdict`. With `force`, it also replaces files that qcore did
        not write. `plan` is the one that `quantize` had.
        """
        backend = choose_backend(path, backend, self.backend, self.registry)
        if holds_variants(path, backend, self.registry):
            export = self._export_variants(path, backend, force or bool(plan and plan.force), measure)
        elif self.others:
            raise InputError(f'this run has {len(self.others) + 1} files; give a folder as the output, ending in "/"')
        else:
            export = self._export(path, backend, force, plan, measure)
        for result in (self, *self.others):  # not sooner, as the run may be stopped between two files
            if result.job:
                result.job.checkpoints.remove()
        writer = load_writer(backend, self.registry)
        return self._with_card(export, writer) if isinstance(writer, WithCard) and export.path.is_dir() else export

    def _export_variants(self, folder: str | os.PathLike[str], backend: str, force: bool, measure: bool) -> Export:
        """Each is written by itself, so the files that an earlier run left in the folder stay."""
        folder = Path(folder).expanduser()
        path = self._path_in(folder, backend)
        is_made_for_one = self.backend and holds_variants(f"{folder}/", self.backend, self.registry)
        if is_made_for_one and self.config.quantizers() and path != (own := self._path_in(folder, self.backend)):
            raise InputError(f'this run has made "{own.name}"; for "{path.name}", quantize the model again')
        folder.mkdir(parents=True, exist_ok=True)
        exports = [self._export(path, backend, force, None, measure)]
        for other in self.others:
            exports.append(other._export(other._path_in(folder, other.backend), other.backend, force, None, measure))
        files = tuple(file for export in exports for file in export.files)
        worst = min(exports, key=lambda export: _VERDICTS.index(export.verdict))
        about_all = {"files": list(map(str, files)), "variants": [export.report for export in exports]}
        return Export(folder, backend, files, report=worst.report and worst.report | about_all, variants=tuple(exports))

    def _path_in(self, folder: Path, backend: str) -> Path:
        return variant_path(folder, backend, self.graph, self.recipe, self.registry)

    def _with_card(self, export: Export, writer: WithCard) -> Export:
        card = export.path / _CARD
        is_ours = not card.is_symlink() and written_by_qcore(card, folder=False)
        if os.path.lexists(card) and (not is_ours or is_read_only(card)):
            note = f"{_CARD} is {'read-only' if is_ours else 'yours'}, so no model card was written."
            report = export.report and export.report | {"notes": [*export.report["notes"], note]}
            return replace(export, notes=(*export.notes, note), report=report)
        earlier = card.read_text(encoding="utf-8") if card.exists() else ""
        with FilePlan().write(card) as scratch:
            scratch.write_text(writer.card(self, export.variants or [export], earlier), encoding="utf-8")
        return export

    def _export(
        self, path: str | os.PathLike[str], backend: str, force: bool, plan: FilePlan | None, measure: bool
    ) -> Export:
        export = self._write(path, backend, force, plan)
        if not measure:
            return export
        report = self._measure_file(export)
        if report["verdict"] == "failed":
            log.warning('"%s" was written, but has failed: %s', export.path, report["reasons"][0])
        about_files = {
            "files": list(map(str, export.files)),
            "bytes_before": self.graph.size_to_compare(export.path),
            "bytes_after": export.size,
            "left_out": list(export.left_out),
            "notes": [*report["notes"], *export.notes],
        }
        return replace(export, report=report | about_files)

    def _measure_file(self, export: Export) -> dict[str, Any]:
        job = self._present_job()
        if not (job and job.data):
            return of_another_file(self.report)
        writer = load_writer(export.backend, self.registry)
        if export.backend != job.backend:
            job = replace(job, backend=export.backend, target=writer.target)
        report = make_report(job, prove_file(job, writer, export.path))
        self._keep(report)
        return report

    def _write(self, path: str | os.PathLike[str], backend: str, force: bool, plan: FilePlan | None) -> Export:
        plan = plan if plan and Path(plan.model or "") == Path(path) else FilePlan(path)
        plan.force |= force
        graph, writer = copy.copy(self.graph), load_writer(backend, self.registry)
        target = writer.target
        if graph.annotations.untraced_by and not target.fixed_graph:
            raise InputError(
                f'the backend "{backend}" needs a traced model, and this run has none; quantize it again with that '
                "backend, giving the run as the model"
            )
        for port, quantizer in self.config.items():
            is_weight = self._is_weight(port.operation, port.value(graph))
            target.require(quantizer.spec, "weights" if is_weight else "activations")
        if self.config.quantizers():
            set_property(graph, RECIPE_PROPERTY, self.recipe.name)
        check_unchanged(graph.constants.values())
        plan_export(plan, backend, graph, self.recipe, self.registry)
        with plan.write(path, folder=backend_entry(backend, self.registry).folder) as scratch:
            notes = writer.write(graph, self.config, scratch, self.registry)
            if not isinstance(notes, list):
                raise InputError(f'the backend "{backend}" must return a list of notes from write, not {notes!r}')
            if not (scratch.is_file() or files_in(scratch)):
                raise InputError(f'the backend "{backend}" wrote nothing to the path that it was given')
        files = tuple(plan.written.files)
        if plan.written.removed:
            removed = listing(file.name for file in plan.written.removed)
            notes = [*notes, f"Removed what belonged to the earlier model: {removed}."]
        companions = companions_among(files[1:], writer)
        left_out = writer.left_out(graph) if isinstance(writer, KeepsParts) else graph.left_out
        return Export(Path(path).expanduser(), backend, files, tuple(notes), companions, tuple(left_out))

    def _is_weight(self, operation: str, value: str) -> bool:
        return value in self.graph.constants and bool(find_weights(self.registry, self.graph, self.graph[operation]))

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Keep the whole run in one file, for `load_result`. `force` is as in `export`."""
        if self.others:
            raise InputError(ONE_FILE_IN_A_RUN)
        about = {
            "recipe": self.recipe.to_dict(),
            "name": self.recipe.name,
            "backend": self.backend,
            "report": self.report,
        }
        check_unchanged(self.graph.constants.values())
        path = Path(path).expanduser()
        made_from = None if holds_run(path) else self.graph  # a run may replace the one that it continues
        with FilePlan(force=force).write(path, made_from) as scratch:
            saved.write_run(scratch, self.graph, self.config, about)

    def __str__(self) -> str:
        return "\n".join(summarize(self.report))

    def __repr__(self) -> str:
        return f"<Result of {self.recipe.name} for {self.backend}: {self.graph!r}>"


def load_result(path: str | os.PathLike[str], *, registry: Registry | None = None) -> Result:
    """Open a saved run."""
    registry = registry or Registry()
    with saved.read_run(Path(path).expanduser(), registry) as (graph, config, about):
        recipe = parse_recipe(about["recipe"], about["name"], registry)
        return Result(graph, config, recipe, about["backend"], about["report"], registry)
