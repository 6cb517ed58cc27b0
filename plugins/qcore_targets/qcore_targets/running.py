"""Running a file in a runtime that may not be installed."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import qcore
from qcore.errors import first_line
from qcore.onnx import FixedSizes, OnnxRunner, QdqReader
from qcore.pipeline import Findings, MissingRuntime, WrittenFile
from qcore.scratch import scratch_folder

Feed = Mapping[str, Any]

#: ONNX Runtime and OpenVINO report their use when they are imported, unless these are set.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
#: What a script is sent for each feed, and prints when it has run that.
_NEXT_FEED = "<qcore: next feed>\n"
_COLOURS = re.compile("\x1b\\[[0-9;]*m")


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def check_installed(module: str, purpose: str) -> None:
    if not is_installed(module):
        raise MissingRuntime(how_to_install(module, purpose))


def how_to_install(module: str, purpose: str) -> str:
    return f'{purpose} needs a package that is missing: "pip install {module.replace("_", "-")}"'


def require(module: str, purpose: str) -> Any:
    """Import a vendor's package."""
    check_installed(module, purpose)
    added = {key: value for key, value in _NO_TELEMETRY.items() if key not in os.environ}
    os.environ.update(added)
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise MissingRuntime(f"{purpose} needs {module}, which cannot be imported: {first_line(error)}") from error
    finally:
        if "CI" in added:  # it means more than this to other tools
            del os.environ["CI"]


@contextmanager
def failures_of(runtime: str, path: Path) -> Iterator[None]:
    """Runtimes raise all kinds of exception over a file that they cannot take."""
    try:
        yield
    except qcore.InputError:
        raise
    except Exception as error:
        cause = _last_words(str(error)) or type(error).__name__
        raise qcore.InputError(f'{runtime} cannot take "{path.name}": {cause}') from error


def _last_words(text: str) -> str:
    return " ".join(text.split())[-400:]


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value for name, value in feed.items()}


def as_tensor(value: Any) -> Any:
    """A copy, as runtimes reuse their buffers. Strings and sequences stay as they are."""
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else value


class StandIn(OnnxRunner):
    """ONNX Runtime, in place of a chip that is not at hand."""

    def __init__(self, file: WrittenFile, chip: str, missing: str = "") -> None:
        try:
            super().__init__(file, stand_in=True)
        except qcore.InputError as error:
            QdqReader(file.path)  # which refuses a damaged file
            raise MissingRuntime(missing or f"it needs {chip} itself, as {error}") from error
        self._chip, self.missing = chip, missing
        self._sizes = FixedSizes(file.graph, {given.name: given.shape for given in self.session.native.get_inputs()})

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._sizes.fit(samples)

    def run(self, feed: Feed) -> dict[str, Any]:
        return self._sizes.run(super().run, feed)

    def inspect(self, feed: Feed) -> Findings:
        note = f"The rules of {self._chip} were checked by reading the file; it was not run on {self._chip}."
        return Findings(notes=[note])


def sizes_of(onnx_graph: qcore.Graph, file: WrittenFile) -> FixedSizes:
    """The sizes that the graph of a written ONNX file fixes."""
    return FixedSizes(file.graph, {name: kind.shape for name, kind in onnx_graph.inputs.items()})


@dataclass(frozen=True)
class Worker:
    """One of the scripts in `workers`, under an interpreter that has the vendor's package."""

    runtime: str
    script: str
    python: str

    def start(self, request: Mapping[str, Any], folder: Path) -> subprocess.Popen[str]:
        script = Path(__file__).with_name("workers") / f"{self.script}.py"
        return subprocess.Popen(
            [self.python, script, json.dumps(request)],
            cwd=folder,
            env=_NO_TELEMETRY | os.environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )

    def call(self, request: Mapping[str, Any], folder: Path, result: str) -> str:
        """Run it in a folder, where it must leave the file `result`. Returns what it printed."""
        with self.start(request, folder) as process:
            log = _COLOURS.sub("", process.communicate()[0])
        if process.returncode or not (folder / result).exists():
            raise qcore.InputError(f"{self.runtime} failed: {_last_words(log)}")
        return log


class WorkerRunner(qcore.Runner):
    """A script that loads a model once, and then turns in.npz into out.npz for each line that it is sent.

    The arrays pass by their position among the inputs and outputs of `graph`.
    """

    def __init__(self, worker: Worker, request: Mapping[str, Any], graph: qcore.Graph) -> None:
        self.runtime, self._worker, self._graph = worker.runtime, worker, graph
        self._log: list[str] = []
        self._resources = ExitStack()
        self.folder = self._resources.enter_context(scratch_folder())
        self._process = self._resources.enter_context(worker.start(request, self.folder))

    def run(self, feed: Feed) -> dict[str, Any]:
        arrays = as_arrays(feed)
        np.savez(self.folder / "in.npz", *(arrays[name] for name in self._graph.inputs))
        self._wait_for_outputs()
        with np.load(self.folder / "out.npz") as found:
            if len(found) != len(self._graph.outputs):
                raise self._failure("did not give every output")
            return dict(zip(self._graph.outputs, map(as_tensor, found.values()), strict=True))

    def _wait_for_outputs(self) -> None:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(OSError):  # it has ended, and its log says why
            os.write(self._process.stdin.fileno(), _NEXT_FEED.encode())
        for line in self._process.stdout:
            self._log.append(line.removesuffix(_NEXT_FEED))
            if line.endswith(_NEXT_FEED):
                return
        raise self._failure("failed")

    def _failure(self, words: str) -> qcore.InputError:
        return qcore.InputError(f"{self._worker.runtime} {words}: {_last_words(self.stop())}")

    def stop(self) -> str:
        """End the script. Returns all that it printed, some of which a vendor's library holds back until then."""
        if self._process.returncode is None:
            self._log.append(self._process.communicate()[0])
        return _COLOURS.sub("", "".join(self._log))

    def close(self) -> None:
        self._process.kill()
        self._resources.close()
