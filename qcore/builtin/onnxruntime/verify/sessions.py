"""Models in ONNX Runtime, on one thread, with its failures as sentences."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto

from qcore.builtin.onnxruntime.fallback import import_runtime
from qcore.errors import InputError, first_line
from qcore.graph.tensors import to_numpy, to_torch

Libraries = Iterable[str | os.PathLike[str]]


class Session:
    """A file as a user would run it. `edited` stands in for its content, and finds external weights beside it."""

    def __init__(
        self,
        path: Path,
        custom_ops: Libraries = (),
        *,
        edited: ModelProto | None = None,
        optimized_copy: Path | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.path, runtime = path, import_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        entries = dict(settings or {})
        if edited:
            entries["session.model_external_initializers_file_folder_path"] = str(path.absolute().parent)
        if optimized_copy:
            # The last level only changes memory layouts, and renames nodes as it does.
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(optimized_copy)
            entries["session.optimized_model_external_initializers_file_name"] = "weights"  # else 2 GB is the limit
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        for library in custom_ops:
            try:
                options.register_custom_ops_library(str(Path(library).resolve()))
            except Exception as error:  # the runtime's exceptions share no base class
                raise InputError(f'the custom-op library "{library}" cannot be loaded: {first_line(error)}') from error
        try:
            source = edited.SerializeToString() if edited else str(path)
            self._session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f'ONNX Runtime cannot load "{path}": {first_line(error)}') from error

    def call(self, arrays: Mapping[str, Any]) -> list[Any]:
        """One run with no conversion around it, to be timed."""
        try:
            return list(self._session.run(None, arrays))
        except Exception as error:
            raise InputError(f'ONNX Runtime cannot run "{self.path}": {first_line(error)}') from error

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        outputs = zip(self._session.get_outputs(), self.call(as_arrays(feed)), strict=True)
        return {output.name: to_torch(value) for output, value in outputs}


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_numpy(value) for name, value in feed.items()}
