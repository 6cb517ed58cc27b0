"""A group: the constants and values that share a set of channels, and the edit that rescales them together."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from qcore import Graph, Operation
from qcore_equalize.gates import GATES, open_gate
from qcore_equalize.labels import PINNED, pooled

#: "producer" and "consumer" are the weights of layers, and "gain" is that of a normalization. "bound" is the limit of
#: a Min, Max or ReLU6. A "neutral" constant has an entry for each channel but needs no scaling, as PRelu's slope.
#: A "gate" must read the channels as they were. Its constant is that of a Mul, which `open_gates` puts before it.
Role = Literal["producer", "consumer", "gain", "bias", "bound", "neutral", "gate"]


@dataclass(frozen=True, eq=False)
class Tap:
    """A constant input of an operation, with the labels of its elements."""

    operation: Operation
    index: int
    labels: Tensor
    role: Role


@dataclass(eq=False)
class Group:
    """Its labels run from 1 to `size` - 1. A vector with an entry for each label has one for `PINNED` too."""

    graph: Graph
    size: int
    taps: list[Tap] = field(default_factory=list)
    values: dict[str, Tensor] = field(default_factory=dict)
    #: The operations that the channels pass through between layers.
    crossed: list[Operation] = field(default_factory=list)

    def operations(self, *roles: Role) -> list[Operation]:
        return list(dict.fromkeys(tap.operation for tap in self.taps if tap.role in roles))

    @property
    def layers(self) -> list[Operation]:
        return self.operations("producer", "consumer")

    def constant(self, tap: Tap) -> Tensor:
        return self.graph.constants[tap.operation.inputs[tap.index]]

    def peaks(self, role: Role) -> Tensor:
        """For each label, the largest size of its elements in the constants of a role; zero for `PINNED`."""
        peaks = torch.zeros(self.size, dtype=torch.float64)
        for tap in self.taps:
            if tap.role == role:
                peaks = peaks.maximum(pooled(self.constant(tap).abs(), tap.labels, self.size).cpu())
        peaks[PINNED] = 0
        return peaks

    def rescale(self, factors: Tensor) -> None:
        """Multiply the values of each label by its factor, and divide that out again in the consumers."""
        if (factors == 1).all():
            return
        self.open_bounds()
        self.open_gates()
        for tap in self.taps:
            if tap.role != "neutral":
                old = self.constant(tap)
                factor = (1 / factors if tap.role in ("consumer", "gate") else factors).to(old)[tap.labels]
                self.graph.set_constant(tap.operation, tap.index, old * factor)

    def open_bounds(self) -> None:
        """Write each ReLU6 as Relu and Min, since Clip takes one bound for all channels."""
        graph = self.graph
        for clip in self.operations("bound"):
            if clip.kind == "Clip":
                top = clip.input(2) or torch.tensor(clip.attributes["max"]).to(self.constant(self.taps[0]))
                relu = graph.add("Relu", clip.inputs[:1], name=f"{clip.name}_relu", before=clip)
                graph.replace(clip, "Min", [relu.outputs[0], top])

    def open_gates(self) -> None:
        """Give each gate the Mul that takes the factors out of its input."""
        for position, tap in enumerate(self.taps):
            if tap.role == "gate" and tap.operation.kind in GATES:
                ones = torch.ones(tap.labels.shape).to(self.constant(self.taps[0]))
                self.taps[position] = replace(tap, operation=open_gate(self.graph, tap.operation, ones))

    def drop_bounds(self) -> list[Operation]:
        """Make each ReLU6 a plain Relu, which changes the function. Returns them."""
        clips = [operation for operation in self.operations("bound") if operation.kind == "Clip"]
        for clip in clips:
            self.graph.replace(clip, "Relu", clip.inputs[:1])
        self.taps = [tap for tap in self.taps if tap.operation not in clips]
        return clips
