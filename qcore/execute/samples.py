"""Checked samples, as a sequence of feeds."""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, overload, runtime_checkable

from torch import Tensor

Feed = dict[str, Tensor]


class Batch(Protocol):
    """The samples of one feed, which need not be in memory."""

    @property
    def size(self) -> int: ...

    def read(self) -> Feed: ...


@runtime_checkable
class Divisible(Batch, Protocol):
    """A batch whose samples can be taken one by one, and put together in other feeds."""

    @property
    def kin(self) -> Hashable:
        """Equal for batches whose samples can share a feed. None if this one must stay as it is."""

    @property
    def room(self) -> int:
        """How many samples such a feed holds."""

    def divided(self) -> Iterable[tuple[Batch, Feed]]:
        """Each sample as a batch, with its values."""

    def joined(self, others: Sequence[Batch]) -> Batch:
        """With the samples of other batches of its kin after its own."""


def spread(total: int, count: int) -> list[int]:
    """`count` of the numbers below `total`, in order: one from each equal stretch, always the same.

    The stretches reach every class of sorted data, and chance within them keeps clear of data that repeats in a cycle.
    """
    if count >= total:
        return list(range(total))
    chance = random.Random(0)
    edges = [index * total // count for index in range(count + 1)]
    return [low + int(chance.random() * (high - low)) for low, high in itertools.pairwise(edges)]


class Samples(Sequence[Feed]):
    """Feeds with the model's names, types and shapes, each a batch. A feed is read anew, and the same, at every use.

    Make one with `read_samples`. A text input's value is a NumPy array of strings.
    """

    def __init__(
        self,
        batches: Iterable[Batch] = (),
        notes: Iterable[str] = (),
        sources: Iterable[Path] = (),
        numbers: Iterable[Sequence[int]] = (),
        warnings: Iterable[str] = (),
    ) -> None:
        self.batches = tuple(batches)
        #: The samples in each feed, without the repeats that fill a batch of fixed size.
        self.sizes = [batch.size for batch in self.batches]
        self.size = sum(self.sizes)
        #: For each feed, the numbers that its samples have in the whole of which these are a part.
        starts = itertools.accumulate(self.sizes, initial=0)
        self.numbers: list[Sequence[int]] = list(numbers) or [range(*ends) for ends in itertools.pairwise(starts)]
        #: Short sentences for the summary, on what was done to the data.
        self.notes = list(dict.fromkeys(notes))
        #: What the reader found unfit in them, as `read_samples` returns them.
        self.warnings = list(warnings)
        #: The files that the samples come from, which no output may overwrite.
        self.sources = tuple(sources)

    def __len__(self) -> int:
        return len(self.batches)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> Samples: ...
    def __getitem__(self, index: int | slice) -> Feed | Samples:
        return self._with(range(len(self))[index]) if isinstance(index, slice) else self.batches[index].read()

    def __iter__(self) -> Iterator[Feed]:
        return (batch.read() for batch in self.batches)

    def split(self, count: int) -> tuple[Samples, Samples]:
        """A seeded spread of whole feeds with about `count` samples, at least one feed; and the rest."""
        chosen = spread(len(self), max(1, round(count * len(self) / max(self.size, 1))))
        return self._with(chosen), self._with(sorted(set(range(len(self))) - set(chosen)))

    def first(self, count: int) -> Samples:
        """The leading feeds that have at most `count` samples, or else the first."""
        return self[: max(1, bisect.bisect(list(itertools.accumulate(self.sizes)), count))]

    def without(self, other: Samples) -> Samples:
        """The feeds that are not among `other`."""
        taken = set(map(id, other.batches))
        return self._with([index for index, batch in enumerate(self.batches) if id(batch) not in taken])

    def subset(self, count: int) -> Samples:
        """The first part of `split`."""
        return self.split(count)[0]

    def _with(self, indices: Sequence[int]) -> Samples:
        batches, numbers = [self.batches[index] for index in indices], [self.numbers[index] for index in indices]
        return Samples(batches, self.notes, self.sources, numbers)

    def __repr__(self) -> str:
        return f"<Samples: {self.size} in {len(self)} feeds>"
