"""What each quantizer costs at the outputs, for all of them in one forward and one backward sweep.

To first order a quantizer's error δ moves the outputs by Jδ. For a random vector r of unit variance the mean of
(rᵀJδ)² is |Jδ|², and one backward pass gives rᵀJ at every layer at once (Hutchinson 1989).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.accuracy.fidelity import Fidelity
from qcore.execute.executor import Executor
from qcore.graph.operation import Operation
from qcore.quant.config import Port, QuantConfig

#: The fewest rows whose mean error stands for what bias correction takes out.
_LEAST_ROWS = 8
#: An error at an operation's output, that output, and its gradient if it has one.
_Error = tuple[Tensor, Tensor, Tensor | None]


def output_noise(
    executor: Executor,
    configs: Sequence[QuantConfig],
    feeds: Sequence[Mapping[str, Any]],
    outputs: Mapping[str, Fidelity],
) -> list[dict[Port, float]]:
    """For each config and port, the noise that its quantizer alone adds to the outputs, as a share of their signal.

    `executor` is the float one, and `outputs` were measured on the same feeds. Where no gradient reaches an operation,
    the share of noise in its own output stands in.
    """
    sweep = _Sweep(executor, configs, len(feeds))
    generator = torch.Generator().manual_seed(0)
    for feed in feeds:
        with torch.inference_mode(False), torch.enable_grad():
            values = executor.run(feed, outputs, watch=sweep.watch)
            probes = [
                (value * _signs(value, generator) * outputs[name].importance(value).sqrt()).nan_to_num(0, 0, 0).sum()
                for name, value in values.items()
                if value.requires_grad
            ]
            if probes:
                torch.stack(probes).sum().backward()
        while sweep.waiting:
            sweep.waiting.popitem()[1](None)
    for (number, port), parts in sweep.postponed.items():
        sweep.noise[number][port] += sum(sweep.effect(*part) for part in sweep.centred(port, parts))
    return [dict(noise) for noise in sweep.noise]


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator).to(like) * 2 - 1


class _Sweep:
    def __init__(self, executor: Executor, configs: Sequence[QuantConfig], feeds: int) -> None:
        self.executor, self.configs, self.feeds = executor, configs, feeds
        self.noise: list[dict[Port, float]] = [defaultdict(float) for _ in configs]
        self.waiting: dict[object, Callable[[Tensor | None], None]] = {}
        #: By config and port, the errors of corrected layers that have too few rows in one feed.
        self.postponed: dict[tuple[int, Port], list[_Error]] = defaultdict(list)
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
                    parts = [((changed - output).nan_to_num_(0, 0, 0), output, grad)]
                    if operation.name in config.corrections and port.value(graph) in graph.constants:
                        if output.numel() < _LEAST_ROWS * output.shape[self.channel_axis(port)]:
                            self.postponed[number, port] += parts
                            continue
                        parts = self.centred(port, parts)
                    self.noise[number][port] += self.effect(*parts[0])

    def effect(self, error: Tensor, output: Tensor, grad: Tensor | None) -> float:
        if grad is None or not grad.isfinite().all():
            return float(error.square().sum() / (output.square().sum() + 1e-30)) / self.feeds
        products = torch.atleast_2d(error * grad)  # samples do not mix, so each is a draw of its own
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
        moved = [error.movedim(axis, -1) for error, _, _ in parts]
        if (rows := sum(error.numel() // error.shape[-1] for error in moved)) < _LEAST_ROWS:
            return parts
        mean = sum(error[None].sum(list(range(error.ndim))) for error in moved) / rows
        return [((error - mean).movedim(-1, axis), *part[1:]) for error, part in zip(moved, parts, strict=True)]
