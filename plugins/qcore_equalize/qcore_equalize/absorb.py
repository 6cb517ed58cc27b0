"""Absorbing high biases (Nagel et al. 2019, section 4.1.3): relu(x) = relu(x - c) + c wherever x ≥ c ≥ 0."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Job, Layer, Operation
from qcore.calibration import ChannelMoments
from qcore_equalize.groups import Group
from qcore_equalize.labels import PINNED
from qcore_equalize.layers import editable_layers
from qcore_equalize.movement import REDUCTIONS, VIEWS
from qcore_equalize.selection import groups_between_layers, measure_inputs, require_at_least

log = logging.getLogger(__name__)

_CUTS = ("Relu", "Clip", "LeakyRelu", "PRelu")
#: f(x - c) = f(x) - c.
_SHIFTING = (
    *("Identity", "MaxPool", "GlobalMaxPool", "GlobalAveragePool", "Transpose", "Slice", "Split", "Gather", "Concat"),
    *("Shape", "Size", *VIEWS, *(kind for kind in REDUCTIONS if kind != "ReduceSum")),
)


@dataclass(frozen=True)
class AbsorbBias:
    """Move the part of a channel's level that its ReLU never cuts into the next layer's bias.

    That is exact only for inputs that keep the channel above this level. It skips groups with a residual Add, or with a
    reader that pads or is a ConvTranspose, since added zeros would not get the level back.
    """

    #: How many standard deviations below its mean a channel is expected to stay above.
    deviations: float = 3.0
    #: How many of the samples the levels are measured on.
    samples: int = 128
    #: Name patterns. A group is taken if any of its layers fits one.
    layers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(self, deviations=0, samples=1)

    def run(self, job: Job) -> None:
        layers, feeds = editable_layers(job), job.samples.subset(self.samples)
        groups = [group for group in groups_between_layers(job, layers, self.layers) if _can_shift(group, layers)]
        log.info("found %d groups that can pass a bias on", len(groups))
        watched = {group: _watched(group) for group in groups}
        moments = measure_inputs(job, feeds, {op: labels for ops in watched.values() for op, labels in ops.items()})
        reached = [group for group in groups if moments.keys() >= watched[group].keys()]
        levels = {group: self._level(group, moments) for group in reached}
        levels = {group: level for group, level in levels.items() if level.any()}
        # Biases move last: a MatMul that gets its first has another output than its group knows.
        shifts = [shift for group, level in levels.items() for shift in _lower(group, layers, level)]
        for layer, shift in shifts:
            _add_bias(layer, shift.expand(layer.output_channels).to(layer.weight))
        job.graph.prune()
        channels = sum(int(level.count_nonzero()) for level in levels.values())
        job.details["absorb-bias"] = {"groups": len(levels), "channels": channels}

    def _level(self, group: Group, moments: dict[Operation, ChannelMoments]) -> Tensor:
        """For each label, a level that its values are not expected to fall below, nor were seen to."""
        level = torch.full((group.size,), torch.inf, dtype=torch.float64)
        for operation, labels in _watched(group).items():
            seen = moments[operation]
            safe = torch.minimum(seen.low, seen.mean - self.deviations * seen.variance.sqrt())
            level.scatter_reduce_(0, labels.flatten(), safe.flatten(), "amin")
        level[PINNED] = 0
        return level.nan_to_num(posinf=0).clamp(min=0)


def _watched(group: Group) -> dict[Operation, Tensor]:
    """A level must lie below every value that is cut, and there is no use in one above any that is read."""
    operations = [*(op for op in group.crossed if op.kind in _CUTS), *group.operations("consumer")]
    return {operation: group.values[operation.inputs[0]] for operation in operations}


def _can_shift(group: Group, layers: dict[Operation, Layer]) -> bool:
    graph = group.graph
    if group.operations("gain") or not any(operation.kind in _CUTS for operation in group.crossed):
        return False
    for consumer in group.operations("consumer"):
        # Zeros of padding, or between a ConvTranspose's strides, would not get the level back.
        if consumer.kind == "ConvTranspose" or layers[consumer].is_padded:
            return False
        if consumer.input(2) and graph.constant(consumer, 2) is None:
            return False
    return all(_passes_a_shift(group, operation) for operation in group.crossed)


def _passes_a_shift(group: Group, operation: Operation) -> bool:
    graph = group.graph
    if operation.kind == "Add":  # only as a MatMul's bias, since the shift goes there
        product = next((name for name in operation.inputs if name in group.values), "")
        is_bias = graph.producer(product) in group.operations("producer")
        return is_bias and any(name in graph.constants for name in operation.inputs)
    if operation.kind == "Min":
        return all(name in graph.constants for name in operation.inputs[1:]) and operation in group.operations("bound")
    if operation.kind == "AveragePool":
        return not operation.attributes.get("count_include_pad")
    return operation.kind in (*_CUTS, *_SHIFTING)


def _lower(group: Group, layers: dict[Operation, Layer], level: Tensor) -> list[tuple[Layer, Tensor]]:
    """Lower a group's bounds by a level, and return what its layers' biases must gain for its values to follow."""
    group.open_bounds()
    for tap in group.taps:
        if tap.role == "bound":
            bound = group.constant(tap)
            group.graph.set_constant(tap.operation, tap.index, bound - level.to(bound)[tap.labels])
    shifts = []
    for operation in group.operations("producer"):
        shifts.append((layers[operation], -level[group.values[operation.outputs[0]]].flatten()))
    for operation in group.operations("consumer"):
        layer, read = layers[operation], level[group.values[operation.inputs[0]]]
        shifts.append((layer, _response(layer, read.flatten().expand(layer.input_channels))))
    return shifts


def _response(layer: Layer, level: Tensor) -> Tensor:
    """What each output channel gains, away from any padding, when each input channel rises by `level`."""
    products = layer.weight * layer.per_input(level.to(layer.weight))
    return products.movedim(layer.channel_axis, 0).flatten(1).sum(1) * layer.gain


def _add_bias(layer: Layer, shift: Tensor) -> None:
    graph, operation = layer.graph, layer.operation
    if operation.kind != "MatMul":
        bias, beta = graph.constant(operation, 2), operation.attributes.pop("beta", 1.0)
        graph.set_constant(operation, 2, shift if bias is None else bias * beta + shift)
        return
    result = operation.outputs[0]
    add = graph.sole_consumer(result, "Add")
    if add and (bias := graph.constant(add, index := 1 - add.inputs.index(result))) is not None:
        graph.set_constant(add, index, bias + shift)
        return
    graph.rewire(operation, outputs=[product := graph.unique_name(f"{result}_product")])
    graph.add("Add", [product, shift], [result], name=f"{operation.name}_bias", after=operation)
