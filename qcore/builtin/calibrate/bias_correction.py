"""Bias correction (Nagel et al. 2019), measured layer by layer on the quantized model's own values."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from qcore.errors import check_counts
from qcore.execute.frontier import Frontier
from qcore.execute.layer import Layer
from qcore.execute.padding import real_rows
from qcore.graph.discrete import RANDOM, downstream
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.quantizer import span

#: A channel that is active less often than this gets less than its whole correction, which rests on few values.
_RARE = 0.02


def mean_shift(errors: Tensor, counts: Tensor, total: float) -> Tensor:
    """For each channel the mean error, from sums and counts of shape [samples, channels], of `total` values each.

    It is shrunk by the share of it that sampling noise explains (James and Stein 1961).
    """
    weight = counts.sum(0) + _RARE * total
    shift = (errors.sum(0) / weight).nan_to_num(0, 0, 0)
    if len(errors) < 4:
        return shift
    noise = ((errors - counts * shift).square().sum(0) / weight).sum()
    return shift * (1 - noise / (shift.square() * weight).sum()).nan_to_num(0).clamp(min=0)


@dataclass(frozen=True)
class BiasCorrection:
    """Shift each quantized layer's bias so that its channels have the mean that they have in float.

    The mean is taken where the Relu or Clip behind a layer lets the value through. Errors where it cuts do no harm,
    and to correct for those too would put them into the values that count.

    It follows Nagel et al. 2019, layer by layer on the quantized model's own values. It covers the main graph, and not
    the bodies of If, Loop and Scan.
    """

    #: How many of the samples the means are taken on.
    samples: int = 16

    revocable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_counts(samples=self.samples)

    def run(self, job: Job) -> None:
        self.repeat(job, set(job.layers()))

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        layers = _correctable(job, operations)
        if not layers:
            return
        streams = {"float": job.executor(quantized=False), "quantized": job.executor()}
        following = dict(pairwise(job.graph.operations))
        with torch.no_grad(), Frontier(streams, job.fitting(self.samples)) as frontier:
            for layer, axis in job.progress(layers.items(), "correcting biases"):
                _correct(frontier, layer, axis, following.get(layer.operation))


def _correct(frontier: Frontier, layer: Layer, axis: int, following: Operation | None) -> None:
    """The layer runs once: its output is shifted as the new bias would shift it, and only then rounded."""
    config, operation = layer.config, layer.operation
    raw, rounding = operation.outputs[0], config.output(operation)
    config.set_output(operation, 0, None)
    try:
        frontier.advance(following)
    finally:
        config.set_output(operation, 0, rounding)
    before = config.bias(operation, layer.layout, layer.bias)
    config.corrections[layer.name] = config.corrections.get(layer.name, 0) + _mean_error(frontier, layer, axis)
    after = config.bias(operation, layer.layout, layer.bias)
    assert after is not None
    shift = after if before is None else after - before
    for index in range(len(frontier)):
        value = frontier.feed("quantized", index, [raw])[raw]
        value = value + shift.to(value.device).reshape(*shift.shape, *[1] * (value.ndim - 1 - axis % value.ndim))
        frontier.replace("quantized", index, raw, rounding(value) if rounding else value)


def _mean_error(frontier: Frontier, layer: Layer, axis: int) -> Tensor:
    graph, rounding = layer.graph, layer.config.output(layer.operation)
    raw = clamped = layer.operation.outputs[0]
    while clamp := graph.sole_consumer(clamped, "Relu", "Clip", "Min"):
        if any(name and name not in graph.constants for name in clamp.inputs[1:]):
            break
        clamped = clamp.outputs[0]
    errors, counts, total = [], [], 0
    for index in range(len(frontier)):
        wanted, found = frontier.run("float", index, [raw, clamped]), frontier.feed("quantized", index, [raw])[raw]
        if found.shape != wanted[raw].shape:  # behind NMS or the like, the two need not hold the same things
            continue
        passed = wanted[clamped if wanted[clamped].shape == found.shape else raw]
        active = torch.eq(wanted[raw], passed, out=torch.empty_like(found))
        if rounding and not rounding.spec.dynamic:  # a range may end where the activation behind it is flat
            active.mul_(wanted[raw] >= span(rounding.spec, *rounding.grid(found))[0])
        real = real_rows(frontier.masks(index), found)
        if real is not None:
            active.mul_(real)
        errors.append(_by_sample((wanted[raw] - (rounding(found) if rounding else found)).mul_(active), axis))
        counts.append(_by_sample(active, axis))
        total += round(found.numel() // found.shape[axis] * (1 if real is None else float(real.float().mean())))
    return mean_shift(torch.cat(errors), torch.cat(counts), total) if errors else torch.zeros(wanted[raw].shape[axis])


def _by_sample(values: Tensor, axis: int) -> Tensor:
    """Sums of shape [samples, channels]."""
    moved = values.movedim(axis, -1)
    moved = (moved if moved.ndim > 1 else moved[None]).unsqueeze(1)
    return moved.sum(list(range(1, moved.ndim - 1))).cpu()


def _correctable(job: Job, chosen: set[Operation]) -> dict[Layer, int]:
    """The top-level layers with quantized weights and a place for a bias, each with its output's channel axis."""
    graph, executor, axes = job.graph, job.executor(), {}
    random = downstream(graph, lambda operation: operation.kind in RANDOM)  # the two streams would draw differently
    for operation in graph.operations:
        if operation in chosen and graph.is_used(operation.outputs[0]) and random.isdisjoint(operation.outputs):
            for layer in executor.layers([operation])[:1]:  # the bias goes with the first weight
                if layer.quantizer and layer.layout.output_axis is not None and layer.takes_correction(job.target):
                    axes[layer] = layer.layout.output_axis
    return axes
