"""A block whose quantizers and biases are parameters. The job changes only when it is committed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import Block, Layer, Operation, Quantizer
from qcore.calibration import LearnedQuantizer
from qcore.data import real_rows, without_padding
from qcore.quant import Port
from qcore_blocktune.learned import LearnedGrid, LearnedRange, LearnedWeight, Rounding
from qcore_blocktune.norms import Norm, find_norm
from qcore_blocktune.ties import Ties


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
            original, device = layer.quantizer, self.job.device
            # What suits a tied weight here may harm its other uses, which this block's loss does not see.
            if not original or not self.ties.may_change(original) or self.ties.is_tied(original):
                continue
            if rounding != "fixed" and original.spec.format.uniform:
                self.weights[original] = LearnedWeight(original, layer.weight.to(device), rounding, learn=scales)
            else:
                self.weights[original] = LearnedGrid(original, layer.weight, device, learn=scales)
            self.config.set_input(layer.operation, layer.layout.index, self.weights[original])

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
            has_bias = layer.name in self.config.corrections or layer.bias is not None
            if layer.layout.output_axis is not None and (add or has_bias) and layer.takes_correction(self.job.target):
                axes[layer] = layer.layout.output_axis

        def watch(layer: Layer, _: Tensor, output: Tensor) -> None:
            if layer in axes:
                powers = output.movedim(axes[layer], -1).square()
                if (real := real_rows(masks, powers)) is not None and real.shape[-1] == 1:
                    powers = without_padding(masks, powers)
                unit = powers.reshape(-1, powers.shape[-1]).mean(0).sqrt().nan_to_num(0, 0)
                self.shifts[layer.operation] = torch.zeros_like(unit, requires_grad=True), unit

        with torch.no_grad():
            self.block.run(feed, self.block.outputs if axes else (), quantized=True, watch=watch)
        for operation, (shift, unit) in self.shifts.items():
            self.shifts[operation] = shift, self.job.team.agree(unit.cpu()).to(unit.device)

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
