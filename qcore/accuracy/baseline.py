"""The float model's outputs, remembered from one sweep to the next."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qcore.execute.executor import Executor, Watch
from qcore.execute.samples import Batch
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

#: In bytes. It holds the logits of 2,048 tokens over a vocabulary of 65,000.
_ROOM = 512 << 20


def same_objects(one: list[object], other: list[object]) -> bool:
    """Passes edit plain dicts and attributes, which raise no version number. So states are compared part by part."""
    return len(one) == len(other) and all(map(operator.is_, one, other))


class Baseline:
    """Runs batches in float, and keeps some values of each while they are small and the graph stays as it is."""

    def __init__(self) -> None:
        self._state: list[object] = []
        self._wiring: list[object] = []
        self._known: dict[int, tuple[Batch, dict[str, Any]]] = {}
        self._room = _ROOM

    def follow(self, graph: Graph) -> object:
        """Forget everything if the graph has changed. Returns an object that is the same until then."""
        state: list[object] = [*graph.walk(), *graph.constants.values()]  # a constant is never changed in place
        wiring: list[object] = [(op.kind, op.inputs, op.outputs, repr(op.attributes)) for op in graph.walk()]
        if not same_objects(state, self._state) or wiring != self._wiring:
            self._state, self._wiring, self._known, self._room = state, wiring, {}, _ROOM
        return self._known

    def values(self, executor: Executor, batch: Batch, names: list[str]) -> dict[str, Any]:
        known = self._known.get(id(batch), (batch, {}))[1]
        return {name: known[name] for name in names} if known.keys() >= set(names) else self.run(executor, batch, names)

    def run(
        self, executor: Executor, batch: Batch, kept: list[str], others: Iterable[str] = (), watch: Watch | None = None
    ) -> dict[str, Any]:
        def observe(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            if watch:
                watch(operation, inputs, list(outputs))  # what it replaced would pass for the float model's

        with torch.no_grad():
            values = executor.run(batch.read(), [*kept, *others], watch=observe)
        values = {name: values[name] for name in kept}
        sizes = [value.untyped_storage().nbytes() if isinstance(value, Tensor) else _ROOM for value in values.values()]
        if kept and sum(sizes) < self._room:
            self._known[id(batch)] = batch, values
            self._room -= sum(sizes)
        return values
