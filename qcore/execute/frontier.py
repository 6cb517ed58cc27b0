"""The values that are alive at a cut through a graph, carried forward so that block-wise work stays linear."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from qcore.execute.executor import Executor, Watch
from qcore.execute.padding import has_mask
from qcore.execute.store import Cache, Store
from qcore.graph.operation import Operation


class Frontier:
    """For each feed, and for each of some executors of one graph, the values that later operations still need.

    The usual streams are `{"float": …, "quantized": …}`. The cut starts before the first operation and only moves
    forward, so each operation runs once for each feed. Past `cache_limit` bytes the values spill to disk.
    """

    def __init__(
        self,
        streams: Mapping[str, Executor],
        feeds: Sequence[Mapping[str, Any]],
        *,
        cache: Cache = "auto",
        cache_limit: int = 256 << 20,
    ) -> None:
        self.streams, self._feeds = dict(streams), feeds
        self._graph = graph = next(iter(streams.values())).graph
        self._operations = graph.operations
        self._positions = {operation: index for index, operation in enumerate(self._operations)}
        self._last_use = {name: index for operation, index in self._positions.items() for name in operation.reads}
        self._last_use.update(dict.fromkeys(graph.outputs, len(self._operations)))
        self._cut = 0
        self._stored: set[str] = set()
        self._store = Store(cache_limit, cache=cache)

    def __len__(self) -> int:
        """The number of feeds."""
        return len(self._feeds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.clear()

    def advance(self, before: Operation | None = None) -> None:
        """Move the cut to just before a top-level operation, or to the end. Change no quantizer behind it later."""
        cut = len(self._operations) if before is None else self._positions[before]
        if cut < self._cut:
            raise ValueError(f"the frontier is already past {before}")
        passed = self._operations[self._cut : cut]
        made = [name for operation in passed for name in operation.outputs if self._last_use.get(name, -1) >= cut]
        read = (name for operation in passed for name in operation.reads)
        spent = {name for name in read if name in self._stored and self._last_use[name] < cut}
        for stream, executor in self.streams.items():
            with torch.no_grad(), executor.frozen(passed):
                for index in range(len(self)):
                    values = self.run(stream, index, made)
                    for name in spent:
                        del self._store[stream, index, name]
                    self._store.update(((stream, index, name), value) for name, value in values.items())
        self._stored -= spent
        self._stored.update(made)
        self._cut = cut

    def feed(self, stream: str, index: int, outputs: Iterable[str]) -> dict[str, Any]:
        """The values at the cut from which an executor can compute `outputs` for one feed."""
        needed, pending = {}, list(outputs)
        while pending:
            name = pending.pop()
            if name in needed or name in self._graph.constants:
                continue
            producer = self._graph.producer(name)
            needed[name] = name in self._stored or producer is None
            if producer and name not in self._stored:
                if self._positions[producer] < self._cut:
                    raise ValueError(f'the frontier is already past "{name}"')
                pending += producer.reads
        names = [name for name, at_cut in needed.items() if at_cut]
        inputs = {} if self._stored.issuperset(names) else self._feeds[index]
        return {name: self._store[stream, index, name] if name in self._stored else inputs[name] for name in names}

    def masks(self, index: int) -> Mapping[str, Any]:
        """What `real_rows` needs to tell a feed's padding. The feed is read only if the model takes a mask."""
        return self._feeds[index] if has_mask(self._graph.inputs) else {}

    def replace(self, stream: str, index: int, name: str, value: Any) -> None:
        """Change a value that is alive at the cut, for one feed."""
        if name not in self._stored:
            raise ValueError(f'"{name}" is not alive at the cut')
        self._store[stream, index, name] = value

    def run(self, stream: str, index: int, outputs: Sequence[str], *, watch: Watch | None = None) -> dict[str, Any]:
        """Values at or beyond the cut, for one feed. The cut stays where it is."""
        return self.streams[stream].run(self.feed(stream, index, outputs), outputs, watch=watch)
