"""SmoothQuant (Xiao et al. 2023) and AWQ (Lin et al. 2023): one search, for two kinds of error."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from qcore import Format, Job, QuantConfig, QuantSpec, Rule
from qcore_equalize.layers import Layer, editable_layers
from qcore_equalize.migration import Activation, Reader, gains, ordinary_peak, salience_factors, smoothing_factors
from qcore_equalize.selection import chosen_layers, require_at_least, require_share
from qcore_equalize.sites import Site, find_sites
from qcore_equalize.statistics import Moments, Profile, sweep

log = logging.getLogger(__name__)

#: The formats of a layer's weight and of its input; None is float.
Formats = tuple[QuantSpec | None, QuantSpec | None]

_STRENGTHS = [step / 10 for step in range(1, 11)]
#: How many rows of an input, and how many outputs of a weight, the search rounds.
_ROWS, _COLUMNS = 128, 256
#: A smaller gain in dB is within the error of its estimate.
_LEAST_GAIN = 0.05


@dataclass(frozen=True)
class _Migration:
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

    name: ClassVar[str]
    #: What stands in under a recipe that quantizes nothing.
    assumed: ClassVar[Formats]

    def __post_init__(self) -> None:
        require_at_least(self, samples=1, rows=1)
        require_share(strength=self.strength)

    def helps(self, formats: Formats) -> bool:
        raise NotImplementedError

    def family(self, site: Site, profile: Profile, moments: Moments) -> Callable[[float], Tensor]:
        """The factors as a function of the strength, for the moments of all of a profile's rows or of half."""
        raise NotImplementedError

    def run(self, job: Job) -> None:
        plan, layers, wanted = job.plan(), editable_layers(job), chosen_layers(job, self.layers)
        formats = {op: _planned(plan, layer) if job.recipe.quantizes else self.assumed for op, layer in layers.items()}
        sites = find_sites(job, layers, [op for op in layers if op in wanted and self.helps(formats[op])], plan)
        log.info("found %d inputs of linear layers, %d that need a Mul", len(sites), sum(not s.group for s in sites))
        profiles, corrected, done = self._measure(job, sites), "bias-correction" in job.pending, []
        for site, profile in job.progress(profiles.items(), "searching factors"):
            readers = [_reader(layer, *formats[layer.operation]) for layer in site.layers]
            if record := self._migrate(site, profile, _activation(profile, corrected), readers):
                done.append(record)
        job.graph.prune()
        job.details[self.name] = done

    def _measure(self, job: Job, sites: list[Site]) -> dict[Site, Profile]:
        samples, facts = job.samples, job.value_info()
        counts = sorted(facts[site.value].elements / len(site.labels) for site in sites if site.value in facts)
        enough = math.ceil(self.rows / max(counts[len(counts) // 2], 1)) if counts else self.samples
        feeds = samples.subset(min(self.samples, enough))
        profiles = {site: Profile(len(site.labels), _ROWS) for site in sites}
        sweep(job, feeds, [(site.layers[0].operation, profile.observe) for site, profile in profiles.items()])
        return {site: profile for site, profile in profiles.items() if profile.whole.count}

    def _migrate(
        self, site: Site, profile: Profile, activation: Activation, readers: list[Reader]
    ) -> dict[str, Any] | None:
        # Factors from half of the rows are judged on all of them, so a strength that fits only what it saw loses.
        strengths = _STRENGTHS if self.strength is None else [self.strength]
        found = gains(activation, readers, map(self.family(site, profile, profile.half), strengths))
        gain, strength = max(zip(found, strengths, strict=True))
        free = _LEAST_GAIN if self.strength is None else -math.inf
        if not gain >= (free if site.group else self.min_gain):
            return None
        site.divide(self.family(site, profile, profile.whole)(strength))
        names = [layer.operation.name for layer in site.layers]
        return {"layers": names, "strength": strength, "gain_db": round(gain, 2), "folded": bool(site.group)}


def _planned(plan: QuantConfig, layer: Layer) -> Formats:
    weight, data = plan.input(layer.operation, 1), plan.input(layer.operation, 0)
    return weight.spec if weight else None, data.spec if data else None


def _activation(profile: Profile, corrected: bool) -> Activation:
    moments = profile.whole
    power = moments.variance if corrected else moments.mean_square
    return Activation(moments.low.float(), moments.high.float(), power.float(), profile.drawn.rows)


def _matrix(layer: Layer) -> Tensor:
    return layer.weight.T if layer.outputs_first else layer.weight


def _reader(layer: Layer, weights: QuantSpec | None, inputs: QuantSpec | None) -> Reader:
    """Outputs with scales of their own are alike to the search, so a draw of them stands for all."""
    matrix = _matrix(layer)
    if layer.outputs > _COLUMNS and not (weights and weights.granularity == "tensor"):
        drawn = torch.randperm(layer.outputs, generator=torch.Generator().manual_seed(0))[:_COLUMNS]
        matrix = matrix[:, drawn] * math.sqrt(layer.outputs / _COLUMNS)
    weights = weights and replace(weights, axis=0 if weights.granularity == "block" else 1)
    return Reader(matrix.cpu().float(), weights, inputs)


@dataclass(frozen=True)
class Smooth(_Migration):
    """Move the outliers of linear layers' inputs into their weights, without changing the float function."""

    name = "smooth"
    assumed = QuantSpec(granularity="channel"), QuantSpec(signed=False, symmetric=False)

    def run(self, job: Job) -> None:
        """The outliers now end where the other channels do, so to clip even a little would cut into them."""
        super().run(job)
        if job.recipe.activations.observer != "mse":
            return
        plan, linear = job.plan(), (op for op in job.layers(self.layers) if op.kind in ("Gemm", "MatMul"))
        specs = {operation.name: quantizer.spec for operation in linear if (quantizer := plan.input(operation))}
        static = tuple(name for name, spec in specs.items() if not spec.dynamic and spec.bits >= 8)
        rule = Rule(static, activations=Format(observer="minmax"), optional=True)
        if static and rule not in job.recipe.rules:  # it goes first, so that the user's rules override it
            job.recipe = replace(job.recipe, rules=(rule, *job.recipe.rules))

    def helps(self, formats: Formats) -> bool:
        return formats[1] is not None

    def family(self, site: Site, profile: Profile, moments: Moments) -> Callable[[float], Tensor]:
        weights = torch.stack([_matrix(layer).abs().amax(1) for layer in site.layers]).amax(0).cpu().float()
        peaks = moments.peak.clamp(min=ordinary_peak(profile.half.peak, profile.whole.peak)).float()
        return partial(smoothing_factors, site.shared(peaks, "amax"), site.shared(weights, "amax"))


@dataclass(frozen=True)
class Awq(_Migration):
    """Enlarge the weights that meet large inputs, so that rounding hurts them less. The float function stays."""

    #: The gain in dB that a Mul must bring. It is lower than for `smooth`:
    #: at 4 bits every layer's error counts, and a Mul costs little beside float arithmetic.
    min_gain: float = 0.5

    name = "awq"
    assumed = QuantSpec(bits=4, granularity="block"), None

    def helps(self, formats: Formats) -> bool:
        return formats[0] is not None

    def family(self, site: Site, profile: Profile, moments: Moments) -> Callable[[float], Tensor]:
        return partial(salience_factors, site.shared(moments.mean_square.float(), "sum"))
