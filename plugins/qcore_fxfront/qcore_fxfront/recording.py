"""The inputs that a module is called with while it calibrates."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.execute import Store


class Recording:
    """A seeded, even choice among all the batches, of about `limit` samples. Past 256 MB it waits on disk."""

    def __init__(self, limit: int = 1024) -> None:
        self.limit = limit
        self._store, self._random = Store(), random.Random(0)
        self._names: list[str] = []
        self._seen = self._batches = self._samples = 0

    def add(self, feed: Mapping[str, Tensor], samples: int) -> None:
        self._seen += 1
        if self._samples < self.limit:
            slot, self._batches, self._samples = self._batches, self._batches + 1, self._samples + samples
        elif (slot := self._random.randrange(self._seen)) >= self._batches:  # Vitter's reservoir
            return
        self._names = list(feed)
        with torch.inference_mode(False):  # passes that train cannot use a tensor made in that mode
            self._store.update({(slot, name): tensor.detach().to("cpu", copy=True) for name, tensor in feed.items()})

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return ({name: self._store[slot, name] for name in self._names} for slot in range(self._batches))

    def __deepcopy__(self, memo: Any) -> Recording:
        # Copies may share it: each calibration starts a new one.
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, (self.limit,)
