"""One plan of all the files that a run reads and writes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qcore.builtin.outputs import disk
from qcore.builtin.outputs.endings import backend_to_write
from qcore.errors import InputError, listing
from qcore.graph.graph import MODEL_FILES, Graph
from qcore.pipeline.backend import Backend, backend_entry, load_backend
from qcore.pipeline.job import Job
from qcore.pipeline.outputs import Outputs, destinations
from qcore.plugin.options import parse
from qcore.plugin.registry import Registry

PathLike = str | os.PathLike[str]


class FilePlan(Outputs):
    """The files that one run reads and writes. Each is checked against the rest as it is added, before any work.

    No output replaces an input, another output, or what is read-only or no regular file. A side file replaces an
    existing one only along with its main output, or with `force`. `model` is where the model is to be exported. Give
    the plan to `quantize`, which chooses the backend by that ending and adds the run's inputs, and then to `export`.

    Without a plan, `export` makes the same checks when it is called, which is after the work.

    - The ending of the output chooses the backend, unless one is named. An ending that no installed backend writes,
      such as .pte, is refused.
    - The inputs are the model, its weights, the samples, and any recipe, table or script, under any name.
    - A side file that an earlier export left, and the new one lacks, is removed and named in the summary.
    - If the output is a link, its target is written.
    - If the run is killed, existing files stay as they were. The next run in that folder removes the partial copy.
    - If the model's external weights are rewritten during the run, an error names the file.

    A plugin's backend writes into a scratch folder, so the rules hold for it too. If it has `side_files(graph, path)`,
    they are checked before the work. Otherwise they are checked after it, and stale ones are recognized only on Linux.
    """

    def __init__(self, model: PathLike | None = None, *, force: bool = False) -> None:
        super().__init__(model, force=force)
        self._inputs: set[tuple[int, int] | None] = set()
        #: By the real path of each file to write: its name, and its main output if it is a side file.
        self._outputs: dict[str, tuple[Path, Path | None]] = {}
        #: The side files that the backend says it may write.
        self._declared: list[Path] = []
        if model is not None:  # it is checked once the backend is known, which says whether it is a folder
            self._outputs[os.path.realpath(_path(model))] = _path(model), None

    def add_inputs(self, paths: Iterable[PathLike]) -> None:
        self._inputs.update(filter(None, (_identity(_path(path)) for path in paths)))
        for path, _ in self._outputs.values():
            self._refuse_input(path)

    def add_output(self, path: PathLike, *, folder: bool = False) -> None:
        if os.path.realpath(_path(path)) in self._outputs:
            raise _clash(_path(path))
        self._claim(_path(path), folder=folder)

    def add_side_files(self, output: PathLike, files: Iterable[Path]) -> None:
        output = _path(output)
        for file in files:
            self._claim(file, main=output)
            if os.path.lexists(file) and not (self.force or output.exists()):
                force = ", or pass --force" if self.model else ""
                raise InputError(f'"{output}" comes with "{file}", which exists already; choose another name{force}')

    def choose_backend(self, asked: str | None, usual: str, registry: Registry) -> str:
        if self.model is None:
            return asked or usual
        backend = backend_to_write(self.model, asked, usual, registry)
        self._claim(_path(self.model), folder=backend_entry(backend, registry).folder)
        return backend

    def add_job(self, job: Job, paths: list[Any], options: list[str | None]) -> None:
        """The graph's `sources` get every file that the job's arguments name, so that later plans know them too."""
        values = [value for settings in job.recipe.passes.values() for value in settings.values()]
        for name, settings in map(parse, filter(None, [job.backend, *job.recipe.judge.values(), *options])):
            values += [name, *settings.values()]
        named = [path for path in _existing(values) if path.is_file()]  # a folder may be one that a pass writes to
        job.graph.sources += (*_existing(paths), *job.recipe.sources, *named)
        self.add_export(load_backend(job.backend, job.registry), job.graph)

    def add_export(self, backend: Backend, graph: Graph) -> None:
        self.add_inputs(graph.sources)
        if self.model is None:
            return
        output = _path(self.model)
        # A saved run may have been moved, so it knows the float model's files by name and size.
        namesakes = [(output.parent / name, size) for name, size in graph.metadata.get(MODEL_FILES, ())]
        self.add_inputs(file for file, size in namesakes if file.is_file() and file.stat().st_size == size)
        self._declared = list(backend.side_files(graph, output)) if hasattr(backend, "side_files") else []
        self.add_side_files(output, self._declared)

    @contextmanager
    def write(self, path: PathLike, inputs: Iterable[Path] = (), *, folder: bool = False) -> Iterator[Path]:
        """Yield a path of the same name in a scratch folder. On success, all files there move beside `path`.

        With `folder`, the path is an empty folder, and its files join any others that `path` holds.
        """
        path, self.notes = _path(path), []
        self.add_inputs(inputs)
        self._claim(path, folder=folder)
        with disk.scratch_folder(disk.nearest_folder(path.resolve())) as scratch:
            main = scratch / (path.resolve().name if folder else path.name)
            if folder:
                main.mkdir()
            yield main
            moves = destinations(main, path)
            side_files = [place for file, place in moves.items() if file != main]
            self._claim(path, folder=folder)  # it may have appeared meanwhile
            self.add_side_files(path, side_files)
            stale = sorted(self._earlier_side_files(path) - set(side_files)) if moves else []
            for file, place in reversed(moves.items()):  # the main file last, lest it point at what is not there yet
                disk.move(file, place)
        for file in side_files:
            disk.mark(file, path)
        for file in stale:
            file.unlink()
        if stale:
            self.notes.append(f"Removed what the earlier export left: {listing(file.name for file in stale)}.")

    def _earlier_side_files(self, output: Path) -> set[Path]:
        if not output.exists():
            return set()
        declared = self._declared if self.model is not None and output == _path(self.model) else []
        files = {*disk.marked(output), *filter(Path.is_file, declared)}
        return {file for file in files if _identity(file) not in self._inputs and not self._is_another(file, output)}

    def _is_another(self, file: Path, output: Path) -> bool:
        """Whether the file belongs to another output of this run."""
        return self._outputs.get(os.path.realpath(file), (file, output)) != (file, output)

    def _claim(self, path: Path, *, main: Path | None = None, folder: bool = False) -> None:
        real = os.path.realpath(path)
        if self._outputs.setdefault(real, (path, main)) != (path, main):
            raise _clash(path)
        self._refuse_input(path)
        _check_writable(path, Path(real), folder)
        if not (folder or main or Path(real).parent.is_dir()):
            raise InputError(f'the folder "{Path(real).parent}" of the output does not exist')

    def _refuse_input(self, path: Path) -> None:
        if _identity(path) in self._inputs:
            raise InputError(f'the output "{path}" is an input of this run, which is never changed; choose another')


def _check_writable(path: Path, real: Path, folder: bool) -> None:
    if os.path.lexists(real) and not (real.is_dir() if folder else real.is_file()):
        found = "a folder" if real.is_dir() else "a file" if real.is_file() else "no regular file"
        raise InputError(f'the output "{path}" is {found}; give a {"folder" if folder else "file"} name')
    if any(above.exists() and not above.is_dir() for above in real.parents):
        raise InputError(f'a file is in the way of the output "{path}"')
    # The mode counts too, since root may write to anything.
    if real.is_file() and not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222):
        raise InputError(f'the output "{path}" is read-only')
    if not os.access(above := disk.nearest_folder(real), os.W_OK):
        raise InputError(f'the folder "{above}" of the output is not writable')


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _existing(values: Iterable[Any]) -> list[Path]:
    """Those of any values that are paths of something."""
    paths = []
    for value in values:
        with suppress(OSError, RuntimeError):  # text that is too long for a path, or starts as "~nobody" does
            if isinstance(value, str | os.PathLike) and value and _path(value).exists():
                paths.append(_path(value).absolute())
    return paths


def _clash(path: Path) -> InputError:
    return InputError(f'two outputs of this run would both be "{path}"; give them each a path of their own')


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under every name and link."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
