"""What the core asks of whoever judges a job's accuracy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from qcore.errors import InputError
from qcore.execute.executor import Executor, Watch
from qcore.execute.samples import Batch

if TYPE_CHECKING:
    from qcore.pipeline.job import Job

_NO_JUDGE = 'no plugin offers the service "judge"'


class Judge:
    """This one measures nothing. The service "judge" extends it."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def validate(self) -> None:
        """Look at the recipe and the samples, before any pass."""

    def values(self) -> list[str]:
        """The values that must stay accurate."""
        return list(self.job.graph.outputs)

    def check(self) -> dict[str, Any]:
        """The `Fidelity` of each output and each of the `values`, on the held-out samples."""
        return {}

    def scores(self) -> Any:
        """The `Scorecard` of the same values and samples."""
        raise InputError(_NO_JUDGE)

    def scorecard(self) -> Any:
        """An empty `Scorecard` with the same metrics, for other samples or for a file's outputs."""
        raise InputError(_NO_JUDGE)

    def loss(self, feed: Mapping[str, Any], reference: Mapping[str, Any], found: Mapping[str, Any]) -> torch.Tensor:
        """The metrics' smooth loss of one batch's `values`, without padding. It is about 1 at the floor."""
        raise InputError(_NO_JUDGE)

    def report(self) -> tuple[list[dict[str, Any]], list[str]]:
        """JSON data on each output, and warnings."""
        return [], []

    def run_in_float(self, executor: Executor, batch: Batch, values: Sequence[str], watch: Watch) -> None:
        """One batch of a pass's sweep, from which a judge may keep the float outputs."""
        with torch.no_grad():
            executor.run(batch.read(), values, watch=watch)

    @contextmanager
    def running(self, name: str, step: Any) -> Iterator[None]:
        """Around each pass."""
        yield

    @contextmanager
    def transforming(self) -> Iterator[None]:
        """Around the passes that may change the float model's function."""
        yield
