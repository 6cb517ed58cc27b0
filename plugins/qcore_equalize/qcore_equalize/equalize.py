"""Cross-layer equalization (Nagel et al. 2019)."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Job
from qcore_equalize.selection import Selection, require_at_least, require_share

log = logging.getLogger(__name__)

#: A sweep in which no factor is further from 1 is the last.
_CONVERGED = 1.01
#: The most that a channel is scaled either way. Only a dead one asks for more, and its bias would swamp the others.
_FURTHEST = 2.0**12


def balancing_scales(upstream: Tensor, downstream: Tensor, threshold: float) -> Tensor:
    """Per-channel factors that give both sides the same range (Nagel et al. 2019, eq. 11)."""
    usable = (upstream > 0) & (downstream > 0) & (upstream + downstream >= threshold)
    return torch.where(usable, (downstream / upstream).sqrt(), 1.0)


@dataclass(frozen=True)
class Equalize(Selection):
    """Even out weight ranges between layers without changing the float function.

    Each channel gets the same range in the weights that make it and in those that read it (Nagel et al. 2019). All the
    Conv, ConvTranspose, Gemm and MatMul layers that make or read one set of channels are rescaled as a group, such as a
    whole residual stream. A factor for each channel can cross:

    - Relu, LeakyRelu, PRelu, Abs, Neg and ReLU6;
    - Add, Sub, Sum, Mean, Min, Max and Concat;
    - a bias, BatchNormalization, Div's numerator, one side of a Mul, and attention's values;
    - pooling, zero Pad, Resize, and reductions within a channel;
    - operators that only move elements, such as Reshape, Transpose, Slice and Gather.

    A channel is left alone if it reaches a graph output or any other operator. So is one that reaches a layer kept in
    float, a weight that is shared in one format, or under the recipe `float` a float16 layer. A pattern in `layers`
    that fits no layer is an error.
    """

    #: The most sweeps over the groups. Neighbours share a layer, so each disturbs the other a little.
    iterations: int = 10
    #: From 0 to 1: the power of its factor that a channel keeps. What evens the weights makes the activations uneven.
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, iterations=1)
        require_share(strength=self.strength)

    def run(self, job: Job) -> None:
        groups = self.groups(job)
        log.info("found %d groups of layers that share channels", len(groups))
        swaps = self.swap_relu6(job, groups)
        activations = self.activation_peaks(job, groups)
        totals = {group: torch.ones(group.size, dtype=torch.float64) for group in groups}
        sweeps = 0
        for _ in job.progress(range(self.iterations), "equalizing"):
            sweeps, largest = sweeps + 1, 1.0
            for group, total in totals.items():
                factors = balancing_scales(*self.ranges(group, activations[group] * total), self.threshold)
                factors = factors.clamp(1 / (_FURTHEST * total), _FURTHEST / total)
                group.rescale(factors)
                total *= factors
                largest = max(largest, float(factors.max()), 1 / float(factors.min()))
            if largest < _CONVERGED:
                break
        for group, total in totals.items():
            group.rescale(total.pow(self.strength - 1))
        job.graph.prune()
        job.details["equalize"] = {"groups": len(groups), "iterations": sweeps, **swaps}
