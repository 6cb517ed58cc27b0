"""From whatever the user passes as data to `Samples`, through the readers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError
from qcore.execute.samples import Feed, Samples
from qcore.files import sources_of
from qcore.graph.graph import Graph
from qcore.plugin import options
from qcore.plugin.entries import ReaderEntry
from qcore.plugin.registry import Registry, surest


@dataclass
class ReadRequest:
    """What a reader is asked for. Most need only the graph's inputs, and leave the rest to the reader after them."""

    graph: Graph
    #: How many samples are wanted, so that a costly source need not read them all.
    limit: int | None = None
    batch_size: int | None = None
    collate_fn: Callable[[Any], Any] | None = None
    steps: int | None = None
    #: The user's `ImageOptions`, if any.
    images: Any = None
    #: For a reader to add to: sentences for the summary, and the files that it read, which no output may replace.
    #: If it names none in the folder that it was given, all that are there count.
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    #: Likewise, for what makes the samples unfit.
    warnings: list[str] = field(default_factory=list)
    #: The bits that most weights will have. Where there is no `limit`, a reader may take more samples for fewer bits.
    weight_bits: int = 8


def read_samples(
    data: Any,
    graph: Graph,
    *,
    limit: int | None = None,
    batch_size: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    images: Any = None,
    reader: str | None = None,
    registry: Registry | None = None,
    weight_bits: int = 8,
) -> Samples:
    """Read and check the samples for a graph's inputs.

    `data` is a path, "FILE.py:function", arrays with samples along the first axis, or an iterable of samples or
    batches. `limit` takes a seeded spread of that many samples. `steps` is the most items to read from an iterable,
    and `collate_fn` is applied to each. `Samples` pass through, cut anew if `limit` or `batch_size` asks for it.
    `reader`, as `NAME[:key=value,…]`, takes the place of the one that is surest of the data.
    """
    for option, value in {"number of samples": limit, "batch size": batch_size, "number of steps": steps}.items():
        if value is not None and (not isinstance(value, Integral) or value < 1):
            raise InputError(f"the {option} must be a whole number of at least 1, not {value!r}")
    limit, batch_size, steps = (value and int(value) for value in (limit, batch_size, steps))  # NumPy's too
    request = ReadRequest(graph, limit, batch_size, collate_fn, steps, images, weight_bits=weight_bits)
    registry = registry or Registry()
    unused = {entry.name: entry for entry in (*registry.entries(ReaderEntry), *graph.readers)}
    name, settings = options.parse(reader or "")
    entry = (unused.get(name) or registry.get(ReaderEntry, name)) if name else surest(unused.values(), data)
    given = []
    while entry:
        given.append(data)
        del unused[entry.name]
        data = options.build(entry.load(), settings, f'the reader "{entry.name}"').read(data, request)
        if isinstance(data, Samples):
            break
        entry, settings = surest(unused.values(), data), {}
    samples = data if isinstance(data, Samples) else Samples(_feeds_as_given(data, request))
    for source in given:
        request.sources += sources_of(source, request.sources)
    if not (request.notes or request.sources or request.warnings):
        return samples
    sources = dict.fromkeys([*request.sources, *samples.sources])
    return Samples(samples.batches, [*request.notes, *samples.notes], sources, samples.numbers, request.warnings)


@dataclass(frozen=True, eq=False)
class _GivenBatch:
    feed: Feed

    @property
    def size(self) -> int:
        return next((len(value) for value in self.feed.values() if value.ndim), 1)

    def read(self) -> Feed:
        return dict(self.feed)


def _feeds_as_given(data: Any, request: ReadRequest) -> list[_GivenBatch]:
    """With no reader at all, the core takes complete feeds."""
    inputs = request.graph.inputs
    feeds = list(itertools.islice(data, request.steps)) if isinstance(data, Iterable) else []
    if not feeds or not all(isinstance(feed, Mapping) and feed.keys() >= inputs.keys() for feed in feeds):
        raise InputError(f"no reader takes a {type(data).__name__}; give a list of dicts with {', '.join(inputs)}")
    return [_GivenBatch({name: torch.as_tensor(feed[name]) for name in inputs}) for feed in feeds]
