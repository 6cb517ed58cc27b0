"""Measuring every site at once, in a number of sweeps that does not depend on the depth."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore.accuracy import Sqnr, compare_layer, output_noise
from qcore.data import without_padding
from qcore.quant import Port
from qcore_analyze.errors.grids import clipping_limits
from qcore_analyze.errors.sites import Site, find_sites
from qcore_analyze.errors.sums import Distribution

Watch = Callable[[qcore.Operation, list[Any], list[Any]], None]


@dataclass
class Measures:
    """All that is known of one site."""

    site: Site
    #: At its output: all the error so far, and that which its weights and its activations add to exact inputs.
    built_up: Sqnr = field(default_factory=Sqnr.whole)
    weights: Sqnr = field(default_factory=Sqnr.whole)
    activations: Sqnr = field(default_factory=Sqnr.whole)
    values: Distribution = field(default_factory=Distribution)
    #: The noise that each of its quantizers puts into the model's outputs, as a share of their signal.
    effects: dict[Port, float] = field(default_factory=dict)

    @property
    def effect(self) -> float:
        return sum(self.effects.values())


_ByOperation = Mapping[qcore.Operation, Measures]


def measure(job: qcore.Job, watch: Watch | None = None) -> dict[str, Measures]:
    """By name and in the graph's order, on the samples that the job checks with. `watch` sees them once, in float."""
    samples, exact = job.held_out(), job.executor(quantized=False)
    found = {site.operation: Measures(site) for site in find_sites(job)}
    with torch.no_grad():
        for feed in job.progress(samples, "measuring each layer alone"):
            _alone(exact, found, feed, watch)
        with job.executor().frozen() as quantized:
            for feed in job.progress(samples, "following the error"):
                _built_up(exact, quantized, found, feed)
    if job.config.quantizers():
        (noise,) = output_noise(exact, [job.config], samples, job.evaluator.evaluate())
        for measures in found.values():
            ports = (*measures.site.weight_ports, *measures.site.activation_ports)
            measures.effects = {port: noise.get(port, 0.0) for port in ports}
    return {operation.name: measures for operation, measures in found.items()}


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _finished(executor: qcore.Executor, site: Site, value: Tensor) -> Tensor:
    """A site's raw output, after its fused activations."""
    for member in site.fused:
        bounds = (executor.graph.constants[name].to(value.device) if name else None for name in member.inputs[1:])
        value = executor.apply(member, [value, *bounds])[0]
    return value


def _shown(feed: Mapping[str, Any], site: Site, inputs: list[Any], output: Tensor) -> Tensor:
    return without_padding(feed, output if site.shown_input is None else inputs[site.shown_input])


def _compare(sqnr: Sqnr, feed: Mapping[str, Any], reference: Tensor, found: Tensor) -> None:
    if reference.shape == found.shape:  # behind NMS or the like, the two need not hold the same things
        compare_layer(without_padding(feed, reference), without_padding(feed, found), total=sqnr)


def _alone(exact: qcore.Executor, found: _ByOperation, feed: Mapping[str, Any], also: Watch | None) -> None:
    def watch(operation: qcore.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if also:
            also(operation, inputs, outputs)
        if operation not in found or not _is_real(outputs[0]):
            return
        measures, site = found[operation], found[operation].site

        def rounded(quantizers: Mapping[int, qcore.Quantizer]) -> Tensor:
            changed = [quantizers[at](value) if at in quantizers else value for at, value in enumerate(inputs)]
            return _finished(exact, site, exact.apply(operation, changed)[0])

        output = _finished(exact, site, outputs[0])
        if site.weights:
            _compare(measures.weights, feed, output, rounded(site.weights))
        if site.inputs or site.output:
            value = rounded(site.inputs) if site.inputs else output
            _compare(measures.activations, feed, output, site.output(value) if site.output else value)
        shown = _shown(feed, site, inputs, output)
        measures.values.widen(shown, site.channel_axis(shown.ndim))

    exact.run(feed, watch=watch)


def _built_up(exact: qcore.Executor, quantized: qcore.Executor, found: _ByOperation, feed: Mapping[str, Any]) -> None:
    # A queue for each, since an operation in a loop runs many times.
    expected: dict[qcore.Operation, deque[Tensor]] = defaultdict(deque)

    def keep(operation: qcore.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation in found and _is_real(outputs[0]):
            site = found[operation].site
            expected[operation].append(output := _finished(exact, site, outputs[0]))
            found[operation].values.count(_shown(feed, site, inputs, output), clipping_limits(site.shown_quantizer))

    def compare(operation: qcore.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if expected.get(operation):
            site = found[operation].site
            value = _finished(exact, site, outputs[0])
            rounded = site.output(value) if site.output else value
            _compare(found[operation].built_up, feed, expected[operation].popleft(), rounded)

    exact.run(feed, watch=keep)
    quantized.run(feed, watch=compare)
