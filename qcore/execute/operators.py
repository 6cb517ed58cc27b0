"""What the registry knows about an operation: its torch kernel, and its weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Protocol

from qcore.execute.layouts import present
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.plugin.entries import OperatorEntry, WeightInput, resolve
from qcore.plugin.registry import Registry

_signature = lru_cache(maxsize=1024)(inspect.signature)


class Fallback(Protocol):
    """Runs one operation that has no kernel. Its class is the source of the `OperatorEntry` named "*"."""

    def __init__(self, graph: Graph, operation: Operation) -> None: ...

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        """The operation's outputs, from the values that it reads."""

    @staticmethod
    def unknown(graph: Graph, operations: list[Operation]) -> list[Operation]:
        """Those of the operations that it cannot run either."""


def find_fallback(registry: Registry) -> type[Fallback] | None:
    entry = registry.find(OperatorEntry, "*")
    return entry.load() if entry else None


def find_kernel(registry: Registry, graph: Graph, operation: Operation) -> Callable[..., Any] | None:
    """The kernel with the attributes bound, if there is one for this opset that knows all of them."""
    entry, opset = registry.find(OperatorEntry, operation.kind), graph.opsets.get(operation.domain, 1)
    if entry is None or entry.source is None or opset < entry.since:
        return None
    function = entry.load()
    signature = _signature(function)
    context = {"opset": opset, "outputs": len(operation.outputs), "graph": graph}
    keywords = {key: value for key, value in context.items() if key in signature.parameters} | operation.attributes
    try:
        signature.bind(*operation.inputs, **keywords)
    except TypeError:
        return None
    return partial(function, **keywords)


def find_weights(registry: Registry, graph: Graph, operation: Operation) -> list[WeightInput]:
    """The inputs that the operator takes as weights, and that are float constants here."""
    entry = registry.find(OperatorEntry, operation.kind)
    declared = resolve(entry.weights) if entry else ()
    return present(graph, operation, declared(operation, graph) if callable(declared) else declared)
