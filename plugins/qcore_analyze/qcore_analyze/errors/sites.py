"""Which operations an analysis speaks of, and which quantizers each answers for."""

from __future__ import annotations

from dataclasses import dataclass

import qcore
from qcore.quant import Port


@dataclass(frozen=True, eq=False)
class Site:
    """A layer, or another operation that rounds, with the activations that run inside its kernel.

    A value is charged to the operation that puts it on a grid: its producer, or else the reader that wants integers.
    """

    operation: qcore.Operation
    fused: tuple[qcore.Operation, ...]
    #: The quantizers of constant inputs, and of the other inputs that do not arrive on their grid, by position.
    weights: dict[int, qcore.Quantizer]
    inputs: dict[int, qcore.Quantizer]
    output: qcore.Quantizer | None
    layer: qcore.Layer | None

    @property
    def tail(self) -> qcore.Operation:
        return (self.operation, *self.fused)[-1]

    @property
    def weight_ports(self) -> list[Port]:
        return [Port(self.operation.name, "input", index) for index in self.weights]

    @property
    def activation_ports(self) -> list[Port]:
        ports = [Port(self.operation.name, "input", index) for index in self.inputs]
        return [*ports, Port(self.tail.name, "output", 0)] if self.output else ports

    @property
    def shown_input(self) -> int | None:
        """The input whose distribution matters, where it is rounded and the output is not."""
        return None if self.output else next(iter(self.inputs), None)

    @property
    def shown_quantizer(self) -> qcore.Quantizer | None:
        return self.output if self.shown_input is None else self.inputs[self.shown_input]

    def channel_axis(self, rank: int) -> int:
        """Of the value that is shown. Where the operator does not say: second in images, and else last."""
        if self.layer and self.layer.layout.output_axis is not None and rank > 1:
            return self.layer.layout.output_axis
        return 1 if rank > 3 and not self.layer else -1


def find_sites(job: qcore.Job) -> list[Site]:
    graph, config, executor = job.graph, job.config, job.executor()
    sites, inside = [], set[qcore.Operation]()
    for operation in graph.walk():
        if operation in inside or operation.bodies:
            continue
        fused = tuple(config.fused(graph, operation))
        inside.update(fused)
        weights: dict[int, qcore.Quantizer] = {}
        inputs: dict[int, qcore.Quantizer] = {}
        for index, name in enumerate(operation.inputs):
            if (quantizer := config.input(operation, index)) and quantizer is not config.source(graph, name):
                (weights if name in graph.constants else inputs)[index] = quantizer
        output = config.output((operation, *fused)[-1])
        if operation.kind in job.target.same_grid and output is config.input(operation):
            output = None  # it only moves values that are on the grid already
        if (layer := next(iter(executor.layers([operation])), None)) or weights or inputs or output:
            sites.append(Site(operation, fused, weights, inputs, output, layer))
    return sites


def describe(job: qcore.Job, name: str) -> dict[str, str]:
    """An operation's format in words."""
    operation, config = job.graph[name], job.config
    layer = next(iter(job.executor().layers([operation])), None)
    stored, position = (layer.quantizer, layer.layout.data) if layer else (None, 0)
    read = (None if position is None else config.input(operation, position)) or config.output(operation)
    return {
        "mode": config.mode(job.graph, operation),
        "weights": str(stored.spec) if stored else "float" if layer else "none",
        "activations": str(read.spec) if read else "float",
    }
