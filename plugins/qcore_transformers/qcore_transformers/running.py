"""A folder of compressed tensors as transformers loads it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec

import torch
from torch import Tensor

from qcore import Graph, InputError, Runner
from qcore.errors import first_line, is_out_of_memory
from qcore.pipeline import MissingRuntime, WrittenFile, stopwatch
from qcore_transformers import origin
from qcore_transformers.capture import first_call
from qcore_transformers.pretrained import quiet

#: The share of the machine's memory that the unpacked weights may take.
_MOST_MEMORY = 0.5


class InTransformers(Runner):
    """transformers unpacks the weights on the first call, and then computes in float32."""

    runtime = "transformers"

    def __init__(self, file: WrittenFile) -> None:
        if find_spec("compressed_tensors") is None:
            raise MissingRuntime('running the folder needs a package that is missing: "pip install compressed-tensors"')
        require_room(file.graph, self.runtime)
        model = origin.model_of(file.graph, "running the folder")
        try:
            _ = model.architecture
        except InputError as error:
            raise MissingRuntime("the folder needs the model's own code, which is not run to measure it") from error
        try:
            self._module = model.load_like(file.path)
        except InputError as error:
            if isinstance(error.__cause__, ImportError):
                raise MissingRuntime(str(error)) from error
            raise
        self._file = file

    def run(self, feed: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        try:
            with quiet():
                return first_call(self._module, {name: value.cpu() for name, value in feed.items()})
        except (RuntimeError, ValueError, IndexError) as error:
            kind = MemoryError if is_out_of_memory(error) else InputError
            raise kind(f'transformers cannot run "{self._file.path}": {first_line(error)}') from error

    def timer(self, feed: Mapping[str, Tensor]) -> Callable[[], float]:
        def milliseconds() -> float:
            usual = torch.get_num_threads()
            torch.set_num_threads(self._file.threads)
            try:
                return stopwatch(self.run, feed)()
            finally:
                torch.set_num_threads(usual)

        return milliseconds

    def close(self) -> None:
        del self._module


def require_room(graph: Graph, runtime: str) -> None:
    """For a runtime that unpacks all weights to float32."""
    if (needed := graph.weight_bytes()) > _MOST_MEMORY * _memory():
        raise MissingRuntime(f"{runtime} would unpack it to {needed / 1e9:.1f} GB, too much for this machine")


def _memory() -> float:
    """The machine's, in bytes. Windows does not say."""
    if sys.platform == "win32":
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
