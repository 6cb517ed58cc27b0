"""A job's file in its runtime, with any inner values that are to be judged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError
from qcore.execute.samples import Feed, Samples
from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType
from qcore.pipeline.backend import Backend, open_runner
from qcore.pipeline.job import Job
from qcore.pipeline.runner import MissingRuntime, Runner, WrittenFile
from qcore.scratch import scratch_folder


def with_outputs(graph: Graph, values: Iterable[str]) -> Graph:
    """A graph that also gives these float values."""
    hidden = [name for name in values if name not in graph.outputs]
    if not hidden:
        return graph
    showing = graph.copy()
    showing.outputs.update(dict.fromkeys(hidden, ValueType(torch.float32)))
    return showing


@contextmanager
def open_showing(job: Job, backend: Backend, path: Path, values: Iterable[str]) -> Iterator[Runner]:
    """The file at `path`. Values that it keeps to itself, such as the scores before an ArgMax, come from a twin of it.

    It raises `MissingRuntime` where the two cannot be run here.
    """
    file = WrittenFile(path, job.graph, job.registry, torch.get_num_threads())
    with ExitStack() as stack:
        runner = stack.enter_context(closing(open_runner(backend, file)))
        if runner.missing:
            raise MissingRuntime(runner.missing)
        if hidden := [name for name in values if name not in job.graph.outputs]:
            try:
                runner = _Joined(runner, stack.enter_context(open_twin(job, backend, path, hidden)))
            except InputError as error:
                raise MissingRuntime(f"the values that its outputs are chosen by cannot be shown: {error}") from error
        yield runner


@contextmanager
def open_twin(job: Job, backend: Backend, path: Path, values: Iterable[str]) -> Iterator[Runner]:
    """The model at `path`, written once more with these inner values among its outputs."""
    with scratch_folder() as scratch:
        twin = WrittenFile(scratch / f"model{path.suffix}", with_outputs(job.graph, values), job.registry)
        if path.is_dir():
            twin.path.mkdir()
        backend.write(twin.graph, job.config, twin.path, job.registry)
        with closing(open_runner(backend, twin)) as runner:
            yield runner


class _Joined(Runner):
    """The outputs of a file, and the inner values of its twin."""

    def __init__(self, file: Runner, twin: Runner) -> None:
        self._file, self._twin = file, twin
        self.runtime, self.is_stand_in = file.runtime, file.is_stand_in

    def run(self, feed: Feed) -> Mapping[str, Any]:
        return {**self._twin.run(feed), **self._file.run(feed)}

    def accepted(self, samples: Samples) -> Samples:
        return self._file.accepted(samples)
