"""A block: the part of a model that is tuned, carried past and checkpointed as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

from torch import Tensor

from qcore.execute.executor import Executor
from qcore.execute.layer import Layer
from qcore.graph.operation import Operation

#: Called with a layer, its input and its output, each before that layer's own quantizers.
LayerWatch = Callable[[Layer, Tensor, Tensor], None]


class Block(Protocol):
    """A part of a model that gives its layers, and runs inputs to outputs while a pass watches.

    `qcore.execute.GraphBlock` is a slice of a graph. In that of a model which was not traced, the operations between
    the layers run the module's own code.
    """

    @property
    def name(self) -> str:
        """Its name in reports."""

    @property
    def layers(self) -> Sequence[Layer]:
        """The layers that multiply by a quantized weight, in running order."""

    @property
    def operations(self) -> Sequence[Operation]:
        """The operations whose quantizers belong to it, in running order. A checkpoint holds what changed in those."""

    @property
    def inputs(self) -> Sequence[str]:
        """The names of the values that it takes."""

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the values that its layers affect, and that later blocks or the user read."""

    def run(
        self,
        feed: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        quantized: bool,
        watch: LayerWatch | None = None,
    ) -> dict[str, Any]:
        """Its outputs for one batch, or those named, among which may be its own inputs and each `layer.input`.

        It may stop once it has them. `watch(layer, input, output)` is called for each layer that runs.
        """

    def frozen(self) -> AbstractContextManager[object]:
        """A promise that no weight or quantizer changes meanwhile, so that it may keep its quantized weights."""


@dataclass(frozen=True, eq=False)
class GraphBlock:
    """A `Block` of consecutive operations at a graph's top level."""

    operations: tuple[Operation, ...]
    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    float_executor: Executor = field(repr=False)
    quantized_executor: Executor = field(repr=False)

    @property
    def name(self) -> str:
        return self.layers[0].name

    def run(
        self,
        feed: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        quantized: bool,
        watch: LayerWatch | None = None,
    ) -> dict[str, Any]:
        executor = self.quantized_executor if quantized else self.float_executor
        wanted = self.outputs if outputs is None else outputs
        if watch is None:
            return executor.run(feed, wanted)
        layers = {operation: list(own) for operation, own in groupby(self.layers, lambda layer: layer.operation)}

        def show_layers(operation: Operation, inputs: list[Any], results: list[Any]) -> None:
            for layer in layers.get(operation, ()):
                watch(layer, inputs[operation.inputs.index(layer.input)], results[0])

        return executor.run(feed, wanted, watch=show_layers)

    def frozen(self) -> AbstractContextManager[object]:
        return self.quantized_executor.frozen(self.operations)
