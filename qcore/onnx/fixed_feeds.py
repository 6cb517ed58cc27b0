"""Running the float model's feeds in a file that fixes sizes which the model leaves open."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcore.data.shapes import Dims, batch_axis, batch_symbol, lacks_batch
from qcore.execute.padding import padding_value
from qcore.execute.samples import Batch, Feed, Samples
from qcore.graph.graph import Graph

Values = Mapping[str, Any]


class FixedSizes:
    """The sizes that a file gives to the open axes of a graph's inputs. Its `shapes` are in the graph's layout."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Dims | None]) -> None:
        declared = {name: kind.shape for name, kind in graph.inputs.items() if kind.shape}
        symbol = batch_symbol(declared)
        #: By input: its batch axis with the size, and the sizes of its other axes.
        self._batches: dict[str, tuple[int, int]] = {}
        self._inner: dict[str, dict[int, int]] = {}
        for name, kind in graph.inputs.items():
            sizes = shapes.get(name) or ()
            dims = kind.shape or [None] * len(sizes)
            batch = None if lacks_batch(dims, only_input=len(graph.inputs) == 1) else batch_axis(dims, symbol)
            for axis, (dim, size) in enumerate(zip(dims, sizes, strict=False)):
                if isinstance(dim, int) or not isinstance(size, int) or size < 0:
                    continue
                if axis == batch:
                    self._batches[name] = axis, size
                else:
                    self._inner.setdefault(name, {})[axis] = size

    def fit(self, samples: Samples) -> Samples:
        """The samples, each padded or cut at its end to the file's size. A text's mask hides its padding."""
        if not self._inner:
            return samples
        batches = [_Fitted(batch, self._inner) for batch in samples.batches]
        return Samples(batches, samples.notes, samples.sources, samples.numbers)

    def run(self, run: Callable[[Values], dict[str, Any]], feed: Values) -> dict[str, Any]:
        """The outputs of a feed, which `run` is given in batches of the file's size."""
        cuts = {name: (axis, size) for name, (axis, size) in self._batches.items() if feed[name].shape[axis] != size}
        if not cuts:
            return run(feed)
        name, (axis, size) = next(iter(cuts.items()))
        count = feed[name].shape[axis]
        pieces = []
        for index in range(math.ceil(count / size)):
            rows = torch.arange(index * size, (index + 1) * size) % count  # the last is filled with repeats
            parts = {name: torch.as_tensor(feed[name]).cpu().index_select(cut[0], rows) for name, cut in cuts.items()}
            pieces.append(run({**feed, **parts}))
        return {name: _joined([piece[name] for piece in pieces], size, count) for name in pieces[0]}


def _joined(parts: list[Tensor], size: int, count: int) -> Tensor:
    """Along the first axis that has the batch's size, and without the repeats."""
    parts = [torch.atleast_1d(part) for part in parts]
    if size not in parts[0].shape:
        return torch.cat(parts)
    axis = parts[0].shape.index(size)
    return torch.cat(parts, axis).narrow(axis, 0, count)


@dataclass(frozen=True, eq=False)
class _Fitted:
    batch: Batch
    sizes: Mapping[str, Mapping[int, int]]

    @property
    def size(self) -> int:
        return self.batch.size

    def read(self) -> Feed:
        feed = dict(self.batch.read())
        for name, sizes in self.sizes.items():
            value = feed[name]
            shape = [sizes.get(axis, length) for axis, length in enumerate(value.shape)]
            if shape != list(value.shape):
                shared = tuple(slice(min(lengths)) for lengths in zip(shape, value.shape, strict=True))
                feed[name] = value.new_full(shape, padding_value(name))
                feed[name][shared] = value[shared]
        return feed
