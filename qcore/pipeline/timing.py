"""Timing a quantized file against its float model."""

from __future__ import annotations

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from qcore.errors import InputError
from qcore.execute.samples import Batch
from qcore.graph.writing import write_onnx
from qcore.pipeline.backend import Backend, Timeable, open_runner
from qcore.pipeline.job import Job
from qcore.pipeline.runner import WrittenFile
from qcore.scratch import scratch_folder

log = logging.getLogger(__name__)

_FEWEST_PAIRS, _MOST_PAIRS = 3, 200
#: A summary takes a glance, where `verify` measures.
_GLANCE_SECONDS = 0.1
#: Beyond this, loading both models would take more memory than quantizing did.
_MOST_BYTES = 1 << 30

Call = Callable[[], object]


def time_export(job: Job, backend: Backend, path: Path, example: Batch) -> dict[str, float]:
    """The report's figures on speed, on one sample. Empty unless the backend's runtime is here and runs the file."""
    graph = job.graph
    if not isinstance(backend, Timeable):
        return {}
    if sum(tensor.nbytes for tensor in graph.constants.values()) > _MOST_BYTES or graph.custom_ops:
        return {}
    feed = example.read()
    with scratch_folder() as scratch:
        original = next((file for file in graph.sources[:1] if file.suffix.casefold() == ".onnx"), None)
        if original is None or graph.annotations.was_cut:
            write_onnx(graph, original := scratch / "float.onnx")
        try:
            with (
                closing(backend.open_float(WrittenFile(original, graph, job.registry))) as before,
                closing(open_runner(backend, WrittenFile(path, graph, job.registry))) as after,
            ):
                figures = measure([(partial(before.run, feed), partial(after.run, feed))], _GLANCE_SECONDS)
        except InputError as error:
            log.info("speed was not measured: %s", error)
            return {}
    return figures | {"timed_batch": example.size}


def measure(pairs: Sequence[tuple[Call, Call]], seconds: float = 1.5) -> dict[str, float]:
    """Time float and quantized calls back to back, so that other work on the machine slows both alike."""
    for call in itertools.chain(*pairs):
        call()  # the first run on a shape allocates
    times: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    for before, after in itertools.islice(itertools.cycle(pairs), _MOST_PAIRS):
        times.append((_milliseconds(before), _milliseconds(after)))
        if len(times) >= _FEWEST_PAIRS and time.perf_counter() > deadline:
            break
    return {
        "float_ms": round(statistics.median(before for before, _ in times), 4),
        "quantized_ms": round(statistics.median(after for _, after in times), 4),
        "speedup": round(statistics.median(before / after for before, after in times), 3),
    }


def _milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3
