"""A result as its user will run it: exported, and loaded in ONNX Runtime."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

import qcore
from qcore.onnx import OnnxRunner
from qcore.pipeline import WrittenFile
from qcore.scratch import scratch_folder


class Exported:
    """Calling it maps a feed to `{name: tensor}`, as `Result.run` does."""

    def __init__(self, result: qcore.Result, files: Sequence[Path], runner: qcore.Runner | None) -> None:
        self._result, self._runner = result, runner
        #: The same for equal files, which need not be measured twice.
        self.digest = tuple(map(_digest, files))
        #: Whether the simulation stands in, as ONNX Runtime cannot run the file the way that it is deployed.
        self.simulated = runner is None

    def __call__(self, feed: Any) -> dict[str, Any]:
        return dict((self._runner or self._result).run(self._named(feed)))

    def _named(self, feed: Any) -> dict[str, Any]:
        inputs = self._result.graph.inputs
        if not isinstance(feed, Mapping):
            feed = dict(zip(inputs, feed if isinstance(feed, tuple) else [feed], strict=False))
        if missing := [name for name in inputs if name not in feed]:
            raise qcore.InputError(f'the feed lacks the input "{missing[0]}"; it has {", ".join(feed) or "nothing"}')
        return {
            name: torch.as_tensor(feed[name], dtype=kind.dtype) if kind.dtype else feed[name]
            for name, kind in inputs.items()
        }


@contextmanager
def exported(result: qcore.Result, values: Iterable[str] = ()) -> Iterator[Exported]:
    """The result's file in a scratch folder, with these values among its outputs."""
    if hidden := [name for name in values if name not in result.graph.outputs]:
        result = replace(result, graph=result.graph.copy())
        result.graph.outputs.update(dict.fromkeys(hidden, qcore.ValueType(torch.float32)))
    with scratch_folder() as folder:
        export = result.export(folder / "model.onnx")
        runner = _open(result, export.files[0])
        with closing(runner) if runner else nullcontext():
            yield Exported(result, export.files, runner)


def _open(result: qcore.Result, path: Path) -> qcore.Runner | None:
    """None where the simulation must stand in."""
    native = result.backend.partition(":")[0] == "onnxruntime"
    try:
        runner = OnnxRunner(
            WrittenFile(path, result.graph, result.registry, torch.get_num_threads()), stand_in=not native
        )
    except qcore.InputError:
        if native:
            raise
        return None
    has_codes = any(key.startswith(("qcore.input.", "qcore.output.")) for key in runner.interface.metadata)
    return None if has_codes or (not native and _lacks_rounding(result, path)) else runner


def size_of(result: qcore.Result, ending: str) -> int:
    """The bytes that a result's export deploys."""
    with scratch_folder() as folder:
        return result.export(folder / f"model{ending}").size


def _lacks_rounding(result: qcore.Result, path: Path) -> bool:
    """Whether the file is a float model, whose scales are in a table beside it."""
    if all(port.value(result.graph) in result.graph.constants for port, _ in result.config.items()):
        return False
    return all(node.op_type != "QuantizeLinear" for node in onnx.load(path, load_external_data=False).graph.node)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
