"""The interface of a backend, and finding one by name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from qcore.errors import InputError
from qcore.execute.samples import Feed
from qcore.graph.graph import Graph
from qcore.pipeline.plan import FilePlan
from qcore.pipeline.recipe import Recipe
from qcore.pipeline.runner import Findings, MissingRuntime, Runner, WrittenFile
from qcore.plugin import catalog, options
from qcore.plugin.entries import BackendEntry
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig
from qcore.quant.target import Target

if TYPE_CHECKING:
    from qcore.pipeline.job import Job
    from qcore.pipeline.result import Export, Result

#: Runtimes that no file of ours leads to, with what to do instead.
_NO_ROUTE = {
    "coreml": "coremltools reads no ONNX file, so quantize with that package, or write a .tflite file for iOS",
    "executorch": "ExecuTorch reads no ONNX file, so use its own quantizer, or write a .tflite file for a phone",
}
#: Endings of formats that no backend of ours writes, likewise.
_FOREIGN_ENDINGS = {
    (".pt", ".pt2", ".pth", ".safetensors", ".ort", ".engine", ".plan", ".dlc", ".xmodel", ".hef"): (
        "write an .onnx file, and convert that with the runtime's own tool"
    ),
    (".mlmodel", ".mlpackage", ".mlpackage/"): _NO_ROUTE["coreml"],
    (".pte",): _NO_ROUTE["executorch"],
}


@runtime_checkable
class Backend(Protocol):
    """A table of rules, and a writer.

    It may also meet any of these protocols of `qcore.pipeline`: `Runnable` or `Timeable`, `Reproducible`, `Locating`,
    `Checking`, `Screening`, `WithInputs`, `WithSideFiles`, `WithCompanions`, `KeepsParts`, `WithVariants` and
    `WithCard`.

    `write` is given a path in a scratch folder, and all that it writes there is moved into place together. With
    `folder=True` in its entry, that path is an empty folder that exists. Without `endings`, a backend is chosen only by
    `--backend`, in `verify` too.
    """

    @property
    def target(self) -> Target:
        """The rules of its runtime."""

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        """Write `path`, and any side files beside it, leaving graph and config as they are. Return notes for the user.

        They are in a scratch folder, and are moved into place together once this returns. For a backend whose entry
        has `folder`, `path` is an empty folder.
        """


@runtime_checkable
class Runnable(Protocol):
    """A backend that can run its files."""

    def open(self, file: WrittenFile) -> Runner:
        """The file in its runtime. Raise `MissingRuntime` if that is not installed, or else an `InputError`."""


@runtime_checkable
class Timeable(Runnable, Protocol):
    """A backend whose runtime also runs the float model, so that the summary can compare their speed.

    A model with over 1 GiB of float weights is not timed, unless the backend's `most_timed_bytes` allows it.
    """

    def open_float(self, file: WrittenFile, scratch: Path) -> Runner:
        """The float model that a file was made from. `scratch` is an empty folder, which outlasts the runner."""


@runtime_checkable
class Reproducible(Runnable, Protocol):
    """A backend whose files may stand in for the simulation in `step-back`, as they are quick to write and to open."""

    def is_reproducible(self, graph: Graph, config: QuantConfig) -> bool:
        """Whether this one computes what the simulation does on every CPU, float rounding aside."""


@runtime_checkable
class Locating(Protocol):
    """A backend that finds the fault in a wrong file itself, as its runtime cannot be asked for inner values."""

    def first_wrong_layer(self, job: Job, path: Path, feed: Feed) -> str | None:
        """The layer or tensor at which the file departs from the job's simulation, or None if that cannot be told."""


@runtime_checkable
class Checking(Protocol):
    """A backend with rules of its own for a file."""

    def check(self, file: WrittenFile) -> Findings:
        """What reading the file shows, without running it."""


@runtime_checkable
class Screening(Protocol):
    """A backend that can refuse a run before its model is read."""

    def validate(self, model: Any, data: Any, recipe: Recipe) -> None:
        """Raise an `InputError` for what `quantize` was given, if it cannot be written."""


@runtime_checkable
class WithInputs(Protocol):
    """A backend that reads files of the user's, which no output may replace."""

    @property
    def inputs(self) -> Sequence[Path]:
        """Those files."""


@runtime_checkable
class WithSideFiles(Protocol):
    """A backend that says what else it writes, so that a clash is refused before the work and not after it."""

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        """The paths that `write` may fill beside `path`, or in it."""


@runtime_checkable
class WithCompanions(Protocol):
    """A backend that also writes files for a vendor's tools. They are not deployed, and do not count for the size."""

    @property
    def companions(self) -> Sequence[str]:
        """Glob patterns for those files."""


@runtime_checkable
class KeepsParts(Protocol):
    """A backend that writes parts of the model that its graph lacks, such as a vision tower."""

    def left_out(self, graph: Graph) -> list[str]:
        """Those of `graph.left_out` that the file lacks too."""


class Variant(NamedTuple):
    """One of several files that a backend is asked for."""

    #: As `NAME[:key=value,…]`, with the options for this file alone.
    backend: str
    #: False for a format so fine that the passes of the stage `tune` are not worth their time beside the other files.
    tuned: bool = True


@runtime_checkable
class WithVariants(Protocol):
    """A backend of single files that also takes a folder as its output, for one file or for several.

    Each is quantized by a job of its own. They share the model, the samples and any synthetic ones.
    """

    @property
    def variants(self) -> Sequence[Variant]:
        """Those that its options ask for. Empty if they ask for one file."""

    def file_name(self, graph: Graph, recipe: Recipe) -> str:
        """What its one file is called in a folder."""


@runtime_checkable
class WithCard(Protocol):
    """A backend whose folders get a README.md, unless they hold one of the user's."""

    def card(self, result: Result, exports: Sequence[Export], earlier: str) -> str:
        """Its text, once the files are measured. `earlier` is the one that it replaces, or ""."""


@runtime_checkable
class _WithVerify(Protocol):
    def verify(self) -> object: ...


def refuse_old_verify(backend: Backend, name: str) -> None:
    """Nothing calls that method, so the backend's own checks would be skipped without a word."""
    if isinstance(backend, _WithVerify):
        raise InputError(
            f'the backend "{name}" has a method "verify", which qcore no longer calls; replace it with "open(file)", '
            'which returns a qcore.Runner, and for its rules with "check(file)", which returns qcore.pipeline.Findings'
        )


def open_runner(backend: Backend | Runnable, file: WrittenFile) -> Runner:
    """The file in the backend's runtime. It raises `MissingRuntime` where that is not at hand."""
    if not isinstance(backend, Runnable):
        raise MissingRuntime("the backend cannot run its files")
    runner = backend.open(file)
    if not isinstance(runner, Runner):
        raise InputError(f'{type(backend).__name__}.open must return a subclass of qcore.Runner with a "runtime"')
    return runner


def companions_among(files: Iterable[Path], backend: Backend) -> tuple[Path, ...]:
    patterns = backend.companions if isinstance(backend, WithCompanions) else ()
    return tuple(file for file in files if any(map(file.match, patterns)))


def backend_entry(text: str | os.PathLike[str], registry: Registry) -> BackendEntry:
    """The entry of `NAME[:key=value,…]`."""
    name = options.parse(os.fspath(text))[0]
    entry = registry.find_backend(name)
    if entry is None and name.casefold() in _NO_ROUTE:
        raise InputError(f'there is no backend "{name}"; {_NO_ROUTE[name.casefold()]}')
    return entry or registry.get(BackendEntry, name)


def load_backend(text: str | os.PathLike[str], registry: Registry) -> Backend:
    """The backend that `NAME[:key=value,…]` stands for."""
    (name, settings), entry = options.parse(os.fspath(text)), backend_entry(text, registry)
    arguments = () if entry.name == name else (name,)
    backend: Backend = options.build(entry.load(), settings, f'the backend "{name}"', *arguments)
    return backend


def load_writer(text: str, registry: Registry) -> Backend:
    """As `load_backend`, for a run. One that only serves `verify` needs neither a target nor a writer."""
    backend, name = load_backend(text, registry), options.parse(text)[0]
    if not (isinstance(backend, Backend) and isinstance(backend.target, Target)):
        raise InputError(
            f'the backend "{name}" needs an attribute "target" that is a qcore.Target, and a method "write"'
        )
    return backend


def holds_variants(output: str | os.PathLike[str] | None, backend: str, registry: Registry) -> bool:
    """Whether an output is a folder for the files of a backend `WithVariants`."""
    is_folder = output is not None and (_ends_with(output, ["/"]) or Path(output).expanduser().is_dir())
    return is_folder and isinstance(load_backend(backend, registry), WithVariants)


def variant_path(
    folder: str | os.PathLike[str], backend: str, graph: Graph, recipe: Recipe, registry: Registry
) -> Path:
    writer = load_backend(backend, registry)
    assert isinstance(writer, WithVariants)
    return Path(folder).expanduser() / writer.file_name(graph, recipe)


def plan_export(plan: FilePlan, backend: str, graph: Graph, recipe: Recipe, registry: Registry) -> None:
    """Check the files that a backend will write against the plan's inputs and what exists."""
    plan.add_sources(graph)
    if plan.model is not None:
        writer, output = load_backend(backend, registry), Path(plan.model).expanduser()
        plan.add_inputs(writer.inputs if isinstance(writer, WithInputs) else ())
        side_files = writer.side_files(graph, output) if isinstance(writer, WithSideFiles) else []
        if holds_variants(plan.model, backend, registry):
            plan.add_output(variant_path(output, backend, graph, recipe, registry))
        else:
            plan.describe_model(folder=backend_entry(backend, registry).folder, side_files=side_files)
    plan.check()


def default_backend(registry: Registry) -> str:
    for entry in registry.entries(BackendEntry):
        if entry.default:
            return entry.name
    raise InputError("no backend is the default; choose one with --backend")


def backend_for(output: str | os.PathLike[str], registry: Registry) -> str | None:
    """The backend that an output's ending singles out. None for one of the default's, which many backends write.

    A folder's ending is "/".
    """
    entries = _writers_of(output, registry)
    names = [] if any(entry.default for entry in entries) else [entry.name for entry in entries]
    if len(names) > 1:
        raise InputError(f'the backends {" and ".join(names)} each write "{output}"; choose one with --backend')
    return names[0] if names else None


def choose_backend(output: str | os.PathLike[str] | None, asked: str | None, usual: str, registry: Registry) -> str:
    """The backend that was asked for, or else the usual or default one, unless the ending is of another's format.

    A backend that names no endings may write any format, and is trusted.
    """
    chosen = asked or usual or default_backend(registry)
    entry = backend_entry(chosen, registry)
    if output is not None and _ends_with(output, [".qcore"]):
        raise InputError(f'"{output}" is the name of a saved run; give it to --save, and a model\'s name to -o')
    if output is None or not entry.endings or _ends_with(output, entry.endings):
        return chosen
    if (asked or usual) and holds_variants(output, chosen, registry):
        return chosen
    if _writers_of(output, registry):
        other = backend_for(output, registry) or default_backend(registry)
        if asked:
            raise InputError(f'the backend "{entry.name}" does not write "{output}"; the backend "{other}" does')
        return other
    missing = f'no installed backend writes the format of "{output}"'
    for package, endings in catalog.endings().items():
        if _ends_with(output, endings):
            raise InputError(f"{missing}; install {package}: {catalog.install_hint(package)}")
    for foreign, instead in _FOREIGN_ENDINGS.items():
        if _ends_with(output, foreign):
            raise InputError(f"{missing}; {instead}")
    return chosen


def _writers_of(output: str | os.PathLike[str], registry: Registry) -> list[BackendEntry]:
    return [entry for entry in registry.entries(BackendEntry) if _ends_with(output, entry.endings)]


def _ends_with(output: str | os.PathLike[str], endings: Sequence[str]) -> bool:
    return os.fspath(output).casefold().replace(os.sep, "/").endswith(tuple(map(str.casefold, endings)))
