"""Shrinking the few outlying channels of a layer's input, which would otherwise set the range for all of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from qcore.builtin.simplify.affine import owns_weight
from qcore.calibration.channels import observe_inputs
from qcore.calibration.migration import InputScaling
from qcore.errors import check_counts
from qcore.execute.layer import Layer
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import QuantConfig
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
    """Put one cheap Mul before MatMul and Gemm layers whose input has outlying channels, and undo it in the weights.

    `smooth` shares its statistics (`ChannelMoments`), and its model of the noise, its search and its Mul
    (`InputScaling`). The two differ in their candidates, and in where a factor may go.
    """

    #: Name patterns; none means those with 8-bit weights that round a float input.
    #: Layers that read the same value are scaled together.
    layers: tuple[str, ...] = ()
    #: How many of the samples the channels are measured on.
    samples: int = 16
    #: The share of a layer's noise that must go, for the Mul to be worth its time.
    min_gain: float = 0.6

    def __post_init__(self) -> None:
        check_counts(samples=self.samples)

    def run(self, job: Job) -> None:
        if job.target.fixed_graph:
            return
        plan, inputs = job.plan(), []
        chosen = set(job.layers(self.layers) if self.layers else _rounding_layers(job, plan))
        for layers in _layers_by_input(job):
            if any(layer.operation in chosen for layer in layers):
                inputs.append(InputScaling(layers, dynamic=plan.mode(job.graph, layers[0].operation) != "integer"))
        if inputs:
            observers = {found.layers[0].operation: found.observe for found in inputs}
            observe_inputs(job, job.fitting(self.samples), observers)
        for found in inputs:
            if found.whole.count:
                self._scale(job, found)

    def _scale(self, job: Job, found: InputScaling) -> None:
        candidates = outlier_factors(found.whole.peak)
        index, gain = found.best(candidates, [_FORMATS] * len(found.layers), centred=True)
        if 1 - 10 ** (-gain / 10) >= self.min_gain:
            found.divide(candidates[index], "scale")
            job.details.setdefault("scale-channels", []).extend(layer.name for layer in found.layers)
            for layer in found.layers:  # their scales no longer fit
                job.config.set_input(layer.operation, 0, None)
                job.config.set_input(layer.operation, 1, None)


def _layers_by_input(job: Job) -> list[list[Layer]]:
    """The dense layers of the top level whose weights may change, together where they read the same value."""
    graph, excluded, readers = job.graph, job.excluded(), defaultdict(list)
    for layer in job.executor().layers(graph.operations):
        editable = layer.is_dense and layer.operation not in excluded and owns_weight(graph, layer.operation)
        if editable and layer.input not in graph.constants:
            readers[layer.input].append(layer)
    return list(readers.values())


def _rounding_layers(job: Job, plan: QuantConfig) -> Iterator[Operation]:
    """Their input is float, so a Mul breaks no run of integer kernels."""
    for layer in job.layers():
        data, weight = plan.input(layer, 0), plan.input(layer, 1)
        if data and weight and weight.spec.bits == 8:
            from_float = not job.target.whole_graph and plan.source(job.graph, layer.inputs[0]) is None
            if data.spec.dynamic or (from_float and (data.spec.kind, data.spec.bits) == ("int", 8)):
                yield layer
