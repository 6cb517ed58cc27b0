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
from qcore_blocktune.experts import split_experts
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
    #: The factor on its output, as that is added to the shortcut.
    gain: float = 1.0


def gather_statistics(fits: Sequence[LayerFit], task: BlockTask, rows: int) -> list[Statistics | ExpertStatistics]:
    """One sweep over the block's inputs, for at most `rows` rows of each layer."""
    block, inputs, processes = task.block, task.inputs, task.processes
    alike = defaultdict(list)
    routed = [fit.layer for fit in fits if fit.layer.routing]
    for fit in (fit for fit in fits if not fit.layer.routing):
        owner = fit.layer if fit.shortcut else None  # a shortcut's error is one layer's to take back
        alike[fit.layer.rows_key, fit.centred, owner].append(fit)
    found: list[Statistics | ExpertStatistics] = [Statistics(group, rows, task.feeds) for group in alike.values()]
    found += [ExpertStatistics(layer, rows, task.feeds) for layer in routed]
    needed = (name for fit in fits for name in (fit.layer.input, fit.shortcut, *fit.layer.routing))
    names = list(dict.fromkeys(filter(None, needed)))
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
        self._gain = fits[0].gain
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
        positions = layer.positions(given, real)
        chosen = positions[torch.randperm(len(positions), generator=generator)[: self._quota].sort().values]
        features = layer.rows(layer.quantize_input(given), chosen)
        exact_features = layer.rows(exact[layer.input], chosen)
        targets, lacking = exact_features - features, None
        if not layer.kernel and (factors := tempering(exact_features)) is not None:
            features, targets = features * factors, targets * factors
        if self.shortcut:
            wanted, carried = (layer.output_rows(values[self.shortcut], chosen) for values in (exact, noisy))
            factors = tempering(wanted)
            lacking = (wanted - carried if factors is None else (wanted - carried) * factors) / self._gain
        self.add_rows(features, targets, lacking, unseen=unseen)

    def add_rows(self, features: Tensor, targets: Tensor, lacking: Tensor | None = None, *, unseen: bool) -> None:
        """`lacking` is the shortcut's error."""
        self._weights = self._weights.to(features.device)
        targets = targets @ self._weights if self._projected else targets
        if lacking is not None:
            targets += lacking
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


class ExpertStatistics:
    """Those of each expert of a layer, on its own tokens. A token counts by the expert's share of its result."""

    def __init__(self, layer: Layer, rows: int, feeds: int) -> None:
        self.layers = [layer]
        self.experts = [Statistics([LayerFit(expert)], rows, feeds) for expert in split_experts(layer)]
        #: Whether a feature means the same to all experts.
        self._is_shared = False

    def add(
        self,
        exact: dict[str, Tensor],
        noisy: dict[str, Tensor],
        real: Tensor | None,
        generator: torch.Generator,
        *,
        unseen: bool,
    ) -> None:
        (layer,) = self.layers
        given, wanted = layer.quantize_input(noisy[layer.input]), exact[layer.input]
        choices, shares = (noisy[name].to(given.device) for name in layer.routing)
        self._is_shared = given.ndim == 2
        if self._is_shared:
            given, wanted = (rows[:, None].expand(*choices.shape, -1) for rows in (given, wanted))
        else:  # a row has a float twin only where the float model chose that expert too
            same = choices[:, :, None] == exact[layer.routing[0]].to(given.device)[:, None]
            wanted = (same.to(wanted) @ wanted).where(same.any(2, keepdim=True), given)
        factors = shares[..., None] / shares.mean()
        if (tempered := tempering(wanted)) is not None:
            factors = factors * tempered
        for number, statistics in enumerate(self.experts):
            own = (choices == number if real is None or not self._is_shared else (choices == number) & real).nonzero()
            if len(own):
                features, factor = given[own.unbind(1)], factors[own.unbind(1)]
                targets = wanted[own.unbind(1)] - features
                statistics.add_rows((features * factor)[None], (targets * factor)[None], unseen=unseen)

    def merge(self, processes: ProcessGroup) -> None:
        for statistics in self.experts:
            statistics.merge(processes)

    def pooled(self) -> Tensor | None:
        """The Hessian that an expert which saw few tokens leans on: that of all tokens, or else only its mean size."""
        seen = [statistics.moments for statistics in self.experts if statistics.moments]
        if not seen:
            return None
        total = seen[0].products(centred=False)[0].mul_(seen[0].count)
        for moments in seen[1:]:
            total.add_(moments.products(centred=False)[0], alpha=moments.count)
        total /= sum(moments.count for moments in seen)
        return total if self._is_shared else torch.eye(total.shape[1]).to(total)[None] * total[0].diagonal().mean()
