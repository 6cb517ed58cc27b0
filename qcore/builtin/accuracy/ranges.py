"""Ranges chosen by their effect on the outputs.

The least squared error treats all values alike. But far below zero before a SiLU or a sigmoid they all give the same
result, while the rare large ones may be the very objects that a detector is for. So each value's error is weighed by
the mean squared gradient that values of its size have.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.accuracy.probe import Probe, tapped
from qcore.builtin.calibrate.calibrate import Calibrate
from qcore.builtin.calibrate.observers import MeanSquaredError
from qcore.calibration.histogram import Histogram
from qcore.errors import check_counts
from qcore.execute.padding import without_padding
from qcore.execute.samples import Feed
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.quantizer import Quantizer, span
from qcore.quant.spec import QuantSpec

#: The bands of values on each side of zero, for each of which a gradient is estimated.
_BANDS = 128
#: A band with few values leans on its inner neighbour, as if it had this many of that one's as well.
_PRIOR = 30.0
#: Clipping errs to one side, in many neighbouring values at once, so its errors add up where those of rounding cancel.
#: On a detector, anything from 30 to 300 gave about the same noise.
_COHERENCE = 100.0


class _Gradients:
    """Sums of squared gradients, by the band of the value that each belongs to."""

    def __init__(self, histogram: Histogram) -> None:
        self.width = max(-histogram.low, histogram.high) / _BANDS
        self.sums, self.counts = torch.zeros(2, 2 * _BANDS, dtype=torch.float64)

    def band(self, values: Tensor) -> Tensor:
        return (values / self.width).add_(_BANDS).clamp_(0, 2 * _BANDS - 1).int()

    def add(self, feed: Feed, value: Tensor, gradient: Tensor) -> None:
        bands = self.band(without_padding(feed, value)).flatten().cpu()
        squares = without_padding(feed, gradient).square().nan_to_num_(0, 0, 0).flatten().cpu()
        self.sums += bands.bincount(squares, 2 * _BANDS)
        self.counts += bands.bincount(minlength=2 * _BANDS)

    def means(self) -> Tensor:
        """For each band, as a multiple of the mean over all."""
        sums, counts = (self.sums * self.counts.sum() / self.sums.sum()).tolist(), self.counts.tolist()
        means = [0.0] * len(sums)
        for outwards in (range(_BANDS, 2 * _BANDS), reversed(range(_BANDS))):
            mean = 1.0
            for band in outwards:
                mean = means[band] = (sums[band] + _PRIOR * mean) / (counts[band] + _PRIOR)
        return torch.tensor(means)


class _LeastEffect(MeanSquaredError):
    """The least squared error, on an axis that is stretched where the outputs are sensitive."""

    def __init__(self, histogram: Histogram, gradients: _Gradients) -> None:
        self.histogram, self._gradients = histogram, gradients
        self._slopes = gradients.means().sqrt()
        self._starts = (self._slopes.cumsum(0) - self._slopes) * gradients.width

    def _stretched(self, values: Tensor) -> Tensor:
        bands = self._gradients.band(values)
        return self._starts[bands] + self._slopes[bands] * (values - (bands - _BANDS) * self._gradients.width)

    def loss(self, spec: QuantSpec, values: Tensor, counts: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        stretched = self._stretched(values)
        clipped = (stretched - stretched.clamp(*map(self._stretched, span(spec, scale, zero_point)))).square()
        rounded = torch.minimum(scale.square() / 12, values.square()) * self._slopes[self._gradients.band(values)] ** 2
        return (_COHERENCE * clipped + rounded) @ counts


@dataclass(frozen=True)
class RangesByEffect:
    """Choose the static ranges that disturb the outputs least, as their metrics weigh it.

    It changes only ranges that the observer "mse" chose, and that no pass or target has changed since.

    It suits detectors. The least squared error clips rare large values, which are the objects, and spends codes far
    below zero, where a SiLU is flat.
    """

    #: How many of the samples the gradients are taken on.
    samples: int = 8

    def __post_init__(self) -> None:
        check_counts(samples=self.samples)

    def run(self, job: Job) -> None:
        self.refit(job)

    def refit(self, job: Job) -> bool:
        """Whether any range was chosen anew."""
        histograms = {q: histogram for q in job.config.quantizers() if (histogram := _own_histogram(q))}
        if not histograms:
            return False
        gradients = job.team.agree(self._gather(job, histograms))
        refitted = False
        for (quantizer, histogram), found in zip(histograms.items(), gradients, strict=True):
            if found.sums.any():
                quantizer.observed, quantizer.scale, refitted = _LeastEffect(histogram, found), None, True
        Calibrate().run(job)
        return refitted

    def _gather(self, job: Job, histograms: dict[Quantizer, Histogram]) -> list[_Gradients]:
        gradients = {quantizer: _Gradients(histogram) for quantizer, histogram in histograms.items()}
        by_value: dict[str, set[_Gradients]] = defaultdict(set)
        for port, quantizer in job.config.items():
            if quantizer in gradients:
                by_value[port.value(job.graph)].add(gradients[quantizer])

        def watch(feed: Feed, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            for index, name in enumerate(operation.outputs):
                for sums in by_value.get(name, ()):
                    outputs[index] = tapped(outputs[index], partial(sums.add, feed, outputs[index].detach()))

        feeds = job.fitting(self.samples)
        probe = Probe(job.executor(quantized=False), job.evaluator.evaluate(), len(feeds))
        for feed in job.progress(feeds, "weighing ranges"):
            probe.run(feed, partial(watch, feed))
        return list(gradients.values())


def _own_histogram(quantizer: Quantizer) -> Histogram | None:
    """What "mse" saw of the quantizer's values, if their range is still the one that it chose."""
    observer = quantizer.observed
    if type(observer) is not MeanSquaredError or quantizer.scale is None or quantizer.fixed_range:
        return None
    if not quantizer.spec.format.uniform:  # a float format's error follows the value, whatever the range
        return None
    chosen = Quantizer(quantizer.spec).set_range(*observer.range(quantizer.spec))
    untouched = chosen.scale is not None and chosen.scale.equal(quantizer.scale.cpu())
    return observer.histogram if untouched and observer.histogram.counts.any() else None
