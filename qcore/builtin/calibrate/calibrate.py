"""The pass that chooses scales."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from qcore.builtin.accuracy.padding import has_mask, without_padding
from qcore.builtin.calibrate.pixels import fit_to_pixels
from qcore.builtin.calibrate.voting import Diffs, Isotone
from qcore.errors import InputError
from qcore.graph import paging
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import BIAS_LIMIT, Port
from qcore.quant.formats import power_of_two_above
from qcore.quant.observer import Observer
from qcore.quant.quantizer import Quantizer

_CLIPPING = torch.linspace(1, 0.5, 21).tolist()


@dataclass(frozen=True)
class Calibrate:
    """Give a scale to each quantizer that has none: from its weight, or from one float sweep over the samples.

    Weights per channel or block take the observer `minmax` or `mse`, and those that are bounded for CPUs without VNNI
    are never clipped.

    The observers `percentile`, `mse` and `kl` share a histogram of 8,192 bins, which is the same for any batch size and
    order. Of a sample with more than 16,384 elements it counts an even spread of about 8,192, and the two extremes.
    """

    def run(self, job: Job) -> None:
        graph, watched, inputs = job.graph, {}, {}
        for quantizer, ports in job.config.quantizers().items():
            if quantizer.calibrated:
                continue
            name, *others = {port.value(graph) for port in ports}
            if name in graph.inputs and not others and job.data:
                inputs[quantizer] = name
            if quantizer.fixed_range:
                quantizer.set_range(*quantizer.fixed_range)
            elif len(ports) == 1 and (weight := graph.constants.get(ports[0].value(graph))) is not None:
                _fit_weight(job, quantizer, weight)
                paging.release(weight)
            elif quantizer.observed:
                quantizer.set_range(*quantizer.observed.range(quantizer.spec))
            else:
                watched[quantizer] = ports
        if watched:
            facts = job.value_info()
            _sweep(job, {quantizer: _sources(job, ports, facts) for quantizer, ports in watched.items()})
        for quantizer, name in inputs.items():
            fit_to_pixels(job, quantizer, name)
        _make_room_for_biases(job)
        job.target.constrain(graph, job.config)

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        self.run(job)


def _fit_weight(job: Job, quantizer: Quantizer, weight: torch.Tensor) -> None:
    spec = quantizer.fit(weight).spec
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


def _sources(job: Job, ports: list[Port], probed: Container[str]) -> list[Port]:
    """One port for each value that a grid must hold. What only moves or selects its input adds nothing new."""
    graph = job.graph
    reached = sorted(ports, key=lambda port: graph[port.operation].outputs[0] in probed)
    names = {port.value(graph): port for port in reached}

    def is_moved(name: str) -> bool:
        producer = graph.producer(name)
        return producer is not None and producer.kind in job.target.same_grid and producer.inputs[0] in names

    return [port for name, port in names.items() if not is_moved(name)]


def _ends(graph: Graph, watched: set[str]) -> list[str]:
    """The fewest values to ask for so that all the watched operations run, and nothing beyond them does."""
    ends, needed = [], set[str]()
    for operation in reversed(graph.operations):
        inside = (inner.name for body in operation.bodies for inner in body.walk())
        if needed.isdisjoint(operation.outputs):
            if watched.isdisjoint([operation.name, *inside]):
                continue
            ends.append(next(filter(None, operation.outputs)))
        needed.update(operation.reads)
    return ends


def _observer(job: Job, quantizer: Quantizer, ports: list[Port]) -> Observer:
    """A rule that names the last layer names its input too, but only what no layer reads can be class scores."""
    observer = job.observer(quantizer.observer)
    if not isinstance(observer, Isotone):
        return observer
    layers, features = set(job.layers()), set[str]()
    for operation in reversed(list(job.graph.walk())):
        if operation in layers or not features.isdisjoint(operation.outputs):
            features.update(operation.reads)
    return observer if features.isdisjoint(port.value(job.graph) for port in ports) else job.observer("mse")


def _sweep(job: Job, watched: dict[Quantizer, list[Port]]) -> None:
    observers = [_observer(job, quantizer, ports) for quantizer, ports in watched.items()]
    taps: dict[str, list[tuple[Port, int]]] = defaultdict(list)
    for number, ports in enumerate(watched.values()):
        for port in ports:
            taps[port.operation].append((port, number))
    samples, reached = job.samples, set[int]()

    def watch(
        index: int, masks: Mapping[str, Any], operation: Operation, inputs: list[Any], outputs: list[Any]
    ) -> None:
        for port, number in taps.get(operation.name, ()):
            value = (inputs if port.side == "input" else outputs)[port.position]
            try:
                if isinstance(observer := observers[number], Diffs):  # values that share a scale vote apart
                    observer.observe(without_padding(masks, value), port.value(job.graph))
                else:
                    observer.observe(without_padding(masks, value))
            except FloatingPointError:
                row = int(value.isnan().nonzero()[0, 0]) if len(value) == samples.sizes[index] else 0
                sample, name = sum(samples.sizes[:index]) + row, port.value(job.graph)
                raise InputError(f'sample {sample} makes the float model compute NaN in "{name}"') from None
            reached.add(number)

    masked = has_mask(job.graph.inputs)
    job.sweep(
        _ends(job.graph, set(taps)),
        lambda index: partial(watch, index, samples[index] if masked else {}),
        "calibrating",
    )
    reached = reached.union(*job.team.gather(reached))
    for number, (quantizer, observer, *others) in enumerate(zip(watched, *job.team.gather(observers), strict=True)):
        for other in others:
            observer.merge(other)
        if number not in reached:
            raise InputError(f'no sample reaches "{watched[quantizer][0].operation}", so it has no range')
        quantizer.set_range(*observer.range(quantizer.spec))
        quantizer.observed = observer


def _make_room_for_biases(job: Job) -> None:
    """Widen the scale of a channel whose weights are so small that its bias would not fit int32."""
    layouts = job.executor(quantized=False).weights
    for operation in job.layers():
        layout = layouts(operation)[0]
        scale, weight = job.config.bias_scale(operation, layout), job.config.input(operation, layout.index)
        bias = None if layout.bias is None else job.graph.constant(operation, layout.bias)
        if scale is None or bias is None or weight is None or weight.scale is None:
            continue
        excess = 2 * bias.abs() / (scale * BIAS_LIMIT)
        if (excess > 1).any():
            widening = power_of_two_above((excess if scale.ndim else excess.max()).clamp(min=1))
            weight.scale, weight.codes = weight.scale * widening, None
