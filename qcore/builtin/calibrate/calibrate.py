"""The pass that chooses scales."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch

from qcore.builtin.calibrate.pixels import fit_to_pixels
from qcore.builtin.calibrate.sweep import observe_ranges
from qcore.builtin.calibrate.weights import fit_blocks, is_in_whole_blocks
from qcore.errors import InputError
from qcore.execute.store import put_aside
from qcore.graph import paging
from qcore.graph.deferred import Deferred
from qcore.graph.operation import Operation
from qcore.pipeline.forecast import Effort, ModelSize
from qcore.pipeline.job import Job
from qcore.quant.config import BIAS_LIMIT
from qcore.quant.formats import power_of_two_above
from qcore.quant.quantizer import Quantizer

_CLIPPING = torch.linspace(1, 0.5, 21).tolist()
#: What choosing a weight's scale takes, in multiply-adds.
_SPANNING, _SEARCHING = 200, 1000


@dataclass(frozen=True)
class Calibrate:
    """Give a scale to each quantizer that has none: from its weight, or from one float sweep over the samples.

    Weights per channel or block take the observer `minmax` or `mse`, and those that are bounded for CPUs without VNNI
    are never clipped.

    The observers `percentile`, `mse` and `kl` share a histogram of 8,192 bins, which is the same for any batch size and
    order. Of a sample with more than 16,384 elements it counts an even spread of about 8,192, and the two extremes.

    Where every activation has `mse` and the model is not tiny, the samples are read in rounds that double their number,
    from all over the data. The sweep ends early once a round hardly improves the ranges, which takes at least 128
    samples. Those with an unusually large input are always read.
    """

    #: The sweep ends when a round takes less than this share off the ranges' error. With 0 it reads every sample.
    tolerance: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < 1:
            raise InputError(f'"tolerance" must be at least 0 and below 1, not {self.tolerance}')

    def estimate(self, job: Job, size: ModelSize) -> Effort:
        """A scale and a zero point for about every 32 weights go to disk."""
        return Effort(
            size.weights * (_SEARCHING if job.recipe.weights.observer == "mse" else _SPANNING), size.weights / 4
        )

    def run(self, job: Job) -> None:
        graph, watched, inputs = job.graph, {}, {}
        waiting = {quantizer: ports for quantizer, ports in job.config.quantizers().items() if not quantizer.calibrated}
        for quantizer, ports in job.progress(waiting.items(), "weights"):
            name, *others = {port.value(graph) for port in ports}
            if name in graph.inputs and not others and job.data:
                inputs[quantizer] = name
            if quantizer.fixed_range:
                quantizer.set_range(*quantizer.fixed_range)
            elif len(ports) == 1 and (weight := graph.constants.get(ports[0].value(graph))) is not None:
                _calibrate_weight(job, quantizer, weight)
            elif quantizer.observed:
                quantizer.set_range(*quantizer.observed.range(quantizer.spec))
            else:
                watched[quantizer] = ports
        if watched:
            observe_ranges(job, watched, self.tolerance)
        for quantizer, name in inputs.items():
            fit_to_pixels(job, quantizer, name)
        _make_room_for_biases(job)
        job.target.constrain(graph, job.config)

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        self.run(job)


def _calibrate_weight(job: Job, quantizer: Quantizer, weight: torch.Tensor) -> None:
    _fit_weight(job, quantizer, weight)
    if quantizer.spec.format.vector > 1:  # a search through a table is too slow to repeat for each feed
        quantizer.codes = quantizer.encode(weight)
    paging.release(weight)
    if isinstance(weight, Deferred):
        parts = quantizer.scale, quantizer.zero_point, quantizer.codes
        quantizer.scale, quantizer.zero_point, quantizer.codes = map(put_aside, parts)


def _fit_weight(job: Job, quantizer: Quantizer, weight: torch.Tensor) -> None:
    if (
        is_in_whole_blocks(spec := quantizer.spec, weight)
        and quantizer.observer in ("minmax", "mse")
        and not spec.pair_bound
    ):
        fit_blocks(quantizer, weight, _CLIPPING if quantizer.observer == "mse" else [1])
        return
    weight = weight.detach()  # a deferred one is read here, once
    quantizer.fit(weight)
    if quantizer.observer == "minmax" or spec.pair_bound:  # clipping would break the bound
        return
    if spec.granularity == "tensor" or quantizer.observer != "mse":
        quantizer.set_range(*_observed_ranges(job, quantizer, weight))
        return
    low, high = spec.extremes(weight)
    errors = [spec.sums((quantizer.set_range(low * r, high * r)(weight) - weight).square_()) for r in _CLIPPING]
    ratio = torch.tensor(_CLIPPING)[torch.stack(errors).argmin(0)]
    quantizer.set_range(low * ratio, high * ratio)


def _observed_ranges(job: Job, quantizer: Quantizer, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An observer of its own for the values under each scale."""
    units, fresh = quantizer.spec.units(weight), job.observer(quantizer.observer)
    ranges = []
    for values in units.reshape(-1, units.shape[-1]):
        observer = copy.deepcopy(fresh)
        observer.observe(values[:, None])
        ranges.append(observer.range(quantizer.spec))
    low, high = torch.tensor(ranges).reshape(*units.shape[:-1], 2).unbind(-1)
    return low, high


def _make_room_for_biases(job: Job) -> None:
    """Widen the scale of a channel whose weights are so small that its bias would not fit int32."""
    for layer in job.executor().layers():
        scale, weight, bias = job.config.bias_scale(layer.operation, layer.layout), layer.quantizer, layer.bias
        if scale is None or bias is None or weight is None or weight.scale is None:
            continue
        excess = 2 * bias.abs() / (scale * BIAS_LIMIT)
        if (excess > 1).any():
            widening = power_of_two_above((excess if scale.ndim else excess.max()).clamp(min=1))
            weight.scale, weight.codes = weight.scale * widening, None
