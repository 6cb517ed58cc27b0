"""What each quantizer costs at the outputs, for all of them in one forward and one backward sweep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcore.accuracy.probe import Probe, tapped
from qcore.execute.executor import Executor
from qcore.execute.padding import as_batch, real_rows
from qcore.graph.operation import Operation
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.quant.config import Port, QuantConfig

#: The fewest rows whose mean error stands for what bias correction takes out.
_LEAST_ROWS = 8
#: Tokens further apart than this are taken as draws of their own, so that a few long samples give a steady estimate.
_TOKENS_IN_A_DRAW = 64


class _Error(NamedTuple):
    """What one quantizer changes at an operation's output."""

    change: Tensor
    output: Tensor
    gradient: Tensor | None
    #: The output's real rows, if it has padding.
    real: Tensor | None


def output_noise(
    executor: Executor,
    configs: Sequence[QuantConfig],
    feeds: Collection[Mapping[str, Any]],
    evaluation: Evaluation,
) -> list[dict[Port, float]]:
    """For each config and port, the noise that its quantizer alone adds to the outputs, as a share of their signal.

    `executor` is the float one. Noise is weighed by the metrics of `evaluation`, whose `unit` is the noise that just
    meets the floor. Where no gradient reaches an operation, the share of noise in its own output stands in.
    """
    sweep = _Sweep(Probe(executor, evaluation, len(feeds)), configs)
    for feed in feeds:
        sweep.feed = feed
        sweep.probe.run(feed, sweep.watch)
        while sweep.waiting:
            _, score = sweep.waiting.popitem()
            score(None)  # no gradient came
    for (number, port), errors in sweep.postponed.items():
        sweep.noise[number][port] += sum(map(sweep.effect, sweep.centred(port, errors)))
    return [dict(noise) for noise in sweep.noise]


def rounds_anew(job: Job, port: Port) -> bool:
    """False behind an operation that only moves values. They are on the grid already, so their noise counts once."""
    only_moves = job.graph[port.operation].kind in job.target.same_grid
    return port.side == "input" or not (only_moves or port.operation in job.graph.annotations.borders)


class _Sweep:
    def __init__(self, probe: Probe, configs: Sequence[QuantConfig]) -> None:
        self.probe, self.configs, self.executor = probe, configs, probe.executor
        self.noise: list[dict[Port, float]] = [defaultdict(float) for _ in configs]
        self.feed: Mapping[str, Any] = {}
        self.waiting: dict[object, Callable[[Tensor | None], None]] = {}
        #: By config and port, the errors of corrected layers that have too few rows in one feed.
        self.postponed: dict[tuple[int, Port], list[_Error]] = defaultdict(list)
        inputs = self.executor.graph.inputs.values()
        self.reads_tokens = any(kind.dtype in (torch.int32, torch.int64) for kind in inputs)
        self.quantized = {port.operation for config in configs for port, _ in config.items()}

    def watch(self, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation.name not in self.quantized:
            return
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
                key = object()
                self.waiting[key] = partial(self.score, operation, inputs, index, output.detach())
                outputs[index] = tapped(output, partial(self.arrive, key))

    def arrive(self, key: object, gradient: Tensor) -> None:
        self.waiting.pop(key)(gradient)

    @torch.no_grad()
    def score(self, operation: Operation, inputs: list[Any], index: int, output: Tensor, grad: Tensor | None) -> None:
        graph = self.executor.graph
        for number, config in enumerate(self.configs):
            for port, changed in self.alternatives(config, operation, inputs, index, output):
                error = _Error((changed - output).nan_to_num_(0, 0, 0), output, grad, real_rows(self.feed, output))
                if operation.name in config.corrections and port.value(graph) in graph.constants:
                    if output.numel() < _LEAST_ROWS * output.shape[self.channel_axis(port)]:
                        self.postponed[number, port].append(error)
                        continue
                    (error,) = self.centred(port, [error])
                self.noise[number][port] += self.effect(error)

    def effect(self, error: _Error) -> float:
        if error.gradient is None or not error.gradient.isfinite().all():
            return float(error.change.square().sum() / (error.output.square().sum() + 1e-30)) / self.probe.feeds
        # Samples do not mix, so each is a draw of its own.
        products = as_batch(torch.atleast_2d(error.change * error.gradient), self.probe.evaluation.batched)
        if products.ndim == 3 and self.reads_tokens:
            return sum(float(part.sum((1, 2)).square().sum()) for part in products.split(_TOKENS_IN_A_DRAW, 1))
        return float(products.sum(list(range(1, products.ndim))).square().sum())

    def alternatives(
        self, config: QuantConfig, operation: Operation, inputs: list[Any], index: int, output: Tensor
    ) -> Iterator[tuple[Port, Tensor]]:
        """The output as each quantizer alone would leave it."""
        for position, name in enumerate(operation.inputs):
            quantizer = config.input(operation, position)
            if quantizer and quantizer is not config.source(self.executor.graph, name) and not operation.bodies:
                changed = [quantizer(value) if at == position else value for at, value in enumerate(inputs)]
                yield Port(operation.name, "input", position), self.executor.apply(operation, changed)[index]
        if quantizer := config.output(operation, index):
            yield Port(operation.name, "output", index), quantizer(output)

    def channel_axis(self, port: Port) -> int:
        return self.executor.weights(self.executor.graph[port.operation])[0].output_axis or 0

    def centred(self, port: Port, errors: list[_Error]) -> list[_Error]:
        """A weight's errors, without the mean that bias correction takes out."""
        axis, rows, sums = self.channel_axis(port), 0.0, []
        for change, _, _, real in errors:
            weight = (change.new_ones(()) if real is None else real).expand_as(change).movedim(axis, -1)
            rows += float(weight[..., 0].sum())
            sums.append((change.movedim(axis, -1) * weight)[None].sum(list(range(change.ndim))))
        if rows < _LEAST_ROWS:
            return errors
        mean = sum(sums) / rows
        return [error._replace(change=(error.change.movedim(axis, -1) - mean).movedim(-1, axis)) for error in errors]
