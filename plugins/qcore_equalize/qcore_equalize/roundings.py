"""Where a group's channels will be rounded, with their ranges and their effect on the outputs, from the samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore import Job, Layer, Operation, QuantConfig, Quantizer, QuantSpec, Samples
from qcore.accuracy import Probe, tapped
from qcore.calibration import ChannelMoments
from qcore_equalize.gates import closing_point
from qcore_equalize.groups import Group, Tap
from qcore_equalize.labels import pooled, ranked
from qcore_equalize.noise import RoundedValues, RoundedWeight, Rounding

#: How many samples the gradients are taken on.
_PROBED_SAMPLES = 16


def steps_of(spec: QuantSpec) -> int:
    return int(spec.highest - spec.lowest)


def static_grids(job: Job, plan: QuantConfig) -> dict[str, Quantizer]:
    """The computed values that will be rounded to evenly spaced codes, over a range from the samples."""
    found = {port.value(job.graph): quantizer for port, quantizer in plan.items()}
    return {
        name: quantizer
        for name, quantizer in found.items()
        if name not in job.graph.constants and quantizer.spec.format.uniform and not quantizer.spec.dynamic
    }


class Survey:
    """What the float model does in the channels of some groups."""

    def __init__(self, job: Job, plan: QuantConfig, layers: Mapping[Operation, Layer], groups: Sequence[Group]) -> None:
        self._job, self._plan, self._layers, self.grids = job, plan, layers, static_grids(job, plan)
        shapes: dict[str, torch.Size] = {}
        for group in groups:
            read = {operation.inputs[0] for operation in group.operations("consumer")}
            shapes |= {
                name: labels.shape for name, labels in group.values.items() if name in self.grids or name in read
            }
        self._moments = {name: ChannelMoments(tuple(shape)) for name, shape in shapes.items()}
        #: By value: the squared gradients, summed for each channel.
        self._effects = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        #: The same for each consumer's output. Unlike a value's rounding, that of a weight also moves exact zeros.
        self._layer_effects = {
            operation: torch.zeros(layers[operation].output_channels, dtype=torch.float64)
            for group in groups
            for operation in group.operations("consumer")
        }

    def measure(self, samples: Samples) -> None:
        job, probed = self._job, samples.subset(_PROBED_SAMPLES)
        executor = job.executor(quantized=False)
        probe = Probe(executor, job.evaluator.evaluate(), len(probed))
        for feed in job.progress(probed, "weighing channels"):
            probe.run(feed, self._tap)
        with torch.no_grad():
            for feed in job.progress(samples.without(probed), "measuring channels"):
                executor.run(feed, watch=self._observe)

    def _observe(self, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        for name, value in zip(operation.outputs, outputs, strict=False):
            if name in self._moments and value.numel():
                self._moments[name].observe(value.detach())

    def _tap(self, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        self._observe(operation, inputs, outputs)
        for index, name in enumerate(operation.outputs):
            if name in self._effects:
                outputs[index] = tapped(outputs[index], partial(self._add_effect, name, outputs[index].detach()))
        if operation in self._layer_effects:
            outputs[0] = tapped(outputs[0], partial(self._add_layer_effect, self._layers[operation]))

    def _add_effect(self, name: str, value: Tensor, gradient: Tensor) -> None:
        """Zero is on every grid."""
        effects = self._effects[name]
        effects += (
            gradient.square().mul_(value != 0).sum_to_size(ranked(effects, value.ndim).shape).cpu().view_as(effects)
        )

    def _add_layer_effect(self, layer: Layer, gradient: Tensor) -> None:
        channels = gradient.square().movedim(-1 - len(layer.kernel), 0)
        self._layer_effects[layer.operation] += channels.reshape(len(channels), -1).sum(1).cpu()

    def roundings(self, group: Group) -> list[Rounding]:
        """Empty if the samples do not reach all of the group, or give it values that are not finite."""
        seen = [self._moments[name] for name in group.values if name in self._moments]
        if not all(moments.count and moments.peak.isfinite().all() for moments in seen):
            return []
        sharing = defaultdict(list)
        for name in group.values:
            if name in self.grids:
                sharing[self.grids[name]].append(name)
        values = [self._rounded_values(group, quantizer.spec, names) for quantizer, names in sharing.items()]
        weights = [
            self._rounded_weight(group, tap, quantizer.spec)
            for tap in group.taps
            if tap.role == "consumer" and (quantizer := self._plan.input(tap.operation, tap.index))
        ]
        return [*values, *weights]

    def _rounded_values(self, group: Group, spec: QuantSpec, names: list[str]) -> RoundedValues:
        below, above, sensitivity = torch.zeros(3, group.size, dtype=torch.float64)
        floors = {gate.inputs[0]: closing_point(gate) for gate in group.operations("gate")}
        for name in names:
            moments, labels, producer = self._moments[name], group.values[name], self._job.graph.producer(name)
            low = moments.low.clamp(min=floors.get(name, -torch.inf))
            below = below.maximum(pooled(-low, labels, group.size))
            above = above.maximum(pooled(moments.high, labels, group.size))
            only_moved = producer and producer.kind in self._job.target.same_grid and producer.inputs[0] in names
            if not only_moved:
                sensitivity = sensitivity + pooled(self._effects[name], labels, group.size, "sum")
        if spec.symmetric and spec.signed:
            below = above = below.maximum(above)
        return RoundedValues(below, above, sensitivity, steps_of(spec))

    def _rounded_weight(self, group: Group, tap: Tap, spec: QuantSpec) -> RoundedWeight:
        layer = self._layers[tap.operation]
        positions = torch.Size(layer.kernel).numel()
        peaks = layer.matrix.abs().unflatten(1, (positions, -1)).amax(1).cpu().double()
        labels, variance = (
            vector.flatten().expand(layer.input_channels).reshape(layer.groups, -1)
            for vector in (group.values[layer.input], self._moments[layer.input].variance)
        )
        sensitivity = self._layer_effects[tap.operation].reshape(layer.groups, -1)
        return RoundedWeight(peaks, labels, variance * positions, sensitivity, steps_of(spec))
