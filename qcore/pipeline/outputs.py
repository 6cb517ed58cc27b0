"""What a run asks of the plan of its files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qcore.files import files_in
from qcore.plugin.registry import Registry


class Outputs:
    """Alone, it only writes atomically. The service "file-plan", `qcore.FilePlan`, extends it with every check."""

    def __init__(self, model: str | os.PathLike[str] | None = None, *, force: bool = False) -> None:
        self.model, self.force = model, force
        #: Sentences for the summary, on the last `write`.
        self.notes: list[str] = []

    def choose_backend(self, asked: str | None, usual: str, registry: Registry) -> str:
        return asked or usual

    def add_job(self, job: Any, paths: list[Any], options: list[str | None]) -> None:
        """Take in a job, with those of its arguments that may be paths, and those of the form `NAME:key=value`."""

    def add_export(self, backend: Any, graph: Any) -> None:
        """Take in the files that a backend will write for a graph."""

    @contextmanager
    def write(self, path: Path, inputs: Iterable[Path] = (), *, folder: bool = False) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if folder:
                Path(scratch, path.name).mkdir()
            yield Path(scratch, path.name)
            for file, place in destinations(Path(scratch, path.name), path).items():
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)


def new_plan(registry: Registry, model: str | os.PathLike[str] | None = None, *, force: bool = False) -> Outputs:
    plan: Outputs = (registry.service("file-plan") or Outputs)(model, force=force)
    return plan


def destinations(main: Path, output: Path) -> dict[Path, Path]:
    """Where each file in a scratch folder goes, the main output first, or of a folder its ONNX files."""
    own = [main] if main.is_file() else sorted(files_in(main), key=lambda file: file.suffix != ".onnx")
    places = {file: output / file.relative_to(main) for file in own}
    beside = (file for file in files_in(main.parent) if file not in places)
    return places | {file: output.parent / file.relative_to(main.parent) for file in beside}
