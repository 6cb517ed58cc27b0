"""Timing a quantized file against its float model."""

from __future__ import annotations

import itertools
import logging
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from qcore.errors import InputError
from qcore.execute.samples import Batch
from qcore.pipeline.backend import Backend, Timeable, open_runner
from qcore.pipeline.job import Job
from qcore.pipeline.runner import Timer, WrittenFile
from qcore.scratch import scratch_folder

log = logging.getLogger(__name__)

_FEWEST_PAIRS, _MOST_PAIRS = 3, 200
#: A summary takes a glance, where `verify` measures.
_GLANCE_SECONDS = 0.1
#: Runs that are this long vary little, so one pair of them is enough.
_LONG_SECONDS = 2.0
#: Beyond this, loading both models would take more memory than quantizing did.
_MOST_BYTES = 1 << 30


@runtime_checkable
class _WithOwnLimit(Protocol):
    most_timed_bytes: int


def time_export(job: Job, backend: Backend, path: Path, example: Batch) -> dict[str, Any]:
    """The report's figures on speed, on one sample. Empty unless the backend's runtime is here and runs both models."""
    most_bytes = backend.most_timed_bytes if isinstance(backend, _WithOwnLimit) else _MOST_BYTES
    if not isinstance(backend, Timeable) or job.graph.weight_bytes() > most_bytes:
        return {}
    file, feed = WrittenFile(path, job.graph, job.registry), example.read()
    try:
        with scratch_folder() as scratch, closing(open_runner(backend, file)) as after:
            if after.is_stand_in:
                return {}
            as_given = replace(file, graph=job.baseline or job.graph)
            with closing(backend.open_float(as_given, scratch)) as before:
                figures = measure([(before.timer(feed), after.timer(feed))], _GLANCE_SECONDS)
    except (InputError, OSError, MemoryError) as error:  # the file is written and measured, so nothing is lost
        log.info("speed was not measured: %s", error)
        return {}
    return {**figures, "timed_batch": example.size, **({"timed_work": after.timed_work} if after.timed_work else {})}


def measure(pairs: Sequence[tuple[Timer, Timer]], seconds: float = 1.5) -> dict[str, float]:
    """Time float and quantized runs back to back, so that other work on the machine slows both alike.

    The median of their ratios is steadier than either time, so the quantized time is taken from that.
    """
    for timer in itertools.chain(*pairs):
        timer()  # the first run on a shape allocates
    times: list[tuple[float, float]] = []
    start = time.perf_counter()
    for before, after in itertools.islice(itertools.cycle(pairs), _MOST_PAIRS):
        times.append((before(), after()))
        if time.perf_counter() - start > (seconds if len(times) >= _FEWEST_PAIRS else max(seconds, _LONG_SECONDS)):
            break
    float_ms = _as_printed(statistics.median(before for before, _ in times))
    quantized_ms = _as_printed(float_ms / statistics.median(before / after for before, after in times))
    return {"float_ms": float_ms, "quantized_ms": quantized_ms, "speedup": round(float_ms / quantized_ms, 6)}


def _as_printed(milliseconds: float) -> float:
    return float(f"{milliseconds:.3g}")
