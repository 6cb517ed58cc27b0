"""A model in ONNX Runtime, with tensors in and out, and its failures as sentences."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx import ModelProto

from qcore.errors import InputError, first_line, is_out_of_memory
from qcore.graph.graph import Graph
from qcore.graph.tensors import to_numpy, to_torch
from qcore.graph.writing import to_onnx
from qcore.pipeline.runner import MissingRuntime

Model = Graph | ModelProto | str | os.PathLike[str]
Libraries = Iterable[str | os.PathLike[str]]

#: What the runtime says of a model that needs a kernel, an operator, an opset or a format that this build lacks.
_LACKING = (
    "NOT_IMPLEMENTED",
    "is not a registered function/op",
    "*guarantees* support",
    "Unsupported model IR",
)


def has_runtime() -> bool:
    return find_spec("onnxruntime") is not None


def import_runtime() -> Any:
    """The onnxruntime module, which is an extra, with its usage reports off."""
    if not has_runtime():
        raise MissingRuntime('ONNX Runtime is missing: "pip install onnxruntime"')
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Session:
    """A file, graph or ONNX model in ONNX Runtime: on one CPU thread, and otherwise as a default session runs it.

    `settings` are the runtime's configuration entries, and `configure` may change its `SessionOptions` in any other
    way. What the runtime cannot load or run is an `InputError`.
    """

    def __init__(
        self,
        model: Model,
        *,
        custom_ops: Libraries = (),
        optimize: bool = True,
        threads: int = 1,
        settings: Mapping[str, str] | None = None,
        providers: Sequence[str] = ("CPUExecutionProvider",),
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        runtime = import_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key, value in (settings or {}).items():
            options.add_session_config_entry(key, value)
        for library in custom_ops:
            with _failures(f'the custom-op library "{library}" cannot be loaded'):
                options.register_custom_ops_library(str(Path(library).resolve()))
        if configure:
            configure(options)
        if isinstance(model, Graph):
            model = to_onnx(model)
        source = model.SerializeToString() if isinstance(model, ModelProto) else os.fspath(model)
        self._name = "the model" if isinstance(model, ModelProto) else f'"{model}"'
        with _failures(f"ONNX Runtime cannot load {self._name}"):
            #: The runtime's own `InferenceSession`.
            self.native = runtime.InferenceSession(source, options, providers=providers, enable_fallback=False)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name."""
        values = self.call(as_arrays(feed))
        return {output.name: to_torch(value) for output, value in zip(self.native.get_outputs(), values, strict=True)}

    def call(self, arrays: Mapping[str, Any]) -> list[Any]:
        """As `run`, on the runtime's own arrays."""
        try:
            values: list[Any] = self.native.run(None, arrays)
        except Exception as error:
            raise _failure(f"ONNX Runtime cannot run {self._name}", error) from error
        return values


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_numpy(value) for name, value in feed.items()}


@contextmanager
def _failures(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's exceptions share no base class
        raise _failure(problem, error) from error


def _failure(problem: str, error: Exception) -> Exception:
    message = f"{problem}: {first_line(error)}"
    if is_out_of_memory(error):
        return MemoryError(message)
    return MissingRuntime(message) if any(sign in str(error) for sign in _LACKING) else InputError(message)
