"""Finding the layer at which a file departs from its simulation.

The model is written once more, with its inner values as outputs, and run. The simulation then computes each of them
from the runtime's own values upstream. So a fault shows only where it is made, and rounding does not add up.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.execute.samples import Feed
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.backend import Backend, Locating, Runnable
from qcore.pipeline.job import Job
from qcore.pipeline.opening import open_twin
from qcore.pipeline.sqnr import Sqnr
from qcore.quant.config import ACTIVATIONS, QuantConfig
from qcore.quant.quantizer import Quantizer

log = logging.getLogger(__name__)

#: A value whose error is a smaller share of its signal than this, -40 dB, is right.
_NEGLIGIBLE = 1e-4
#: So is one whose error is this many times smaller than the largest, as it does not explain what was seen.
_OVERSHADOWED = 100


def first_wrong_layer(job: Job, backend: Backend, path: Path, feed: Feed) -> str | None:
    """The name of the first operation that the runtime computes unlike the simulation; None if that cannot be told.

    `path` is what the backend wrote of the job. All inner values of the feed are held at once, so keep it small.
    """
    try:
        if isinstance(backend, Locating):
            return backend.first_wrong_layer(job, path, feed)
        if job.target.fixed_graph or not isinstance(backend, Runnable):
            return None
        with open_twin(job, backend, path, _stored_values(job)) as runner:
            found = runner.run(feed)
    except InputError as error:
        log.info("the layers were not compared: %s", error)
        return None
    errors = _errors(job, feed, found)
    worst = min(max(errors.values(), default=0.0), 1.0)
    least = max(worst / _OVERSHADOWED, _NEGLIGIBLE)
    value = next((name for name, error in errors.items() if error > least), None)
    return None if value is None else _blamed(job, value, errors).name


def _stored_values(job: Job) -> list[str]:
    """The values that a runtime has in memory anyway, so that asking for them takes no fused kernel apart."""
    graph, config, executor = job.graph, job.config, job.executor()
    names = []
    for operation in graph.operations:
        names += [name for name in operation.outputs if name and config.source(graph, name)]
        if executor.weights(operation) and not job.target.integer_io:  # which gives no floats
            names += [*filter(graph.producer, operation.inputs), _end_of_kernel(graph, config, operation)]
    info = job.value_info()
    floats = {name for name, seen in info.items() if seen.dtype == torch.float32 and seen.shape}
    return [name for name in dict.fromkeys(names) if name in floats]


def _end_of_kernel(graph: Graph, config: QuantConfig, layer: Operation) -> str:
    """A layer's result, after the bias and the activation that may be fused into it."""
    value = next(filter(None, layer.outputs))
    while not config.source(graph, value) and (follower := graph.sole_consumer(value)):
        is_bias = follower.kind == "Add" and any(name in graph.constants for name in follower.inputs)
        if not (is_bias or follower.kind in ACTIVATIONS) or config.input(follower, follower.inputs.index(value)):
            break
        value = follower.outputs[0]
    return value


def _errors(job: Job, feed: Feed, found: Mapping[str, Any]) -> dict[str, float]:
    """In running order: each value's error as a share of its signal, given the runtime's values before it."""
    errors: dict[str, float] = {}

    def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        for index, (name, expected) in enumerate(zip(operation.outputs, outputs, strict=False)):
            given = found.get(name)
            if isinstance(given, Tensor) and isinstance(expected, Tensor) and expected.is_floating_point():
                given = given.to(expected)
                errors[name] = _error(expected, given, job.config.output(operation, index))
                outputs[index] = given if given.shape == expected.shape else expected

    with torch.no_grad():
        job.executor().run(feed, watch=watch)
    return errors


def _error(expected: Tensor, given: Tensor, quantizer: Quantizer | None) -> float:
    """A right kernel may be a step off, as it rounds twice or looks a value up in a table."""
    if quantizer:
        expected = quantizer(expected)
        if quantizer.scale is not None and given.shape == expected.shape:
            step = float(quantizer.scale.max())
            given = given - (given - expected).clamp(-step, step)
    return Sqnr.whole().accumulate(expected, given)


def _blamed(job: Job, value: str, compared: Collection[str]) -> Operation:
    """The nearest layer between a wrong value and the right ones that it comes from, or else what makes the value."""
    graph, executor = job.graph, job.executor()
    last = graph.producer(value)
    assert last is not None
    behind = [last]
    for operation in behind:
        if executor.weights(operation):
            return operation
        producers = (graph.producer(name) for name in operation.inputs if name not in compared)
        behind += [producer for producer in producers if producer and producer not in behind]
    return last
