"""The pass `smooth`: SmoothQuant (Xiao et al. 2023), with a strength that is searched for each input."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qcore import Job, Operation, QuantConfig, QuantSpec, Samples
from qcore.calibration import ChannelMoments, observe_inputs
from qcore.quant import Format, Rule
from qcore_equalize.layers import editable_layers
from qcore_equalize.selection import chosen_layers, require_at_least, require_finite, require_share
from qcore_equalize.sites import Site, find_sites

log = logging.getLogger(__name__)

#: The formats of a layer's weight and of its input; None is float.
Formats = tuple[QuantSpec | None, QuantSpec | None]

#: What stands in under a recipe that quantizes nothing.
_EIGHT_BITS: Formats = QuantSpec(granularity="channel"), QuantSpec(signed=False, symmetric=False)
_STRENGTHS = [step / 10 for step in range(1, 11)]
#: A smaller gain in dB is within the error of its estimate.
_LEAST_GAIN = 0.05
#: The furthest that a factor lies from the typical one. Further ones come from channels that the samples left idle.
_FURTHEST = 2.0**6
#: Peaks above this quantile count as outliers, however rarely they come.
_ORDINARY = 0.97


def ordinary_peak(early: Tensor, final: Tensor) -> float:
    """A level that any channel may reach, judging by the channels' peaks on half of the rows and on all of them.

    A channel that the samples left quiet may fire on other data, and enlarged it would then be the worst outlier of
    all. The channels that did so between the two halves show how far that goes.
    """
    alive = final[final > 0]
    if not len(alive):
        return 0.0
    surprise = final.where(final > 2 * early, 0).max()
    return float(surprise.clamp(alive.median(), alive.quantile(_ORDINARY, interpolation="lower")))


def smoothing_factors(activation: Tensor, weight: Tensor, strength: float) -> Tensor:
    """From the peaks of both sides (Xiao et al. 2023, eq. 4)."""
    return _centred(activation.pow(strength) / weight.pow(1 - strength), (activation > 0) & (weight > 0))


def _centred(factors: Tensor, alive: Tensor) -> Tensor:
    """Only the ratios matter, so the median is made 1, as is the factor of a channel that is all zeros."""
    if not alive.any():
        return torch.ones_like(factors)
    return torch.where(alive, factors / factors[alive].median(), 1.0).clamp(1 / _FURTHEST, _FURTHEST)


@dataclass(frozen=True)
class Smooth:
    """Move the outliers of linear layers' inputs into their weights, without changing the float function.

    An input is divided by a factor for each channel, and the weights are multiplied by it (Xiao et al. 2023). The
    strength is searched for the formats that the layers will get, or under the recipe `float` for 8 bits. Quiet
    channels are not enlarged fully, because on other data they could become the worst outliers.

    Factors fold into the norm or layer before. If something else reads that value, or that layer has a single scale,
    they need a Mul, which must gain `min_gain`. Static ranges are then observed with `minmax` unless a rule says
    otherwise, because no outliers are left to clip.
    """

    #: From 0 to 1: how much of an input's unevenness goes into the weights. Without it, each input's is searched.
    strength: float | None = None
    #: The gain in dB at its layers' outputs that a factor must bring where it needs a Mul of its own.
    min_gain: float = 3.0
    #: The most samples that are read.
    samples: int = 128
    #: Reading stops once a typical layer has seen this many rows, such as tokens.
    rows: int = 4096
    #: Name patterns of the layers whose inputs are scaled.
    layers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(self, samples=1, rows=1)
        require_share(strength=self.strength)

    def run(self, job: Job) -> None:
        plan, layers, wanted = job.plan(), editable_layers(job), chosen_layers(job, self.layers)
        formats = {op: _planned(plan, op) if job.recipe.quantizes else _EIGHT_BITS for op in layers}
        sites = find_sites(job, layers, [op for op in layers if op in wanted and formats[op][1] is not None], plan)
        log.info("found %d inputs of linear layers, %d that need a Mul", len(sites), sum(not s.group for s in sites))
        observers = {site.input.layers[0].operation: site.input.observe for site in sites}
        observe_inputs(job, self._feeds(job, sites), observers)
        corrected, done = "bias-correction" in job.pending, []
        for site in job.progress([site for site in sites if site.input.whole.count], "searching factors"):
            require_finite(site.input.layers[0].operation, site.input.whole)
            if record := self._migrate(site, [formats[layer.operation] for layer in site.input.layers], corrected):
                done.append(record)
        job.graph.prune()
        job.details["smooth"] = done
        self._stop_clipping(job)

    def _stop_clipping(self, job: Job) -> None:
        """The outliers now end where the other channels do, so to clip even a little would cut into them."""
        if job.recipe.activations.observer != "mse":
            return
        plan, linear = job.plan(), (op for op in job.layers(self.layers) if op.kind in ("Gemm", "MatMul"))
        specs = {operation.name: quantizer.spec for operation in linear if (quantizer := plan.input(operation))}
        static = tuple(name for name, spec in specs.items() if not spec.dynamic and spec.bits >= 8)
        rule = Rule(static, activations=Format(observer="minmax"), optional=True)
        if static and rule not in job.recipe.rules:  # it goes first, so that the user's rules override it
            job.recipe = replace(job.recipe, rules=(rule, *job.recipe.rules))

    def _feeds(self, job: Job, sites: list[Site]) -> Samples:
        """As many as give a typical site its `rows`."""
        samples, info = job.samples, job.value_info()
        widths = {site.input.layers[0].input: len(site.labels) for site in sites}
        counts = sorted(info[value].elements / width for value, width in widths.items() if value in info)
        enough = math.ceil(self.rows / max(counts[len(counts) // 2], 1)) if counts else self.samples
        return samples.subset(min(self.samples, enough))

    def _migrate(self, site: Site, formats: list[Formats], corrected: bool) -> dict[str, Any] | None:
        # Factors from half of the rows are judged on all of them, so a strength that fits only what it saw loses.
        strengths = _STRENGTHS if self.strength is None else [self.strength]
        candidates = _factors(site, site.input.half, strengths)
        index, gain = site.input.best(candidates, formats, centred=corrected)
        free = _LEAST_GAIN if self.strength is None else -math.inf
        if not gain >= (free if site.group else self.min_gain):
            return None
        site.divide(*_factors(site, site.input.whole, [strengths[index]]))
        names = [layer.name for layer in site.input.layers]
        return {"layers": names, "strength": strengths[index], "gain_db": round(gain, 2), "folded": bool(site.group)}


def _factors(site: Site, moments: ChannelMoments, strengths: list[float]) -> list[Tensor]:
    """For each strength, from the moments of all of a site's rows or of half."""
    found = site.input
    weights = torch.stack([layer.matrix[0].abs().amax(1) for layer in found.layers]).amax(0).cpu().float()
    peaks = moments.peak.clamp(min=ordinary_peak(found.half.peak, found.whole.peak)).float()
    peaks, weights = site.shared(peaks, "amax"), site.shared(weights, "amax")
    return [smoothing_factors(peaks, weights, strength) for strength in strengths]


def _planned(plan: QuantConfig, layer: Operation) -> Formats:
    weight, data = plan.input(layer, 1), plan.input(layer, 0)
    return weight.spec if weight else None, data.spec if data else None
