"""The statistics that `gptq` solves a block's layers from, taken on the float and the quantized stream."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qcore import Layer
from qcore.data import real_rows
from qcore.execute import ProcessGroup
from qcore_blocktune.experts import split_experts
from qcore_blocktune.loss import Tempering
from qcore_blocktune.moments import Moments
from qcore_blocktune.repair import Regression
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
    routed = [fit for fit in fits if fit.layer.routing]
    for fit in (fit for fit in fits if not fit.layer.routing):
        owner = fit.layer if fit.shortcut else None  # a shortcut's error is one layer's to take back
        alike[fit.layer.rows_key, fit.centred, owner].append(fit)
    tempering = Tempering()
    found: list[Statistics | ExpertStatistics] = [Statistics(group, rows, task.feeds) for group in alike.values()]
    found += [ExpertStatistics(fit, rows, task.feeds) for fit in routed]
    needed = (name for fit in fits for name in (fit.layer.input, fit.shortcut, *fit.layer.routing))
    names = list(dict.fromkeys(filter(None, needed)))
    for index in range(len(inputs)):
        exact = block.run(inputs.feed("float", index, block.inputs), names, quantized=False)
        noisy = block.run(inputs.feed("quantized", index, block.inputs), names, quantized=True)
        number = index * processes.size + processes.rank
        unseen = number % _UNSEEN_EVERY == min(3, task.feeds - 1)
        tempering.keeps_limits = number >= task.feeds - task.synthetic
        masks = inputs.masks(index)
        for statistics in found:
            real = real_rows(masks, noisy[statistics.layers[0].input])
            statistics.add(exact, noisy, real, task.generator, tempering, unseen=unseen)
    for statistics in found:
        statistics.merge(processes)
    return found


class Statistics(Regression):
    """The statistics of the layers that get the same rows.

    The targets are what the quantized stream's input lacks. Where that is cheaper, or a shortcut's error joins them,
    they are multiplied by the weight before they are summed and not after.
    """

    def __init__(self, fits: list[LayerFit], rows: int, feeds: int) -> None:
        super().__init__()
        self.layers = [fit.layer for fit in fits]
        self.shortcut, self.centred = fits[0].shortcut, fits[0].centred
        self._gain = fits[0].gain
        matrices = [layer.matrix for layer in self.layers]
        self._weights = torch.cat(matrices, 2) if len(matrices) > 1 else matrices[0]
        _, features, channels = self._weights.shape
        self._quota = math.ceil(min(rows, _ROWS_PER_FEATURE * max(features, 16)) / feeds)
        self._projected = bool(self.shortcut) or 2 * channels < features

    def add(
        self,
        exact: dict[str, Tensor],
        noisy: dict[str, Tensor],
        real: Tensor | None,
        generator: torch.Generator,
        tempering: Tempering,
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
        if not layer.kernel and (factors := tempering.factors(layer.input, exact_features, features)) is not None:
            features, targets = features * factors, targets * factors
        if self.shortcut:
            wanted, carried = (layer.output_rows(values[self.shortcut], chosen) for values in (exact, noisy))
            lacking = _lacking(self.shortcut, wanted, carried, tempering) / self._gain
        self.add_rows(features, targets, lacking, unseen=unseen)

    def add_rows(self, features: Tensor, targets: Tensor, lacking: Tensor | None = None, *, unseen: bool) -> None:
        """`lacking` is the shortcut's error."""
        self._weights = self._weights.to(features.device)
        targets = targets @ self._weights if self._projected else targets
        if lacking is not None:
            targets += lacking
        self.add_moments(features, targets, unseen=unseen)

    def finish(self, moments: Moments) -> list[tuple[Layer, Tensor, Tensor]]:
        """Each layer with the repair of its weights and the mean error of its outputs. The moments are whole after."""
        change = self.fit(moments, self._at_outputs, centred=self.centred)
        widths = [layer.output_channels // layer.groups for layer in self.layers]
        drift = self._at_outputs(moments.means()[1])
        return list(zip(self.layers, change.split(widths, 2), drift.split(widths, 2), strict=True))

    def _at_outputs(self, targets: Tensor) -> Tensor:
        return targets if self._projected else targets @ self._weights


class ExpertStatistics:
    """Those of each expert of a layer, on its own tokens. A token counts by the expert's share of its result.

    Where all experts read the same row of a token, one regression on all tokens repairs the input of all. That is
    nearly as accurate as one for each, and takes a tenth of the time.
    """

    def __init__(self, fit: LayerFit, rows: int, feeds: int) -> None:
        self.layers, self._fit = [fit.layer], fit
        self.experts = [
            Statistics([replace(fit, layer=expert, centred=False)], rows, feeds) for expert in split_experts(fit.layer)
        ]
        #: Those of the input that the experts share, if they do.
        self._common = Regression()

    def add(
        self,
        exact: dict[str, Tensor],
        noisy: dict[str, Tensor],
        real: Tensor | None,
        generator: torch.Generator,
        tempering: Tempering,
        *,
        unseen: bool,
    ) -> None:
        (layer,) = self.layers
        given, wanted = layer.quantize_input(noisy[layer.input]), exact[layer.input]
        choices, shares = (noisy[name].to(given.device) for name in layer.routing)
        is_shared = given.ndim == 2
        if not is_shared:  # a row has a float twin only where the float model chose that expert too
            same = choices[:, :, None] == exact[layer.routing[0]].to(given.device)[:, None]
            wanted = (same.to(wanted) @ wanted).where(same.any(2, keepdim=True), given)
        errors, factors = wanted - given, shares[..., None] / shares.mean()
        if (tempered := tempering.factors(layer.input, wanted, given)) is not None:
            given, errors = given * tempered, errors * tempered
        if is_shared:
            tokens = slice(None) if real is None else real[:, 0]
            given, choices, factors = given[tokens], choices[tokens], factors[tokens]
            self._common.add_moments(given[None], errors[tokens][None], unseen=unseen)
        lacking = self._shortcut_error(exact, noisy, shares, tempering)
        for number, statistics in enumerate(self.experts):
            token, choice = (choices == number).nonzero().unbind(1)
            if not len(token):
                continue
            factor = factors[None, token, choice]
            if is_shared:
                features = given[token] * factor
                statistics.add_moments(features, features[:, :, :0], unseen=False)
            else:
                own = None if lacking is None else lacking[token] * factor
                features, targets = given[token, choice] * factor, errors[token, choice] * factor
                statistics.add_rows(features, targets, own, unseen=unseen)

    def _shortcut_error(
        self, exact: dict[str, Tensor], noisy: dict[str, Tensor], shares: Tensor, tempering: Tempering
    ) -> Tensor | None:
        """What each of a token's experts must add to its output, so that their mix makes up for the shortcut."""
        if not self._fit.shortcut:
            return None
        wanted, carried = (values[self._fit.shortcut].flatten(0, -2) for values in (exact, noisy))
        return _lacking(self._fit.shortcut, wanted, carried, tempering) / (self._fit.gain * shares.sum(1, keepdim=True))

    def merge(self, processes: ProcessGroup) -> None:
        for statistics in (self._common, *self.experts):
            statistics.merge(processes)

    def common_repair(self) -> Tensor | None:
        """Where the experts share their input, the matrix that gives its error from it."""
        moments = self._common.moments
        return self._common.fit(moments, lambda errors: errors, centred=False) if moments else None

    def pooled(self) -> Tensor | None:
        """The Hessian that an expert which saw few tokens leans on: that of all tokens, or else only its mean size."""
        seen = [statistics.moments for statistics in self.experts if statistics.moments]
        if not seen:
            return None
        total = seen[0].products(centred=False)[0].mul_(seen[0].count)
        for moments in seen[1:]:
            total.add_(moments.products(centred=False)[0], alpha=moments.count)
        total /= sum(moments.count for moments in seen)
        return total if self._common.moments else torch.eye(total.shape[1]).to(total)[None] * total[0].diagonal().mean()


def _lacking(name: str, wanted: Tensor, carried: Tensor, tempering: Tempering) -> Tensor:
    """A shortcut's error, without that of its massive rows: the next norm divides it away, and no layer can fit it."""
    factors = tempering.factors(name, wanted, carried)
    return wanted - carried if factors is None else (wanted - carried) * (factors == 1)
