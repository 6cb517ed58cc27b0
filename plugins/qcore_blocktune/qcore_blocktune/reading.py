"""The layers of a block that `gptq` can solve, and their statistics from the float and the quantized stream."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import Operation, Quantizer
from qcore.data import real_rows
from qcore.execute import ProcessGroup
from qcore_blocktune.blocks import Block
from qcore_blocktune.layers import takes_correction
from qcore_blocktune.linear import Linear, WeightView
from qcore_blocktune.loss import tempering
from qcore_blocktune.moments import Moments
from qcore_blocktune.repair import repair
from qcore_blocktune.sweep import Turn

#: More rows than this for each feature tell a small layer nothing new.
_ROWS_PER_FEATURE = 256
#: One feed in this many is kept out of the first fit, to choose its ridge.
_UNSEEN_EVERY = 8


@dataclass(frozen=True)
class Layer:
    operation: Operation
    layout: qcore.WeightInput
    linear: Linear
    view: WeightView
    weight: Tensor
    quantizer: Quantizer
    #: The value that it multiplies, and the quantizer through which it reads it.
    data: str
    reader: Quantizer | None
    #: The value that its output is added to, whose error it can also take back; or "".
    shortcut: str
    #: Whether a bias can take the mean of its error.
    centred: bool


def linear_layers(job: qcore.Job, executor: qcore.Executor, info: Mapping[str, Any], block: Block) -> list[Layer]:
    """`info` is the job's `value_info`."""
    found = []
    for operation in block.layers:
        layout = executor.weights(operation)[0]
        weight = job.graph.constants[operation.inputs[layout.index]]
        quantizer, linear = job.config.input(operation, layout.index), Linear.of(operation, layout, weight)
        if linear and quantizer and layout.data is not None:
            data, reader = operation.inputs[layout.data], job.config.input(operation, layout.data)
            reader = None if reader is job.config.source(job.graph, data) else reader
            view = WeightView(weight.shape, layout.axis, linear.groups)
            shortcut = "" if layout.output_axis is None else _shortcut(job, info, block, operation)
            centred = takes_correction(job, operation, layout)
            found.append(Layer(operation, layout, linear, view, weight, quantizer, data, reader, shortcut, centred))
    return found


def _shortcut(job: qcore.Job, info: Mapping[str, Any], block: Block, operation: Operation) -> str:
    value = operation.outputs[0]
    while (adder := job.graph.sole_consumer(value, "Add")) and adder in block.operations:
        other = adder.inputs[adder.inputs[0] == value]
        if other in block.inputs:
            return other if info[other].shape == info[operation.outputs[0]].shape else ""
        if other not in job.graph.constants:
            break
        value = adder.outputs[0]
    return ""


def read(layers: Sequence[Layer], turn: Turn, rows: int, team: ProcessGroup) -> list[Reading]:
    """One sweep over the frontier, which must be cut before the layers."""
    alike, frontier = defaultdict(list), turn.frontier
    for layer in layers:
        alike[layer.data, layer.reader, layer.linear, layer.centred, layer.shortcut and layer.operation].append(layer)
    readings = [Reading(group, rows, turn.feeds) for group in alike.values()]
    names = list(dict.fromkeys(name for layer in layers for name in (layer.data, layer.shortcut) if name))
    for index in range(len(frontier)):
        exact, noisy = (frontier.run(stream, index, names) for stream in ("float", "quantized"))
        unseen = (index * team.size + team.rank) % _UNSEEN_EVERY == min(3, turn.feeds - 1)
        masks = frontier.masks(index)
        for reading in readings:
            real = real_rows(masks, noisy[reading.first.data])
            reading.add(exact, noisy, real, turn.generator, unseen=unseen)
    for reading in readings:
        reading.merge(team)
    return readings


class Reading:
    """The statistics of the layers that read one value in one way.

    The targets are what the quantized stream's input lacks. Where that is cheaper, or a shortcut's error joins them,
    they are multiplied by the weight before they are summed and not after.
    """

    def __init__(self, layers: list[Layer], rows: int, feeds: int) -> None:
        self.layers, self.first = layers, layers[0]
        self.moments: Moments | None = None
        self._unseen: list[tuple[Tensor, Tensor]] = []
        self._weights = torch.cat([layer.view.matrix(layer.weight) for layer in layers], 2)
        _, features, channels = self._weights.shape
        self._quota = math.ceil(min(rows, _ROWS_PER_FEATURE * max(features, 16)) / feeds)
        self._projected = bool(self.first.shortcut) or 2 * channels < features

    def add(
        self,
        exact: dict[str, Tensor],
        noisy: dict[str, Tensor],
        real: Tensor | None,
        generator: torch.Generator,
        *,
        unseen: bool,
    ) -> None:
        """`real` marks what is no padding in the layers' input."""
        layer, linear = self.first, self.first.linear
        given = noisy[layer.data]
        if not given.numel() or given.shape != exact[layer.data].shape:  # a selection that came out differently
            return
        self._weights = self._weights.to(given.device)
        windows = linear.windows(layer.reader(given) if layer.reader else given)
        chosen = self._draw(linear.positions(windows), None if real is None else real.expand_as(given), generator)
        chosen = tuple(indices.to(given.device) for indices in chosen)
        features = linear.features(windows, chosen)
        exact_features = linear.features(linear.windows(exact[layer.data]), chosen)
        targets = exact_features - features
        if not linear.kernel and (factors := tempering(exact_features)) is not None:
            features, targets = features * factors, targets * factors
        targets = targets @ self._weights if self._projected else targets
        if layer.shortcut:
            wanted, carried = (linear.channels(values[layer.shortcut], chosen) for values in (exact, noisy))
            factors = tempering(wanted)
            targets += wanted - carried if factors is None else (wanted - carried) * factors
        if self.moments is None:
            self.moments = Moments(features, targets)
        elif unseen:
            self._unseen.append((features, targets))
        else:
            self.moments.add(features, targets)

    def _draw(self, positions: torch.Size, real: Tensor | None, generator: torch.Generator) -> tuple[Tensor, ...]:
        """The feed's quota of the positions that read something real."""
        pool = torch.arange(positions.numel())
        if real is not None:
            pool = pool[self.first.linear.windows(real).reshape(len(pool), -1).any(1).cpu()]
        drawn = torch.randperm(len(pool), generator=generator)[: self._quota].sort().values
        return torch.unravel_index(pool[drawn], positions)

    def merge(self, team: ProcessGroup) -> None:
        """Take in what the other processes have read. Unless each has seen the layer's input, none uses it."""
        if not all(team.gather(self.moments is not None)):
            self.moments = None
        elif self.moments and team.size > 1:
            self.moments.merge(team)
            device, own = self._weights.device, [(rows.cpu(), targets.cpu()) for rows, targets in self._unseen]
            self._unseen = [
                (rows.to(device), targets.to(device)) for part in team.gather(own) for rows, targets in part
            ]

    def finish(self, moments: Moments) -> list[tuple[Layer, Tensor, Tensor]]:
        """Each layer with the repair of its weights and the mean error of its outputs. The moments are whole after."""
        unseen = None
        if self._unseen:
            unseen = torch.cat([rows for rows, _ in self._unseen], 1), torch.cat([rows for _, rows in self._unseen], 1)
            self._unseen.clear()
        change = repair(moments, unseen, self._at_outputs, centred=self.first.centred)
        if unseen:
            moments.add(*unseen)
        widths = [layer.view.matrix(layer.weight).shape[2] for layer in self.layers]
        drift = self._at_outputs(moments.means()[1])
        return list(zip(self.layers, change.split(widths, 2), drift.split(widths, 2), strict=True))

    def _at_outputs(self, targets: Tensor) -> Tensor:
        return targets if self._projected else targets @ self._weights
