"""Shrinking the few outlying channels of a layer's input, which would otherwise set the range for all of them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from qcore.builtin.calibrate.migration import LinearInput
from qcore.builtin.simplify.affine import owns_weight
from qcore.errors import check_counts
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.spec import QuantSpec

#: The weights and inputs of dynamic 8-bit kernels. A layer that has another format now may get these later.
_FORMATS = QuantSpec(narrow=True, granularity="channel", pair_bound=True), QuantSpec(signed=False, symmetric=False)
#: Each threshold is this many times lower than the last, down to a 200th of the largest peak.
_STEP, _THRESHOLDS = 1.5, 14


def outlier_factors(peaks: Tensor) -> list[Tensor]:
    """For ever lower thresholds, the factors that cut the channels above the threshold down to it."""
    shares = (peaks / peaks.max()).nan_to_num().float()
    return [(shares * _STEP**power).clamp(min=1) for power in range(_THRESHOLDS)]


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
        groups = (layers for layers in readers.values() if not chosen.isdisjoint(layers))
        inputs = [LinearInput(graph, layers, dynamic=True) for layers in groups]
        if inputs:
            LinearInput.measure(job, job.fitting(self.samples), inputs)
        for found in inputs:
            if found.whole.count:
                self._scale(job, found)

    def _scale(self, job: Job, found: LinearInput) -> None:
        candidates = outlier_factors(found.whole.peak)
        index, gain = found.best(candidates, [_FORMATS] * len(found.layers), centred=True)
        if 1 - 10 ** (-gain / 10) >= self.min_gain:
            found.divide(candidates[index], "scale")
            job.details.setdefault("scale-channels", []).extend(layer.name for layer in found.layers)
            for layer in found.layers:  # their scales no longer fit
                job.config.set_input(layer, 0, None)
                job.config.set_input(layer, 1, None)


def _dynamic_layers(job: Job) -> list[Operation]:
    """Their input is float, so a Mul breaks no run of integer kernels."""
    plan = job.plan()
    dynamic = (operation for operation in job.layers() if plan.mode(job.graph, operation) == "dynamic")
    return [operation for operation in dynamic if (weight := plan.input(operation, 1)) and weight.spec.bits == 8]
