"""Showing the observers the float model's values, for as long as further samples move the ranges."""

from __future__ import annotations

import logging
import statistics
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from qcore.builtin.calibrate.observers import MeanSquaredError
from qcore.builtin.calibrate.voting import Diffs, Isotone
from qcore.errors import InputError
from qcore.execute.padding import has_mask, without_padding
from qcore.execute.samples import Feed, spread
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import Port
from qcore.quant.observer import Observer
from qcore.quant.quantizer import Quantizer

log = logging.getLogger(__name__)

#: The samples of the first round. Each further round doubles the number that has been read.
_FIRST_ROUND = 64
#: In multiply-adds. A sweep of less than this takes about a second, and always reads every sample.
_CHEAP_SWEEP = 2e10

Range = tuple[float, float]


def observe_ranges(job: Job, watched: Mapping[Quantizer, list[Port]], tolerance: float) -> None:
    """Give each quantizer the range of the values at its ports."""
    probed, quantizers = job.value_info(), list(watched)
    sources = [_sources(job, ports, probed) for ports in watched.values()]
    own = [_observer(job, quantizer, ports) for quantizer, ports in watched.items()]
    reached, count = set[int](), 0
    may_stop = tolerance > 0 and all(type(observer) is MeanSquaredError for observer in own)
    ranges: list[Range] = []
    for feeds in _rounds(job, may_stop=may_stop):
        reached = reached.union(*job.team.gather(_sweep(job, feeds, own, sources)))
        observers = _merged(job, own)
        count += sum(job.samples.sizes[index] for index in feeds)
        if len(reached) < len(observers):
            continue
        earlier = ranges
        ranges = [observer.range(quantizer.spec) for observer, quantizer in zip(observers, quantizers, strict=True)]
        if earlier and count < job.samples.size and _regret(quantizers, observers, earlier, ranges) <= tolerance:
            job.notes.append(f"The ranges had settled after {count} samples, so calibration read no more.")
            break
    if missed := set(range(len(observers))) - reached:
        raise InputError(f'no sample reaches "{sources[min(missed)][0].operation}", so it has no range')
    for quantizer, observer, ends in zip(quantizers, observers, ranges, strict=True):
        quantizer.set_range(*ends).observed = observer


def _merged(job: Job, own: list[Observer]) -> list[Observer]:
    """What all the processes have seen together."""
    first, *others = job.team.gather(own)  # several get copies, so that a later round counts nothing twice
    for theirs in others:
        for observer, other in zip(first, theirs, strict=True):
            observer.merge(other)
    return first


def _rounds(job: Job, *, may_stop: bool) -> Iterator[Sequence[int]]:
    """The feeds of each round. The first has those that are run anyway, and those whose inputs stand out."""
    samples = job.samples
    is_long = may_stop and samples.size > 2 * _FIRST_ROUND
    if not is_long or sum(work.products for work in job.work().values()) * samples.size < _CHEAP_SWEEP:
        yield range(len(samples))
        return
    urgent = job.unusual.union(*job.held_out().numbers)
    feeds = [index for index, numbers in enumerate(samples.numbers) if not urgent.isdisjoint(numbers)]
    unread = sorted(set(range(len(samples))) - set(feeds))
    wanted = round(_FIRST_ROUND * len(samples) / samples.size) - len(feeds)
    while feeds or unread:
        if wanted > 0:
            feeds += [unread[position] for position in spread(len(unread), wanted)]
        yield feeds
        unread = sorted(set(unread) - set(feeds))
        feeds, wanted = [], len(samples) - len(unread)


def _regret(quantizers: list[Quantizer], observers: list[Any], earlier: list[Range], ranges: list[Range]) -> float:
    """The mean share by which the earlier ranges have more error than the present ones, on all that was seen."""
    shares = []
    for quantizer, observer, *both in zip(quantizers, observers, earlier, ranges, strict=True):
        before, now = observer.losses(quantizer.spec, both)
        shares.append(before / now - 1 if now else 0.0)
    log.info("the last round of samples took %.1f%% off the error", 100 * statistics.fmean(shares))
    return statistics.fmean(shares)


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


def _sweep(job: Job, feeds: Sequence[int], observers: list[Observer], sources: list[list[Port]]) -> set[int]:
    """Returns the numbers of the observers that saw a value."""
    taps: dict[str, list[tuple[Port, int]]] = defaultdict(list)
    for number, ports in enumerate(sources):
        for port in ports:
            taps[port.operation].append((port, number))
    samples, reached = job.samples, set[int]()

    def watch(index: int, masks: Feed, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        for port, number in taps.get(operation.name, ()):
            value = (inputs if port.side == "input" else outputs)[port.position]
            try:
                if isinstance(observer := observers[number], Diffs):  # values that share a scale vote apart
                    observer.observe(without_padding(masks, value), port.value(job.graph))
                else:
                    observer.observe(without_padding(masks, value))
            except FloatingPointError:
                row = int(value.isnan().nonzero()[0, 0]) if len(value) == samples.sizes[index] else 0
                sample, name = samples.numbers[index][row], port.value(job.graph)
                raise InputError(f'sample {sample} makes the float model compute NaN in "{name}"') from None
            reached.add(number)

    masked = has_mask(job.graph.inputs)
    job.sweep(
        _ends(job.graph, set(taps)),
        lambda index: partial(watch, index, samples[index] if masked else {}),
        "calibrating",
        feeds,
    )
    return reached
