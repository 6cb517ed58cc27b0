"""A finished quantization: run it, export it, keep it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError, listing
from qcore.execute.executor import Executor
from qcore.execute.operators import find_weights
from qcore.execute.precision import full_precision
from qcore.execute.samples import Batch
from qcore.files import files_in
from qcore.graph.graph import Graph
from qcore.graph.paging import check_unchanged
from qcore.graph.writing import RECIPE_PROPERTY, set_property
from qcore.pipeline import saved
from qcore.pipeline.backend import (
    KeepsParts,
    backend_entry,
    choose_backend,
    companions_among,
    load_writer,
    plan_export,
)
from qcore.pipeline.plan import FilePlan
from qcore.pipeline.recipe import Recipe, parse_recipe
from qcore.pipeline.records import holds_run
from qcore.pipeline.report import summarize
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig


@dataclass(frozen=True)
class Export:
    """What an export wrote."""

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

    @property
    def size(self) -> int:
        """The bytes of every file that is deployed."""
        return sum(file.stat().st_size for file in self.files if file not in self.companions)


@dataclass(repr=False)
class Result:
    """The float graph and its config, either of which may still be edited, and the report from before any edit."""

    graph: Graph
    config: QuantConfig
    recipe: Recipe = field(default_factory=Recipe)
    #: As `NAME[:key=value,…]`, or empty for the default one.
    backend: str = ""
    #: JSON data: outputs, layers, notes, warnings, and the details that passes recorded.
    report: dict[str, Any] = field(default_factory=dict)
    registry: Registry = field(default_factory=Registry)
    #: One sample to time the model on. It is not saved.
    example: Batch | None = None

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
    ) -> Export:
        """Write the model for its backend, or for another that can express the same formats.

        With `force`, it also replaces files that qcore did not write. `plan` is the one that `quantize` had.
        """
        plan = plan if plan and Path(plan.model or "") == Path(path) else FilePlan(path)
        plan.force |= force
        backend, graph = choose_backend(path, backend, self.backend, self.registry), copy.copy(self.graph)
        writer = load_writer(backend, self.registry)
        target = writer.target
        for port, quantizer in self.config.items():
            is_weight = self._is_weight(port.operation, port.value(graph))
            target.require(quantizer.spec, "weights" if is_weight else "activations")
        if self.config.quantizers():
            set_property(graph, RECIPE_PROPERTY, self.recipe.name)
        check_unchanged(graph.constants.values())
        plan_export(plan, backend, graph, self.registry)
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
        return "\n".join(summarize(self.report)) if self.report else repr(self)

    def __repr__(self) -> str:
        return f"<Result of {self.recipe.name} for {self.backend}: {self.graph!r}>"


def load_result(path: str | os.PathLike[str], *, registry: Registry | None = None) -> Result:
    """Open a saved run."""
    registry = registry or Registry()
    with saved.read_run(Path(path).expanduser(), registry) as (graph, config, about):
        recipe = parse_recipe(about["recipe"], about["name"], registry)
        return Result(graph, config, recipe, about["backend"], about["report"], registry)
