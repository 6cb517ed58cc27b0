"""A result as its user will run it: exported, and loaded in ONNX Runtime."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

import qcore
from qcore.onnx import Session


class Exported:
    """Calling it maps a feed to `{name: tensor}`, as `Result.run` does."""

    def __init__(self, result: qcore.Result, files: Sequence[Path], libraries: Iterable[str]) -> None:
        self._result, path = result, files[0]
        self._session: Session | None = None
        #: The same for equal files, which need not be measured twice.
        self.digest = tuple(map(_digest, files))
        native = result.backend.partition(":")[0] == "onnxruntime"
        try:
            # For another target, fused kernels would add faults, such as saturation, that it does not have.
            session = Session(path, custom_ops=libraries, optimize=native, threads=torch.get_num_threads())
        except qcore.InputError:
            if native:
                raise
            return
        if not native and _lacks_rounding(result, path):
            return
        declared = result.graph.inputs | result.graph.outputs
        ends = (
            (end.type, declared.get(end.name)) for end in (*session.native.get_inputs(), *session.native.get_outputs())
        )
        if not any("int" in found and kind and kind.dtype == torch.float32 for found, kind in ends):
            self._session = session

    @property
    def simulated(self) -> bool:
        """Whether the simulation stands in, as ONNX Runtime cannot run the file the way that it is deployed."""
        return self._session is None

    def __call__(self, feed: Any) -> dict[str, Any]:
        feed = self._named(feed)
        return (self._session or self._result).run(feed)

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
    with tempfile.TemporaryDirectory(prefix="qcore-search-", ignore_cleanup_errors=True) as folder:
        export = result.export(Path(folder, "model.onnx"))
        yield Exported(result, export.files, result.graph.custom_ops)


def size_of(result: qcore.Result, ending: str) -> int:
    """The bytes that a result's export deploys."""
    with tempfile.TemporaryDirectory(prefix="qcore-search-") as folder:
        return result.export(Path(folder, f"model{ending}")).size


def _lacks_rounding(result: qcore.Result, path: Path) -> bool:
    """Whether the file is a float model, whose scales are in a table beside it."""
    if all(port.value(result.graph) in result.graph.constants for port, _ in result.config.items()):
        return False
    return all(node.op_type != "QuantizeLinear" for node in onnx.load(path, load_external_data=False).graph.node)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
