"""Choosing samples from chunks, and putting them together as feeds."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcore.data.chunks import Chunk
from qcore.data.conversion import convert
from qcore.execute.samples import Samples, spread

_FIXED = "the model takes batches of exactly"


class Span(NamedTuple):
    """Consecutive samples of a chunk."""

    chunk: Chunk
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Batch:
    """The samples of one feed."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def filling(self) -> int:
        """How many repeats bring it to the size that the model demands."""
        chunk = self.spans[0].chunk
        return chunk.batch - self.size if chunk.fixed else 0

    @property
    def kin(self) -> Hashable:
        """The rows of a complete feed stay together, if their number is fixed or they have an input in common."""
        chunk = self.spans[0].chunk
        is_one_thing = chunk.whole and self.size > 1 and (chunk.fixed or len(chunk.axes) < len(chunk.inputs))
        return None if is_one_thing else chunk.kin

    @property
    def room(self) -> int:
        return self.size + self.filling

    def divided(self) -> Iterator[tuple[Batch, dict[str, Any]]]:
        feed, axes = self.read(), self.spans[0].chunk.axes
        singles = (Span(chunk, row, row + 1) for chunk, start, stop in self.spans for row in range(start, stop))
        for row, single in enumerate(singles):
            own = {name: feed[name][(*[slice(None)] * axis, slice(row, row + 1))] for name, axis in axes.items()}
            yield Batch((single,)), feed | own

    def joined(self, others: Sequence[Any]) -> Batch:
        return Batch(tuple(span for batch in (self, *others) for span in batch.spans))

    def read(self) -> dict[str, Any]:
        first = self.spans[0].chunk
        parts = [span.chunk.read(span.start, span.stop) for span in self.spans]
        feed = {}
        for name, kind in first.inputs.items():
            values = [convert(part[name], kind) for part in (parts if name in first.axes else parts[:1])]
            feed[name] = values[0]
            if len(values) > 1:
                join: Any = torch.cat if isinstance(values[0], Tensor) else np.concatenate
                feed[name] = join(values, first.axes[name])
            if name in first.axes and self.filling:
                rows = [row % self.size for row in range(first.batch)]
                feed[name] = convert(feed[name][(*[slice(None)] * first.axes[name], rows)], kind)
        return feed


def assemble(spans: list[Span], limit: int | None, batch_size: int | None, notes: list[str]) -> Samples:
    """At most `limit` of the samples, in batches, with a note wherever that is not what was asked for."""
    total = sum(span.size for span in spans)
    if limit and limit > total:
        notes.append(f"there are only {total} samples, fewer than the {limit} asked for")
    batches = list(_cut(_choose(spans, limit) if limit else spans, batch_size))
    chunk = batches[0].spans[0].chunk
    if chunk.fixed and batch_size not in (None, chunk.batch):
        notes.append(f"{_FIXED} {chunk.batch}, so the batch size of {batch_size} was not used")
    if repeats := sum(batch.filling for batch in batches):
        notes.append(f"{_FIXED} {chunk.batch}, so the remainder was filled by repeating samples ({repeats} in all)")
    return Samples(batches, notes)


def reassemble(samples: Samples, limit: int | None, batch_size: int | None) -> Samples:
    spans = spans_of(samples)
    if not spans or (batch_size is None and (limit is None or limit >= samples.size)):
        return samples
    anew = assemble(spans, limit, batch_size, [note for note in samples.notes if not note.startswith(_FIXED)])
    if anew.size < samples.size:
        return Samples(anew.batches, anew.notes, samples.sources)
    numbers = itertools.chain.from_iterable(samples.numbers)
    return Samples(anew.batches, anew.notes, samples.sources, [list(itertools.islice(numbers, n)) for n in anew.sizes])


def spans_of(samples: Samples) -> list[Span]:
    """Empty for the batches of another reader, which cannot be cut anew."""
    return [span for batch in samples.batches if isinstance(batch, Batch) for span in batch.spans]


def _choose(spans: Sequence[Span], count: int) -> list[Span]:
    """A spread of exactly `count` samples, or all. Complete feeds stay whole, except that the last may be cut short."""
    ends = list(itertools.accumulate(span.size for span in spans))
    if count >= ends[-1]:
        return list(spans)
    if all(span.chunk.whole for span in spans):
        return _choose_whole(spans, count, ends[-1])
    chosen: list[Span] = []
    for position in spread(ends[-1], count):
        index = bisect.bisect(ends, position)
        chunk, row = spans[index].chunk, spans[index].stop - (ends[index] - position)
        if chosen and chosen[-1].chunk is chunk and chosen[-1].stop == row:
            chosen[-1] = chosen[-1]._replace(stop=row + 1)
        else:
            chosen.append(Span(chunk, row, row + 1))
    return chosen


def _choose_whole(spans: Sequence[Span], count: int, total: int) -> list[Span]:
    first = spread(len(spans), -(-count * len(spans) // total))
    chosen = {}
    for index in dict.fromkeys([*first, *range(len(spans))]):  # the rest make up for a spread of small feeds
        if count:
            span = spans[index]
            chosen[index] = span._replace(stop=min(span.stop, span.start + count))
            count -= chosen[index].size
    return [chosen[index] for index in sorted(chosen)]


def _cut(spans: Sequence[Span], batch_size: int | None) -> Iterator[Batch]:
    """Batches in order: of the size that the model demands, else of `batch_size`, else of each chunk's own."""

    def family(span: Span) -> tuple[Any, int]:
        chunk = span.chunk
        apart = not chunk.axes or (chunk.whole and batch_size is None)
        return chunk if apart else chunk.kin, chunk.batch if chunk.fixed else batch_size or chunk.batch

    for (_, size), group in itertools.groupby(spans, family):
        batch: list[Span] = []
        room = size
        for chunk, start, stop in group:
            while start < stop:
                batch.append(Span(chunk, start, min(stop, start + room)))
                start, room = batch[-1].stop, room - batch[-1].size
                if not room:
                    yield Batch(tuple(batch))
                    batch, room = [], size
        if batch:
            yield Batch(tuple(batch))
