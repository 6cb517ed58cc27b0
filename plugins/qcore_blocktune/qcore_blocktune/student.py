"""A block whose quantizers and biases are parameters. The job changes only when it is committed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import Operation, Quantizer
from qcore.calibration import LearnedQuantizer
from qcore.data import real_rows, without_padding
from qcore.quant import Port
from qcore_blocktune.blocks import Block
from qcore_blocktune.layers import Ties, takes_correction
from qcore_blocktune.learned import LearnedGrid, LearnedRange, LearnedWeight, Rounding
from qcore_blocktune.norms import Norm, find_norm


class Student:
    def __init__(self, job: qcore.Job, block: Block, ties: Ties) -> None:
        self.job, self.block, self.ties = job, block, ties
        self.config = job.config.copy()
        self.config.integer_bias = False  # its rounding is too fine to matter, and its scale moves with the others
        self.executor = qcore.Executor(job.graph, self.config, registry=job.registry, device=job.device)
        self.weights: dict[Quantizer, LearnedWeight | LearnedGrid] = {}
        self.activations: dict[Quantizer, LearnedQuantizer] = {}
        #: For each layer, a shift of each channel and the unit that it is in.
        self.shifts: dict[Operation, tuple[Tensor, Tensor]] = {}
        self.norms: dict[Operation, Norm] = {}
        #: The activations behind a Clip. A range that grew past its bound would cost an operation at run time.
        self._bounded: list[LearnedQuantizer] = []

    def learn_weights(self, rounding: Rounding, *, scales: bool) -> None:
        for layer in self.block.layers:
            for layout in self.executor.weights(layer):
                original = self.job.config.input(layer, layout.index)
                # What suits a tied weight here may harm its other uses, which this block's loss does not see.
                if not original or not self.ties.may_change(original) or self.ties.followers(original):
                    continue
                weight, device = self.job.graph.constants[layer.inputs[layout.index]], self.job.device
                if rounding != "fixed" and original.spec.format.uniform:
                    self.weights[original] = LearnedWeight(original, weight.to(device), rounding, learn=scales)
                else:
                    self.weights[original] = LearnedGrid(original, weight, device, learn=scales)
                self.config.set_input(layer, layout.index, self.weights[original])

    def learn_activations(
        self, generator: torch.Generator, *, scales: bool, drop: float = 0, zero_points: bool = False
    ) -> None:
        """A quantizer belongs to the block that uses it first: the frontier's values already lie on earlier ones."""
        graph, inside = self.job.graph, {operation.name for operation in self.block.operations}
        order = [operation.name for operation in graph.walk()]
        behind = set(order[: order.index(self.block.operations[0].name)])
        for original, ports in self.job.config.quantizers().items():
            users = {port.operation for port in ports}
            if users & inside and not users & behind and _is_static_activation(graph, original, ports):
                learn = scales and not original.spec.power_of_two
                learned = LearnedQuantizer(original, self.job.device, learn=learn, drop=drop, generator=generator)
                if zero_points and LearnedRange.suits(original):
                    learned = LearnedRange(original, self.job.device)
                self.activations[original] = learned
                for port in ports:
                    self.config.set(port, learned)
                if any(port.side == "output" and graph[port.operation].kind == "Clip" for port in ports):
                    self._bounded.append(learned)

    def learn_biases(self, feed: Mapping[str, Any], masks: Mapping[str, Any], *, add: bool = True) -> None:
        """A shift is learned in units of its channel's size on one feed. With `add`, also where there is no bias."""
        axes = {}
        for layer in self.block.layers:
            layout = self.executor.weights(layer)[0]
            has_bias = layer.name in self.config.corrections or (layout.bias and layer.input(layout.bias))
            if layout.output_axis is not None and (add or has_bias) and takes_correction(self.job, layer, layout):
                axes[layer] = layout.output_axis

        def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            if operation in axes:
                powers = outputs[0].movedim(axes[operation], -1).square()
                if (real := real_rows(masks, powers)) is not None and real.shape[-1] == 1:
                    powers = without_padding(masks, powers)
                unit = powers.reshape(-1, powers.shape[-1]).mean(0).sqrt().nan_to_num(0, 0)
                self.shifts[operation] = torch.zeros_like(unit, requires_grad=True), unit

        with torch.no_grad():
            self.job.executor().run(feed, self.block.outputs if axes else (), watch=watch)
        for layer, (shift, unit) in self.shifts.items():
            self.shifts[layer] = shift, self.job.team.agree(unit.cpu()).to(unit.device)

    def learn_norms(self, room: int) -> None:
        """The weights behind a norm are written anew, so norms are taken only while those fit in `room` bytes."""
        fixed = {original for original, weight in self.weights.items() if isinstance(weight, LearnedGrid)}
        for operation in reversed(self.block.operations):
            if operation.outputs[0] not in self.block.outputs and (norm := find_norm(self.job, operation, fixed)):
                room -= sum(self.job.graph.constants[name].nbytes for name in norm.readers)
                if room >= 0:
                    self.norms[operation] = norm

    def parameters(self) -> dict[str, list[Tensor]]:
        """Those that are learned, by kind."""
        kinds: dict[str, list[Tensor]] = {"code": [], "chosen code": []}
        for original, weight in self.weights.items():
            if isinstance(weight, LearnedWeight):
                kinds["code" if original.codes is None or weight.soft else "chosen code"].append(weight.position)
        kinds |= {
            "weight scale": [weight.log_gain for weight in self.weights.values()],
            "activation scale": [activation.log_gain for activation in self.activations.values()],
            "zero point": [grid.shift for grid in self.activations.values() if isinstance(grid, LearnedRange)],
            "bias": [shift for shift, _ in self.shifts.values()],
            "norm": [norm.log_gain for norm in self.norms.values()],
        }
        return {kind: [tensor for tensor in tensors if tensor.requires_grad] for kind, tensors in kinds.items()}

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        return self.executor.run(feed, outputs, watch=self._apply_norm)

    def _apply_norm(self, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation in self.norms:
            outputs[0] = outputs[0] * self.norms[operation].log_gain.exp()

    def refresh(self) -> None:
        """Before each run, let the biases follow their parameters."""
        self.config.corrections.update(self._corrections())

    @torch.no_grad()
    def settle(self, push: float) -> None:
        """After each step, bring the parameters within their bounds."""
        for weight in self.weights.values():
            if isinstance(weight, LearnedWeight):
                weight.settle(push)
        for activation in self._bounded:
            activation.log_gain.clamp_(max=0)

    def _corrections(self) -> dict[str, Tensor]:
        earlier = self.job.config.corrections
        return {
            layer.name: shift * unit + (earlier[layer.name].to(unit.device) if layer.name in earlier else 0)
            for layer, (shift, unit) in self.shifts.items()
        }

    @torch.no_grad()
    def commit(self) -> None:
        """Put what was learned into the job, with hard rounding."""
        self.job.config.corrections.update((name, shift.cpu()) for name, shift in self._corrections().items())
        for original, activation in self.activations.items():
            frozen = activation.frozen()
            original.scale, original.zero_point = frozen.scale, frozen.zero_point
        for original, weight in self.weights.items():
            self.ties.assign(original, weight.frozen())
        for norm in self.norms.values():
            self.job.graph.constants.update(norm.rescaled(self.job.graph))


def _is_static_activation(graph: qcore.Graph, quantizer: Quantizer, ports: list[Port]) -> bool:
    computed = not any(port.value(graph) in graph.constants for port in ports)
    return computed and quantizer.spec.format.uniform and not quantizer.spec.dynamic
