"""What each quantizer costs at the outputs, for all of them in one forward and one backward sweep.

To first order a quantizer's error δ moves the outputs by Jδ. For a random vector r of unit variance the mean of
(rᵀJδ)² is |Jδ|², and one backward pass gives rᵀJ at every layer at once (Hutchinson 1989).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.accuracy.fidelity import Fidelity
from qcore.builtin.accuracy.padding import batch_size, real_rows, without_padding
from qcore.builtin.accuracy.scorecard import Scorecard
from qcore.execute.executor import Executor
from qcore.graph.operation import Operation
from qcore.quant.config import Port, QuantConfig

#: The fewest rows whose mean error stands for what bias correction takes out.
_LEAST_ROWS = 8
#: Tokens further apart than this are taken as draws of their own, so that a few long samples give a steady estimate.
_TOKENS_IN_A_DRAW = 64
#: An error at an operation's output, that output, its gradient if it has one, and its real rows if it has padding.
_Error = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def output_noise(
    executor: Executor,
    configs: Sequence[QuantConfig],
    feeds: Sequence[Mapping[str, Any]],
    outputs: Mapping[str, Fidelity] | Scorecard,
) -> list[dict[Port, float]]:
    """For each config and port, the noise that its quantizer alone adds to the outputs, as a share of their signal.

    `executor` is the float one, and `outputs` were measured on the same feeds. With a `Scorecard`, any such feeds do,
    and noise is weighed by its metrics: its `unit` is the noise that just meets the floor. Where no gradient reaches an
    operation, the share of noise in its own output stands in.
    """
    sweep = _Sweep(executor, configs, len(feeds))
    generator = torch.Generator().manual_seed(0)
    names = list(outputs.scores if isinstance(outputs, Scorecard) else outputs)
    for feed in feeds:
        with torch.inference_mode(False), torch.enable_grad():
            sweep.feed = feed
            residuals = _residuals(outputs, feed, executor.run(feed, names, watch=sweep.watch), len(feeds))
            probes = [(part * _signs(part, generator)).nan_to_num(0, 0, 0).sum() for part in residuals]
            if probes := [probe for probe in probes if probe.requires_grad]:
                torch.stack(probes).sum().backward()
        while sweep.waiting:
            sweep.waiting.popitem()[1](None)
    for (number, port), parts in sweep.postponed.items():
        sweep.noise[number][port] += sum(sweep.effect(*part) for part in sweep.centred(port, parts))
    return [dict(noise) for noise in sweep.noise]


def _residuals(
    outputs: Mapping[str, Fidelity] | Scorecard, feed: Mapping[str, Any], values: Mapping[str, Any], feeds: int
) -> list[Tensor]:
    """Functions of the outputs whose squared changes, over all feeds, sum to the share of noise."""
    if not isinstance(outputs, Scorecard):
        real = {name: without_padding(feed, value) for name, value in values.items() if value.requires_grad}
        return [value * outputs[name].importance(value).sqrt() for name, value in real.items()]
    fixed = {name: value.detach() if isinstance(value, Tensor) else value for name, value in values.items()}
    weight = math.sqrt(outputs.unit / (feeds * batch_size(feed)))
    return [residuals * weight for residuals in outputs.residuals(feed, fixed, values)]


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator).to(like) * 2 - 1


class _Sweep:
    def __init__(self, executor: Executor, configs: Sequence[QuantConfig], feeds: int) -> None:
        self.executor, self.configs, self.feeds = executor, configs, feeds
        self.noise: list[dict[Port, float]] = [defaultdict(float) for _ in configs]
        self.feed: Mapping[str, Any] = {}
        self.waiting: dict[object, Callable[[Tensor | None], None]] = {}
        #: By config and port, the errors of corrected layers that have too few rows in one feed.
        self.postponed: dict[tuple[int, Port], list[_Error]] = defaultdict(list)
        self.reads_tokens = any(kind.dtype in (torch.int32, torch.int64) for kind in executor.graph.inputs.values())
        self.quantized = {port.operation for config in configs for port, _ in config.items()}

    def watch(self, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        for index, output in enumerate(outputs if operation.name in self.quantized else ()):
            if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
                # A view of its own, so that the hook sees the gradient of this operation's output alone.
                outputs[index] = output.view_as(output) if output.requires_grad else output.detach().requires_grad_()
                key = object()
                self.waiting[key] = partial(self.score, operation, inputs, index, output.detach())
                outputs[index].register_hook(lambda gradient, key=key: self.waiting.pop(key)(gradient))

    def score(self, operation: Operation, inputs: list[Any], index: int, output: Tensor, grad: Tensor | None) -> None:
        graph = self.executor.graph
        with torch.no_grad():
            for number, config in enumerate(self.configs):
                for port, changed in self.alternatives(config, operation, inputs, index, output):
                    parts = [((changed - output).nan_to_num_(0, 0, 0), output, grad, real_rows(self.feed, output))]
                    if operation.name in config.corrections and port.value(graph) in graph.constants:
                        if output.numel() < _LEAST_ROWS * output.shape[self.channel_axis(port)]:
                            self.postponed[number, port] += parts
                            continue
                        parts = self.centred(port, parts)
                    self.noise[number][port] += self.effect(*parts[0])

    def effect(self, error: Tensor, output: Tensor, grad: Tensor | None, real: Tensor | None) -> float:
        if grad is None or not grad.isfinite().all():
            return float(error.square().sum() / (output.square().sum() + 1e-30)) / self.feeds
        products = torch.atleast_2d(error * grad)  # samples do not mix, so each is a draw of its own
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

    def centred(self, port: Port, parts: list[_Error]) -> list[_Error]:
        """A weight's errors, without the mean that bias correction takes out."""
        axis = self.channel_axis(port)
        reals = [error.new_ones(()) if real is None else real for error, _, _, real in parts]
        weights = [real.expand_as(part[0]).movedim(axis, -1) for part, real in zip(parts, reals, strict=True)]
        errors = [part[0].movedim(axis, -1) for part in parts]
        if (rows := sum(float(weight[..., 0].sum()) for weight in weights)) < _LEAST_ROWS:
            return parts
        sums = (
            (error * weight)[None].sum(list(range(error.ndim))) for error, weight in zip(errors, weights, strict=True)
        )
        mean = sum(sums) / rows
        return [((error - mean).movedim(-1, axis), *part[1:]) for error, part in zip(errors, parts, strict=True)]
