"""Small graphs in a few lines."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType
from qcore.plugin.registry import Registry


class GraphBuilder:
    """Builds a graph with seeded random weights. Each method returns the name of the value that it makes.

    ```python
    net = GraphBuilder()
    graph = net.build(net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 16)))
    feeds = net.samples(4)
    ```
    """

    def __init__(self, *, opset: int = 18, seed: int = 0) -> None:
        self.graph = Graph(opset=opset)
        self._generator = torch.Generator().manual_seed(seed)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator) * scale

    def input(self, *shape: int | str, name: str = "x", dtype: torch.dtype = torch.float32) -> str:
        name = self.graph.unique_name(name)
        self.graph.inputs[name] = ValueType(dtype, shape)
        return name

    def constant(self, tensor: Tensor, name: str = "constant") -> str:
        """A named constant, for several operations to share."""
        return self.graph.add_constant(name, tensor)

    def op(self, type: str, *inputs: str | Tensor, **attributes: Any) -> str:
        """Any operation with one output; `name=` names it."""
        return self.graph.add(type, inputs, **attributes).outputs[0]

    def conv(self, x: str, channels: int, kernel: int = 3, *, bias: bool = True, **attributes: Any) -> str:
        """A convolution in as many dimensions as `x` has, padded to keep its size."""
        _, width, *space = self._example(x).shape
        shape = (width // attributes.get("group", 1), *[kernel] * len(space))
        weights = [self.random(channels, *shape, scale=math.sqrt(2 / math.prod(shape)))]
        weights += [self.random(channels, scale=0.1)] * bias
        return self.op("Conv", x, *weights, **{"pads": [kernel // 2] * 2 * len(space), **attributes})

    def linear(self, x: str, features: int, *, bias: bool = True, name: str = "") -> str:
        """A MatMul, and an Add for its bias."""
        width = self._example(x).shape[-1]
        product = self.op("MatMul", x, self.random(width, features, scale=width**-0.5), name=name)
        return self.op("Add", product, self.random(features, scale=0.1)) if bias else product

    def batchnorm(self, x: str) -> str:
        scale, shift, mean, variance = self.random(4, self._example(x).shape[1], scale=0.5)
        return self.op("BatchNormalization", x, scale.exp(), shift, mean, variance.exp())

    def build(self, *outputs: str) -> Graph:
        for name in outputs:
            example = self._example(name)
            self.graph.outputs[name] = ValueType(example.dtype, (None,) * example.ndim)
        return self.graph

    def samples(self, count: int = 8, size: int = 2) -> list[dict[str, Tensor]]:
        """Random feeds, with `size` for every symbolic dimension. Integer inputs get 0 and 1."""
        return [self._feed(size, self._generator) for _ in range(count)]

    def _feed(self, size: int, generator: torch.Generator) -> dict[str, Tensor]:
        feed = {}
        for name, kind in self.graph.inputs.items():
            noise = torch.randn([n if isinstance(n, int) else size for n in kind.shape or ()], generator=generator)
            feed[name] = (noise if kind.dtype and kind.dtype.is_floating_point else noise > 0).to(kind.dtype)
        return feed

    def _example(self, value: str) -> Tensor:
        executor = Executor(self.graph, registry=self._registry)
        example: Tensor = executor.run(self._feed(2, torch.Generator()), [value])[value]
        return example

    @cached_property
    def _registry(self) -> Registry:
        """Finding the plugins takes far longer than running a small graph."""
        return Registry()
