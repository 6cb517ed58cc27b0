"""Telling whether a graph or a config has changed.

Passes edit plain dicts and attributes, which raise no version number. But a tensor is replaced and never changed, so
two states are the same if they consist of the same objects.
"""

from __future__ import annotations

from qcore.graph.graph import Graph
from qcore.quant.config import QuantConfig


def same_objects(one: list[object], other: list[object]) -> bool:
    return len(one) == len(other) and all(map(_is_same, one, other))


def _is_same(one: object, other: object) -> bool:
    """A tuple, which describes an operation or a port, need only be equal."""
    return one is other or (isinstance(one, tuple) and isinstance(other, tuple) and one == other)


def wiring(graph: Graph) -> list[object]:
    """The operations, and how they are connected."""
    operations = graph.walk()
    return [*operations, *((op.kind, op.inputs, op.outputs, repr(op.attributes)) for op in operations)]


def graph_state(graph: Graph) -> list[object]:
    return [*wiring(graph), *graph.constants.values()]


def config_state(config: QuantConfig) -> list[object]:
    state: list[object] = []
    for quantizer, ports in config.quantizers().items():
        state += [*ports, quantizer, quantizer.spec, quantizer.scale, quantizer.zero_point, quantizer.codes]
        state.append(quantizer.input_block)
    return [*state, *config.corrections.values()]
