"""Finding an activation that is spelled out. Exporters order the arithmetic in many ways, so its values must tell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
#: The most operations of a formula on either side of its gate.
_REACH = 6


class Formula(NamedTuple):
    input: str
    #: The operations that compute it, in order.
    steps: list[Operation]


def find_formula(executor: Executor, gate: Operation, function: Callable[[Tensor], Tensor]) -> Formula | None:
    """The arithmetic around a `gate`, such as an Erf, that computes `function` from one value and scalars.

    The result has the name of that value as `input`, and the operations in order as `steps`.
    """
    graph, probe, last = executor.graph, torch.linspace(-20, 20, 321), gate
    for _ in range(_REACH):
        if (follower := graph.sole_consumer(last.outputs[0], *_ARITHMETIC)) is None:
            return None
        last = follower
        for source in _sources(graph, gate.inputs[0]):
            if steps := _steps_between(graph, source, last, gate):
                values = {source: probe}
                for step in steps:
                    inputs = [values[name] if name in values else graph.constants[name] for name in step.inputs]
                    values[step.outputs[0]] = executor.apply(step, inputs)[0].flatten()
                if torch.allclose(values[last.outputs[0]].float(), function(probe), atol=1e-5):
                    return Formula(source, steps)
    return None


def _sources(graph: Graph, value: str) -> Iterator[str]:
    """A value, and those that arithmetic computes it from."""
    for _ in range(_REACH):
        yield value
        producer = graph.producer(value)
        if producer is None or producer.kind not in _ARITHMETIC:
            return
        value = next((name for name in producer.inputs if name not in graph.constants), "")


def _steps_between(graph: Graph, source: str, last: Operation, gate: Operation) -> list[Operation] | None:
    """The operations up to `last` in order, if they are the gate and arithmetic on `source` and scalars alone."""
    steps: dict[Operation, None] = {}

    def visit(value: str, depth: int) -> bool:
        if value == source or value in graph.constants:
            return value == source or graph.constants[value].numel() == 1
        producer = graph.producer(value)
        if producer is None or depth > 2 * _REACH or not (producer is gate or producer.kind in _ARITHMETIC):
            return False
        known = producer in steps or all(visit(name, depth + 1) for name in producer.inputs)
        steps.setdefault(producer)
        return known

    return list(steps) if visit(last.outputs[0], 0) else None
