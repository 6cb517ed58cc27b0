"""A block whose quantizers and biases are parameters. The job's config changes only when it is committed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import LearnedQuantizer, Operation, Port, Quantizer
from qcore_blocktune.blocks import Block
from qcore_blocktune.layers import Ties, takes_correction
from qcore_blocktune.learned import LearnedWeight, Rounding


class Student:
    def __init__(self, job: qcore.Job, block: Block, ties: Ties) -> None:
        self.job, self.block, self.ties = job, block, ties
        self.config = job.config.copy()
        self.config.integer_bias = False  # its rounding is too fine to matter, and its scale moves with the others
        self.executor = qcore.Executor(job.graph, self.config, registry=job.registry, device=job.device)
        self.weights: dict[Quantizer, LearnedWeight] = {}
        self.activations: dict[Quantizer, LearnedQuantizer] = {}
        #: For each layer, a shift of each channel and the unit that it is in.
        self.shifts: dict[Operation, tuple[Tensor, Tensor]] = {}

    def learn_weights(self, rounding: Rounding, *, scales: bool) -> None:
        for layer in self.block.layers:
            for layout in self.executor.weights(layer):
                original = self.job.config.input(layer, layout.index)
                # What suits a tied weight here may harm its other uses, which this block's loss does not see.
                free = original and self.ties.may_change(original) and not self.ties.followers(original)
                if original and free and original.spec.format.uniform:
                    weight = self.job.graph.constants[layer.inputs[layout.index]].to(self.job.device)
                    self.weights[original] = LearnedWeight(original, weight, rounding, learn=scales)
                    self.config.set_input(layer, layout.index, self.weights[original])

    def learn_activations(self, generator: torch.Generator, *, scales: bool, drop: float) -> None:
        """A quantizer belongs to the block that uses it first: the frontier's values already lie on earlier ones."""
        graph, inside = self.job.graph, {operation.name for operation in self.block.operations}
        order = [operation.name for operation in graph.walk()]
        behind = set(order[: order.index(self.block.operations[0].name)])
        for original, ports in self.job.config.quantizers().items():
            users = {port.operation for port in ports}
            if users & inside and not users & behind and _is_static_activation(graph, original, ports):
                learn = scales and not original.spec.power_of_two
                self.activations[original] = LearnedQuantizer(
                    original, self.job.device, learn=learn, drop=drop, generator=generator
                )
                for port in ports:
                    self.config.set(port, self.activations[original])

    def learn_biases(self, feed: Mapping[str, Any], masks: Mapping[str, Any]) -> None:
        """A shift is learned in units of its channel's size on one feed."""

        def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            layout = self.executor.weights(operation)[0] if operation in self.block.layers else None
            if layout and layout.output_axis is not None and takes_correction(self.job.graph, operation, layout):
                powers = outputs[0].movedim(layout.output_axis, -1).square()
                if (real := qcore.real_rows(masks, powers)) is not None and real.shape[-1] == 1:
                    powers = qcore.without_padding(masks, powers)
                unit = powers.reshape(-1, powers.shape[-1]).mean(0).sqrt().nan_to_num(0, 0)
                self.shifts[operation] = torch.zeros_like(unit, requires_grad=True), unit

        with torch.no_grad():
            self.job.executor().run(feed, self.block.outputs, watch=watch)
        for layer, (shift, unit) in self.shifts.items():
            self.shifts[layer] = shift, self.job.team.agree(unit.cpu()).to(unit.device)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        self.config.corrections.update(self._corrections())
        return self.executor.run(feed, self.block.outputs)

    def _corrections(self) -> dict[str, Tensor]:
        earlier = self.job.config.corrections
        return {
            layer.name: shift * unit + (earlier[layer.name].to(unit.device) if layer.name in earlier else 0)
            for layer, (shift, unit) in self.shifts.items()
        }

    @torch.no_grad()
    def commit(self) -> None:
        """Put what was learned into the job's config, with hard rounding."""
        self.job.config.corrections.update((name, shift.cpu()) for name, shift in self._corrections().items())
        for original, activation in self.activations.items():
            original.scale = activation.frozen().scale
        for original, weight in self.weights.items():
            self.ties.assign(original, weight.frozen())


def _is_static_activation(graph: qcore.Graph, quantizer: Quantizer, ports: list[Port]) -> bool:
    computed = not any(port.value(graph) in graph.constants for port in ports)
    return computed and quantizer.spec.format.uniform and not quantizer.spec.dynamic
