"""Ending a model at named values, so that what follows them, such as box decoding, runs outside it."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx
import torch

from qcore.errors import InputError, suggest
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType
from qcore.graph.reading import from_onnx
from qcore.graph.writing import to_onnx
from qcore.onnx.shapes import Shapes

#: A tail with more bytes of constants than this is part of the network, and no mere decoding.
_LARGEST_TAIL = 1 << 20


def end_at(graph: Graph, outputs: Iterable[str]) -> None:
    """Make these values the outputs, and drop all that they do not depend on."""
    shapes = Shapes(graph)
    ends = {name: _type(graph, shapes, name) for name in (_value(graph, word.strip()) for word in outputs)}
    if list(ends) == list(graph.outputs):
        return
    graph.annotations.was_cut, graph.annotations.tail = True, _serialized_tail(graph, ends)
    graph.outputs = ends
    graph.prune()


def _value(graph: Graph, name: str) -> str:
    """The value of that name, or else the only result of the operation of that name."""
    values = [value for operation in graph.operations for value in operation.outputs if value]
    if name in values:
        return name
    if name in graph and graph.owner(graph[name]) is graph and len(graph[name].outputs) == 1:
        return graph[name].outputs[0]
    raise InputError(f'the model computes no value "{name}" that it could end at{suggest(name, values)}')


def _type(graph: Graph, shapes: Shapes, name: str) -> ValueType:
    if declared := graph.outputs.get(name) or graph.declared.get(name):
        return declared
    sizes = shapes.shape(name)
    return ValueType(shapes.dtype(name), sizes and tuple(size if isinstance(size, int) else None for size in sizes))


def _serialized_tail(graph: Graph, ends: dict[str, ValueType]) -> str | None:
    """None unless it is small, and computes the model's one output from the new ones alone."""
    tail = graph.copy()
    for producer in {tail.producer(name) for name in ends}:
        assert producer is not None
        tail.rewire(producer, outputs=(tail.unique_name(name) if name in ends else name for name in producer.outputs))
    tail.prune()
    if len(tail.outputs) != 1 or any(map(tail.is_used, tail.inputs)) or not ends.keys().isdisjoint(tail.outputs):
        return None
    if not all(map(tail.is_used, ends)) or any(operation.domain for operation in tail.walk()):
        return None
    if sum(tensor.nbytes for tensor in tail.constants.values()) > _LARGEST_TAIL:
        return None
    tail.inputs, tail.envelope = ends, b""
    return base64.b64encode(to_onnx(tail).SerializeToString()).decode()


@dataclass(frozen=True)
class Tail:
    """What `end_at` cut off. It is never exported, but lets the judge see what the outputs will be decoded to."""

    serialized: str

    @classmethod
    def of(cls, graph: Graph) -> Tail | None:
        serialized = graph.annotations.tail
        return cls(serialized) if serialized else None

    @property
    def graph(self) -> Graph:
        return _executor(self.serialized, torch.device("cpu")).graph

    def decode(self, values: Any) -> torch.Tensor:
        """The original model's output, from the new ones."""
        feed = {name: values[name] for name in self.graph.inputs}
        executor = _executor(self.serialized, next(iter(feed.values())).device)
        decoded: torch.Tensor = next(iter(executor.run(feed).values()))
        return decoded


@lru_cache(maxsize=4)
def _executor(serialized: str, device: torch.device) -> Executor:
    return Executor(from_onnx(onnx.load_from_string(base64.b64decode(serialized))), device=device)
