"""Measuring each step by writing the file and running it, where that is quicker than simulating it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from qcore.errors import InputError
from qcore.graph.discrete import held_values
from qcore.pipeline.backend import Backend, Reproducible, load_backend
from qcore.pipeline.evaluator import Run
from qcore.pipeline.job import Job
from qcore.pipeline.opening import open_twin

log = logging.getLogger(__name__)

#: In multiply-adds that need not be simulated: what it costs to write and open any file, and each weight in it.
_FILE_COST, _WEIGHT_COST = 1e10, 6e3


@contextmanager
def by_file_where_it_pays(job: Job) -> Iterator[None]:
    """Inside, the figures of the held-out samples may come from the runtime."""
    backend = load_backend(job.backend, job.registry) if _pays(job) else None
    with job.evaluator.by_file(partial(_open, job, backend) if isinstance(backend, Reproducible) else None):
        yield


def _pays(job: Job) -> bool:
    """It does for large images through few weights. No file can hold values at the float run's."""
    if not job.backend or held_values(job.graph) or (job.device and job.device.type != "cpu"):
        return False
    work = job.work().values()
    products = sum(part.products for part in work) * job.held_out().size
    return products > _FILE_COST + _WEIGHT_COST * sum(part.weights for part in work)


@contextmanager
def _open(job: Job, backend: Backend, values: list[str]) -> Iterator[Run | None]:
    """None where the simulation has to serve."""
    assert isinstance(backend, Reproducible)
    with ExitStack() as stack:
        run = None
        if backend.is_reproducible(job.graph, job.config):
            try:
                run = stack.enter_context(open_twin(job, backend, Path("model"), values)).run
            except InputError as error:
                log.info("the file is simulated: %s", error)
        yield run
