"""Computing once what a graph computes twice."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from qcore.builtin.simplify.constants import RANDOM
from qcore.execute.operators import find_weights
from qcore.graph import tensors
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.plugin.registry import Registry

_COMPARED_BYTES = 4096


def _key(value: Any, otherwise: Hashable) -> Hashable:
    if isinstance(value, Tensor) and value.nbytes <= _COMPARED_BYTES:
        return tensors.element_type(value), value.shape, bytes(tensors.raw_bytes(value))
    return otherwise


def merge_duplicates(graph: Graph, registry: Registry) -> bool:
    """Layers are never merged, since each has a name that a recipe may speak of, and constants are only compared."""
    seen: dict[Hashable, Operation] = {}
    changed = False
    for operation in graph.walk():
        if operation.domain or operation.bodies or operation.kind in RANDOM or find_weights(registry, graph, operation):
            continue
        inputs = tuple(_key(graph.constants.get(name), name) for name in operation.inputs)
        attributes = frozenset(
            (name, _key(value, id(value) if isinstance(value, Tensor) else repr(value)))
            for name, value in operation.attributes.items()
        )
        key = (graph.owner(operation), operation.type, inputs, attributes, tuple(map(bool, operation.outputs)))
        first = seen.setdefault(key, operation)
        if first is not operation and not any(map(graph.is_output, operation.outputs)):
            for old, new in zip(operation.outputs, first.outputs, strict=True):
                graph.replace_uses(old, new)
            graph.remove(operation)
            changed = True
    return changed
