"""Activations of the form x·g(x). A factor s crosses them as s·x·g(x), if a Mul gives the gate its x back."""

from __future__ import annotations

import torch
from torch import Tensor

from qcore import Graph, Operation
from qcore_equalize.labels import PINNED, UnionFind

GATES = ("Sigmoid", "HardSigmoid", "HardSwish")
#: Below this, swish is within 0.015 of zero.
_SWISH_FLOOR = -6.0


def gates_its_input(graph: Graph, gate: Operation) -> bool:
    if gate.kind == "HardSwish":
        return True
    product = graph.sole_consumer(gate.outputs[0], "Mul")
    return product is not None and gate.inputs[0] in product.inputs


def closing_point(gate: Operation) -> float:
    """The input below which the gate lets nothing through."""
    if gate.kind == "HardSigmoid":
        alpha, beta = gate.attributes.get("alpha", 0.2), gate.attributes.get("beta", 0.5)
        return -beta / alpha if alpha > 0 and beta > 0 else -torch.inf
    return -3.0 if gate.kind == "HardSwish" else _SWISH_FLOOR


def open_gate(graph: Graph, gate: Operation, ones: Tensor) -> Operation:
    """Put a Mul by `ones` before a gate, and return it."""
    (x,) = gate.inputs
    restore = graph.add("Mul", [x, ones], name=f"{gate.name}_restore", before=gate)
    if gate.kind == "HardSwish":
        inner = graph.add("HardSigmoid", restore.outputs, name=f"{gate.name}_gate", before=gate, alpha=1 / 6, beta=0.5)
        graph.replace(gate, "Mul", [x, inner.outputs[0]])
    else:
        graph.set_input(gate, 0, restore.outputs[0])
    return restore


def storable_factors(factors: Tensor, gates: list[Tensor], steps: int) -> Tensor:
    """The next lower factors whose inverses, which the Muls hold, lie on a grid of so many steps from 0 to the largest.

    `gates` has the labels of each gate. Gates that share a label need the same grid. Every grid holds 1, for `PINNED`.
    """
    inverses, sharing = 1 / factors, UnionFind(len(factors))
    free = [labels[labels != PINNED] for labels in gates]
    for labels in free:
        sharing.tie(labels, labels[:1])
    owners = sharing.find(torch.arange(len(factors)))
    for labels in filter(len, free):
        largest = (1 / factors)[owners == owners[labels[0]]].max().clamp(min=1)
        step = 1 / (steps / largest).floor()
        inverses[labels] = (inverses[labels] / step - 1e-6).ceil() * step
        inverses[labels[inverses[labels].argmax()]] = steps * step
    return 1 / inverses
