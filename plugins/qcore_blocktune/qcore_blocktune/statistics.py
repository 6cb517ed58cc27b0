"""The statistics that `gptq` solves a block's layers from, taken on the float and the quantized stream."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Layer
from qcore.data import real_rows
from qcore.execute import ProcessGroup
from qcore_blocktune.loss import tempering
from qcore_blocktune.moments import Moments
from qcore_blocktune.repair import repair
from qcore_blocktune.sweep import BlockTask

#: More rows than this for each feature tell a small layer nothing new.
_ROWS_PER_FEATURE = 256
#: One feed in this many is kept out of the first fit, to choose its ridge.
_UNSEEN_EVERY = 8


@dataclass(frozen=True)
class LayerFit:
    """A layer, and which errors besides its own it is to take back."""

    layer: Layer
    #: The block's input that its output is added to, or "".
    shortcut: str = ""
    #: Whether a bias can take the mean of its error.
    centred: bool = False


def gather_statistics(fits: Sequence[LayerFit], task: BlockTask, rows: int) -> list[Statistics]:
    """One sweep over the block's inputs, for at most `rows` rows of each layer."""
    block, inputs, processes = task.block, task.inputs, task.processes
    alike = defaultdict(list)
    for fit in fits:
        owner = fit.layer if fit.shortcut else None  # a shortcut's error is one layer's to take back
        alike[fit.layer.rows_key, fit.centred, owner].append(fit)
    found = [Statistics(group, rows, task.feeds) for group in alike.values()]
    names = list(dict.fromkeys(name for fit in fits for name in (fit.layer.input, fit.shortcut) if name))
    for index in range(len(inputs)):
        exact = block.run(inputs.feed("float", index, block.inputs), names, quantized=False)
        noisy = block.run(inputs.feed("quantized", index, block.inputs), names, quantized=True)
        unseen = (index * processes.size + processes.rank) % _UNSEEN_EVERY == min(3, task.feeds - 1)
        masks = inputs.masks(index)
        for statistics in found:
            real = real_rows(masks, noisy[statistics.layers[0].input])
            statistics.add(exact, noisy, real, task.generator, unseen=unseen)
    for statistics in found:
        statistics.merge(processes)
    return found


class Statistics:
    """The statistics of the layers that get the same rows.

    The targets are what the quantized stream's input lacks. Where that is cheaper, or a shortcut's error joins them,
    they are multiplied by the weight before they are summed and not after.
    """

    def __init__(self, fits: list[LayerFit], rows: int, feeds: int) -> None:
        self.layers = [fit.layer for fit in fits]
        self.shortcut, self.centred = fits[0].shortcut, fits[0].centred
        self.moments: Moments | None = None
        self._unseen: list[tuple[Tensor, Tensor]] = []
        self._weights = torch.cat([layer.matrix for layer in self.layers], 2)
        _, features, channels = self._weights.shape
        self._quota = math.ceil(min(rows, _ROWS_PER_FEATURE * max(features, 16)) / feeds)
        self._projected = bool(self.shortcut) or 2 * channels < features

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
        layer = self.layers[0]
        given = noisy[layer.input]
        if not given.numel() or given.shape != exact[layer.input].shape:  # a selection that came out differently
            return
        self._weights = self._weights.to(given.device)
        positions = layer.positions(given, real)
        chosen = positions[torch.randperm(len(positions), generator=generator)[: self._quota].sort().values]
        features = layer.rows(layer.quantize_input(given), chosen)
        exact_features = layer.rows(exact[layer.input], chosen)
        targets = exact_features - features
        if not layer.kernel and (factors := tempering(exact_features)) is not None:
            features, targets = features * factors, targets * factors
        targets = targets @ self._weights if self._projected else targets
        if self.shortcut:
            wanted, carried = (layer.output_rows(values[self.shortcut], chosen) for values in (exact, noisy))
            factors = tempering(wanted)
            targets += wanted - carried if factors is None else (wanted - carried) * factors
        if self.moments is None:
            self.moments = Moments(features, targets)
        elif unseen:
            self._unseen.append((features, targets))
        else:
            self.moments.add(features, targets)

    def merge(self, processes: ProcessGroup) -> None:
        """Take in what the other processes have read. Unless each has seen the layer's input, none uses it."""
        if not all(processes.gather(self.moments is not None)):
            self.moments = None
        elif self.moments and processes.size > 1:
            self.moments.merge(processes)
            device, own = self._weights.device, [(rows.cpu(), targets.cpu()) for rows, targets in self._unseen]
            self._unseen = [
                (rows.to(device), targets.to(device)) for part in processes.gather(own) for rows, targets in part
            ]

    def finish(self, moments: Moments) -> list[tuple[Layer, Tensor, Tensor]]:
        """Each layer with the repair of its weights and the mean error of its outputs. The moments are whole after."""
        unseen = None
        if self._unseen:
            unseen = torch.cat([rows for rows, _ in self._unseen], 1), torch.cat([rows for _, rows in self._unseen], 1)
            self._unseen.clear()
        change = repair(moments, unseen, self._at_outputs, centred=self.centred)
        if unseen:
            moments.add(*unseen)
        widths = [layer.output_channels // layer.groups for layer in self.layers]
        drift = self._at_outputs(moments.means()[1])
        return list(zip(self.layers, change.split(widths, 2), drift.split(widths, 2), strict=True))

    def _at_outputs(self, targets: Tensor) -> Tensor:
        return targets if self._projected else targets @ self._weights
