"""One plan of all the files that a run reads and writes."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qcore import scratch
from qcore.errors import InputError
from qcore.files import files_in
from qcore.graph.graph import Graph
from qcore.pipeline import records, replacing

PathLike = str | os.PathLike[str]


@dataclass
class Written:
    """What one `FilePlan.write` has done."""

    #: The output first, or of a folder its ONNX files.
    files: list[Path] = field(default_factory=list)
    #: The files that it found in the output's place, and has not replaced by others.
    removed: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Output:
    path: Path
    folder: bool
    #: The files that may come beside it, or in it.
    side_files: list[Path]


class FilePlan:
    """The files that one run reads and writes. Each is checked against the rest as it is added, before any work.

    `model` is where the model is to be exported. Give the plan to `quantize`, which chooses the backend by that ending
    and adds the run's inputs, and then to `export`. Without a plan, `export` makes the same checks after the work.

    - An output replaces only what qcore wrote under that name, unchanged since. With `force` it replaces other files.
    - Nothing replaces an input, another output, or what is read-only or no regular file. The inputs are the model, its
      weights, the samples, and any recipe, table or script, under any name. A saved run still knows them.
    - What an earlier export left, and the new one lacks, is removed and named in the summary. Your own files stay.
    - If the output is a link, its target is written. A link inside a folder is replaced, and never followed.
    - If the model's external weights are rewritten during the run, an error names the file.

    A folder lists its files in `.qcore-files`. Single files are listed in `qcore/exports` of `$XDG_CACHE_HOME` or
    `~/.cache`, and a quantized ONNX file or a saved run is also known by what it holds, on any machine.

    All is written in a scratch folder first, so a run that fails or is killed leaves what was there. The next run in
    that folder removes the partial copy. Old and new files never stand together:

    - A file or a folder is swapped in whole. Except on Linux a folder takes two renames, and after a kill between them
      the next run puts the old one back.
    - The working folder, a mount point, and a folder that holds other folders of yours cannot be swapped. There, and
      where a file has side files, the old files go before the new ones come.
    """

    def __init__(self, model: PathLike | None = None, *, force: bool = False) -> None:
        self.model, self.force = model, force
        #: What the last `write` did.
        self.written = Written()
        self._inputs: set[tuple[int, int] | None] = set()
        self._input_stamps: set[str] = set()
        self._outputs: dict[Path, _Output] = {}
        #: By its real path, the name of each file to write, and its output if it is a side file.
        self._claims: dict[str, tuple[Path, Path | None]] = {}
        if model is not None:  # it is checked once the backend is known, which says whether it is a folder
            self._claims[os.path.realpath(_path(model))] = _path(model), None

    def add_inputs(self, paths: Iterable[PathLike]) -> None:
        """Protect files that the run reads."""
        self._inputs.update(filter(None, (_identity(_path(path)) for path in paths)))
        for path, _ in self._claims.values():
            self._refuse_input(path)

    def add_sources(self, graph: Graph) -> None:
        """Protect all that a graph was made from."""
        self._input_stamps |= graph.source_stamps
        self.add_inputs(graph.sources)

    def add_output(self, path: PathLike, *, folder: bool = False, side_files: Iterable[Path] = ()) -> None:
        """Claim a further output, with the files that may come beside it or in it."""
        if os.path.realpath(_path(path)) in self._claims:
            raise _clash(_path(path))
        self._declare(_Output(_path(path), folder, list(side_files)))

    def describe_model(self, *, folder: bool, side_files: Iterable[Path] = ()) -> None:
        """Say what the backend will write for `model`."""
        if self.model is not None:
            self._declare(_Output(_path(self.model), folder, list(side_files)))

    def check(self) -> None:
        """Refuse any output that would replace what it must not. Call it once all inputs are known."""
        for output in self._outputs.values():
            self._replaced_by(output)

    @contextmanager
    def write(self, path: PathLike, made_from: Graph | None = None, *, folder: bool = False) -> Iterator[Path]:
        """Yield a path of the same name in a scratch folder. On success, all files there move beside `path`.

        With `folder`, the path is an empty folder, which takes the place of `path`.
        """
        path = _path(path)
        if made_from:
            self.add_sources(made_from)
        output = self._outputs.get(path, _Output(path, folder, []))
        self._declare(output)
        self._replaced_by(output)
        real = path.resolve()
        if folder:
            scratch.clear_killed_runs(real)
        parent = real if folder and replacing.must_stay(real) else _nearest_folder(real.parent)
        with scratch.scratch_folder(parent, subject=path) as root:
            new = root / (real.name if folder else path.name)
            if folder:
                new.mkdir()
            yield new
            home, new_home = (path, new) if folder else (path.parent, root)
            files = sorted(files_in(new_home), key=lambda file: (file != new, file.suffix != ".onnx"))
            moves = {file: home / file.relative_to(new_home) for file in files}
            self.written = Written(list(moves.values()))
            if not moves:
                return
            output = _Output(path, folder, [*output.side_files, *(moves[file] for file in files if file != new)])
            self._declare(output)
            old = self._replaced_by(output)
            self.written.removed = sorted(old - set(moves.values()))
            if folder:
                replacing.replace_folder(new, path, moves, old)
            else:
                replacing.replace_files(path, moves, old)

    def _declare(self, output: _Output) -> None:
        real = Path(os.path.realpath(output.path))
        self._claim(output.path, folder=output.folder)
        is_inside_model = self.model is not None and real.parent == Path(os.path.realpath(_path(self.model)))
        if not (output.folder or real.parent.is_dir() or is_inside_model):
            raise InputError(f'the folder "{real.parent}" of the output does not exist')
        for file in output.side_files:
            self._claim(file, output.path)
            if output.folder and not file.parent.resolve().is_relative_to(real):
                raise InputError(f'a link is in the way of the output "{file}"')
        self._outputs[output.path] = output

    def _replaced_by(self, output: _Output) -> set[Path]:
        """The existing files that an output replaces or outdates, if it may."""
        ours = records.written_by_qcore(output.path, folder=output.folder)
        taken = [file for file in (output.path, *output.side_files) if file.is_file()]
        # Replacing the config of the run's own model would ruin that as well as replacing its weights.
        neighbours = output.path.iterdir() if output.folder and set(taken) - ours else ()
        for file in (*taken, *filter(Path.is_file, neighbours)):
            if self._input_stamps & records.stamps_of(file):
                raise InputError(f'"{file}" is an input of the saved run, and is never changed; choose another output')
        for file in taken:
            if file not in ours and not self.force:
                raise InputError(
                    f'"{file}" exists, and qcore has no record of writing it as it is now; '
                    "choose another output, or pass --force to replace it"
                )
        return {*taken, *(file for file in ours if self._is_free(file, output.path))}

    def _claim(self, path: Path, output: Path | None = None, *, folder: bool = False) -> None:
        real = os.path.realpath(path)
        if self._claims.setdefault(real, (path, output)) != (path, output):
            raise _clash(path)
        self._refuse_input(path)
        _check_writable(path, Path(real), folder)

    def _refuse_input(self, path: Path) -> None:
        if _identity(path) in self._inputs:
            raise InputError(f'the output "{path}" is an input of this run, which is never changed; choose another')

    def _is_free(self, file: Path, output: Path) -> bool:
        """Whether a file of an earlier export is neither an input of this run nor another of its outputs."""
        is_another = self._claims.get(os.path.realpath(file), (file, output)) != (file, output)
        return not (is_another or _identity(file) in self._inputs or self._input_stamps & records.stamps_of(file))


def _check_writable(path: Path, real: Path, folder: bool) -> None:
    if os.path.lexists(real) and not (real.is_dir() if folder else real.is_file()):
        found = "a folder" if real.is_dir() else "a file" if real.is_file() else "no regular file"
        wanted = "a folder" if folder else "a file"
        raise InputError(f'the output "{path}" is {found}, and this run writes {wanted}; choose another name')
    if any(above.exists() and not above.is_dir() for above in real.parents):
        raise InputError(f'a file is in the way of the output "{path}"')
    if is_read_only(real):
        raise InputError(f'the output "{path}" is read-only')
    if sys.platform == "win32" and real.is_file() and _is_held_open(real):
        raise InputError(f'the output "{path}" is open in a program, so Windows cannot replace it; close it first')
    if not os.access(above := _nearest_folder(real), os.W_OK):
        raise InputError(f'the folder "{above}" of the output is not writable')


def is_read_only(file: Path) -> bool:
    """The mode counts too, since root may write to anything."""
    return file.is_file() and not (os.access(file, os.W_OK) and file.stat().st_mode & 0o222)


def _is_held_open(file: Path) -> bool:
    """Windows refuses to rename an open file, even to its own name."""
    try:
        file.rename(file)
    except PermissionError:
        return True
    return False


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _path(path: PathLike) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(f'"{path}" starts with no known home folder; yours is "~/"') from None


def _clash(path: Path) -> InputError:
    return InputError(f'two outputs of this run would both be "{path}"; give them each a path of their own')


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under every name and link."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
