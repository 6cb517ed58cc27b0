"""Shrinking the few outlying channels of a layer's input, which would otherwise set the range for all of them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.simplify.affine import owns_weight
from qcore.errors import check_counts
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job


def outlier_factors(low: Tensor, high: Tensor, variance: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """Factors to divide the input channels by, and the share of the rounding noise that is left then.

    `weight` is [inputs, outputs]. Channels above a threshold are cut down to it, and their weights grow to match. The
    threshold is the one with the least noise from both sides, each being its step squared times the other's power.
    """
    peaks = torch.maximum(-low, high)
    row_powers, sizes = weight.square().sum(1), weight.abs()

    def noise(factors: Tensor) -> float:
        step = ((high / factors).max() - (low / factors).min()) / 255
        weight_steps = (sizes * factors[:, None]).amax(0) / 106  # the pair bound leaves about this many of 127 codes
        return float(step**2 * (row_powers @ factors**2) + weight_steps.square().sum() * (variance / factors**2).sum())

    thresholds = peaks.max().clamp(min=1e-12) * 1.5 ** -torch.arange(14.0)
    candidates = [(peaks / threshold).clamp(min=1) for threshold in thresholds]
    noises = list(map(noise, candidates))
    best = noises.index(min(noises))
    return candidates[best], noises[best] / noises[0] if noises[0] else 1.0


@dataclass(frozen=True)
class ScaleChannels:
    """Put one cheap Mul before MatMul and Gemm layers whose input has outlying channels, and undo it in the weights."""

    #: Name patterns; none means those with dynamic ranges and 8-bit weights.
    #: Layers that read the same value are scaled together.
    layers: tuple[str, ...] = ()
    #: How many of the samples the channels are measured on.
    samples: int = 16
    #: The share of a layer's noise that must go, for the Mul to be worth its time.
    min_gain: float = 0.6

    def __post_init__(self) -> None:
        check_counts(samples=self.samples)

    def run(self, job: Job) -> None:
        graph, excluded, readers = job.graph, job.excluded(), defaultdict(list)
        for operation in job.layers():
            weight = graph.constant(operation, 1)
            plain = operation.kind in ("MatMul", "Gemm") and not operation.attributes.get("transA")
            if plain and weight is not None and weight.ndim == 2 and operation not in excluded:
                computed = graph.owner(operation) is graph and operation.inputs[0] not in graph.constants
                if computed and owns_weight(graph, operation):
                    readers[operation.inputs[0]].append(operation)
        chosen = set(job.layers(self.layers) if self.layers else _dynamic_layers(job))
        groups = {value: group for value, group in readers.items() if not chosen.isdisjoint(group)}
        for value, statistics in self._statistics(job, {group[0] for group in groups.values()}).items():
            weights = [_by_input(operation, graph.constants[operation.inputs[1]]) for operation in groups[value]]
            factors, left = outlier_factors(*statistics, torch.cat(weights, 1))
            if left <= 1 - self.min_gain and factors.isfinite().all():
                name = f"{groups[value][0].name}_scale"
                job.details.setdefault("scale-channels", []).extend(operation.name for operation in groups[value])
                scaled = graph.add("Mul", [value, 1 / factors], name=name, before=groups[value][0]).outputs[0]
                for operation, weight in zip(groups[value], weights, strict=True):
                    graph.set_input(operation, 0, scaled)
                    graph.set_constant(operation, 1, _by_input(operation, weight * factors[:, None]).contiguous())
                    for index in (0, 1):  # their scales no longer fit
                        job.config.set_input(operation, index, None)

    def _statistics(self, job: Job, layers: set[Operation]) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        """For the input of each layer: each channel's least and greatest value, and its variance."""
        executor, seen = job.executor(quantized=False), defaultdict(list)

        def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            if operation in layers and inputs[0].numel():
                rows = inputs[0].reshape(-1, inputs[0].shape[-1])
                parts = [rows.amin(0), rows.amax(0), rows.mean(0), rows.square().mean(0)]
                seen[operation.inputs[0]].append(torch.stack(parts).cpu())

        with torch.no_grad():
            for feed in job.fitting(self.samples) if layers else ():
                executor.run(feed, watch=watch)
        stacked = {name: torch.stack(parts, 1) for name, parts in seen.items()}
        return {
            name: (low.amin(0), high.amax(0), (power.mean(0) - mean.mean(0).square()).clamp(min=0))
            for name, (low, high, mean, power) in stacked.items()
        }


def _dynamic_layers(job: Job) -> list[Operation]:
    """Their input is float, so a Mul breaks no run of integer kernels."""
    plan = job.plan()
    dynamic = (operation for operation in job.layers() if plan.mode(job.graph, operation) == "dynamic")
    return [operation for operation in dynamic if (weight := plan.input(operation, 1)) and weight.spec.bits == 8]


def _by_input(operation: Operation, weight: Tensor) -> Tensor:
    return weight.t() if operation.attributes.get("transB") else weight
