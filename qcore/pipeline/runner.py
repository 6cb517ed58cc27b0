"""The interface of a runner: a written file, opened in its runtime."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from qcore.errors import InputError
from qcore.execute.samples import Feed, Samples
from qcore.graph.graph import Graph
from qcore.plugin.registry import Registry

#: It runs a model once, and gives the milliseconds that this took.
Timer = Callable[[], float]


class MissingRuntime(InputError):
    """A runtime or a converter is not installed, or cannot run a valid file here. The message says what is needed."""


def stopwatch(call: Callable[..., object], *arguments: object, on_this_thread: bool = False) -> Timer:
    """A function that makes this call, and gives its milliseconds.

    If the call does all its work `on_this_thread`, the time in which other programs have the CPU does not count.
    """
    # Windows counts a thread's time in steps of 16 ms.
    clock = time.thread_time if on_this_thread and sys.platform != "win32" else time.perf_counter

    def timer() -> float:
        start = clock()
        call(*arguments)
        return (clock() - start) * 1e3

    return timer


@dataclass(frozen=True)
class WrittenFile:
    """What a backend is asked to open or to check. Any tool may have written it."""

    #: The model's file, or its folder.
    path: Path
    #: The float model that it was made from.
    graph: Graph
    #: For an `Executor` of that graph.
    registry: Registry = field(default_factory=Registry)
    #: How many threads the runtime should use, if it can be told.
    threads: int = 1


@dataclass(frozen=True)
class Findings:
    """What a backend or its runner says of a file. `qcore verify` reports it."""

    #: A sentence for each rule of the target that the file breaks. Any makes the command exit with 1.
    broken_rules: Sequence[str] = ()
    #: Sentences for the user.
    notes: Sequence[str] = ()
    #: Sentences on what may be wrong. They do not change the status.
    warnings: Sequence[str] = ()
    #: More keys for the JSON report, such as a chip's `partitions` and `unsupported`.
    details: Mapping[str, Any] = field(default_factory=dict)
    #: The files that count for the size. By default all of a folder, or the file with its .data or .bin.
    files: Sequence[Path] = ()

    def __add__(self, other: Findings) -> Findings:
        return Findings(
            [*self.broken_rules, *other.broken_rules],
            [*self.notes, *other.notes],
            [*self.warnings, *other.warnings],
            {**self.details, **other.details},
            self.files or other.files,
        )


@runtime_checkable
class Runner(Protocol):
    """A written file in its runtime. A subclass sets `runtime` and defines `run`, and inherits the rest."""

    #: What computes the outputs, as a report names it.
    runtime: str
    #: Whether that only stands in for the runtime or the chip that the file is for.
    is_stand_in: bool = False
    #: For a stand-in whose runtime could be had: how to get that. `quantize` then says that it only simulated.
    missing: str = ""
    #: Whether the runtime is known to compute something else than the simulation, as the backend's notes must say.
    #: The file is then held to its limits, and not also to its simulation.
    is_known_to_differ: bool = False
    #: What `timer` times, if that is not the feed.
    timed_work: str = ""

    def run(self, feed: Feed) -> Mapping[str, Any]:
        """The float model's outputs for one of its feeds: tensors with its names and layout, and codes as floats.

        What the runtime cannot run is an `InputError`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method run(feed)")

    def accepted(self, samples: Samples) -> Samples:
        """The samples to measure on: these, or the nearest that the runtime can take. Their warnings are reported."""
        return samples

    def timer(self, feed: Feed) -> Timer:
        """A function that runs one sample and gives the milliseconds. Leave out all that an app would not do."""
        return stopwatch(self.run, feed)

    def inspect(self, feed: Feed) -> Findings:
        """What the runtime made of the file, such as its kernels. It comes after the last `run`, with one feed."""
        return Findings()

    def close(self) -> None:
        """End any process that it started, and let go of the file."""
        return None
