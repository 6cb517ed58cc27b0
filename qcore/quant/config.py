"""Quantization as an annotation on a float graph."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.plugin.entries import WeightInput
from qcore.quant.formats import power_of_two_above
from qcore.quant.quantizer import Quantizer

Mode = Literal["integer", "dynamic", "weight-only", "float"]
#: Half of int32 is the bias's, and half is left for the sum that it is added to.
BIAS_LIMIT = 2.0**30


def bias_codes(bias: Tensor, scale: Tensor) -> Tensor:
    return (bias / scale).round().clamp(-BIAS_LIMIT, BIAS_LIMIT)


class Port(NamedTuple):
    """One input or output of the operation of that name."""

    operation: str
    side: Literal["input", "output"]
    position: int

    def value(self, graph: Graph) -> str:
        operation = graph[self.operation]
        return (operation.inputs if self.side == "input" else operation.outputs)[self.position]


def _name(operation: Operation | str) -> str:
    return operation if isinstance(operation, str) else operation.name


class QuantConfig:
    """Which inputs and outputs have a quantizer. An operation may be given by its name.

    A quantizer on an output puts the value on its grid for every reader; one on an input, for that reader alone.
    """

    def __init__(self, *, integer_bias: bool = False, bias_bits: int = 32) -> None:
        #: Whether a layer with a static integer input and weight rounds its bias to int32.
        self.integer_bias = integer_bias
        self.bias_bits = bias_bits
        #: By operation: what is added to each output channel to make up for the mean error.
        self.corrections: dict[str, Tensor] = {}
        #: By operation: why it has the format that it has.
        self.reasons: dict[str, str] = {}
        self._ports: dict[Port, Quantizer] = {}

    def input(self, operation: Operation | str, index: int = 0) -> Quantizer | None:
        """The quantizer of one input, or None if it is read in float."""
        return self._ports.get(Port(_name(operation), "input", index))

    def output(self, operation: Operation | str, index: int = 0) -> Quantizer | None:
        """The quantizer of one output, or None if it leaves in float."""
        return self._ports.get(Port(_name(operation), "output", index))

    def set_input(self, operation: Operation | str, index: int, quantizer: Quantizer | None) -> None:
        """Give an input a quantizer, or with None take it away."""
        self.set(Port(_name(operation), "input", index), quantizer)

    def set_output(self, operation: Operation | str, index: int, quantizer: Quantizer | None) -> None:
        """Give an output a quantizer, or with None take it away."""
        self.set(Port(_name(operation), "output", index), quantizer)

    def set(self, port: Port, quantizer: Quantizer | None) -> None:
        """As `set_input` or `set_output`, for a `Port`."""
        if quantizer is None:
            self._ports.pop(port, None)
        else:
            self._ports[port] = quantizer

    def items(self) -> Iterator[tuple[Port, Quantizer]]:
        """Each port with its quantizer. The config may be edited meanwhile."""
        return iter(list(self._ports.items()))

    def quantizers(self) -> dict[Quantizer, list[Port]]:
        """Each quantizer once, with the ports that share it."""
        found: dict[Quantizer, list[Port]] = {}
        for port, quantizer in self._ports.items():
            found.setdefault(quantizer, []).append(port)
        return found

    def copy(self) -> QuantConfig:
        """An independent config. Its quantizers are new objects, shared as here, that hold the same tensors."""
        twin = QuantConfig(integer_bias=self.integer_bias, bias_bits=self.bias_bits)
        twin.corrections, twin.reasons = dict(self.corrections), dict(self.reasons)
        copies = {quantizer: copy.copy(quantizer) for quantizer in self._ports.values()}
        twin._ports = {port: copies[quantizer] for port, quantizer in self._ports.items()}
        return twin

    def mode(self, graph: Graph, operation: Operation) -> Mode:
        """How an operation computes. "integer" stands for static ranges in any format, FP8 too."""
        found = [(name, q) for index, name in enumerate(operation.inputs) if (q := self.input(operation, index))]
        data = [quantizer for name, quantizer in found if name not in graph.constants]
        if data:
            return "dynamic" if data[0].spec.dynamic else "integer"
        if self.output(operation):
            return "integer"
        return "weight-only" if found else "float"

    def source(self, graph: Graph, value: str) -> Quantizer | None:
        """The quantizer on whose grid a value leaves its producer."""
        producer = graph.producer(value)
        return self.output(producer, producer.outputs.index(value)) if producer else None

    def fused(self, graph: Graph, operation: Operation) -> list[Operation]:
        """The activations that run inside an integer operation's kernel, up to the one with the output quantizer."""
        chain = [operation]
        while self.mode(graph, operation) == "integer" and not self.output(chain[-1]):
            follower = graph.sole_consumer(chain[-1].outputs[0])
            if follower is None or self.input(follower) or follower.kind not in ACTIVATIONS:
                return []
            chain.append(follower)
        return chain[1:]

    def bias_scale(self, operation: Operation, layout: WeightInput) -> Tensor | None:
        """The scale of a layer's int32 bias, derived from its input's and its weight's; None for a float bias."""
        if not self.integer_bias or layout.data is None or layout.bias is None:
            return None
        data, weight = self.input(operation, layout.data), self.input(operation, layout.index)
        if not data or not weight or data.scale is None or weight.scale is None or data.spec.dynamic:
            return None
        eight_bit = all(spec.format.uniform and spec.bits <= 8 for spec in (data.spec, weight.spec))
        if not eight_bit or data.scale.ndim or weight.spec.granularity == "block":
            return None
        return data.scale.to(weight.scale.device) * weight.scale

    def bias(self, operation: Operation, layout: WeightInput, stored: Tensor | None) -> Tensor | None:
        """A layer's bias as it is deployed: the `stored` one plus its correction, on the int32 grid if it has one."""
        bias, correction = stored, self.corrections.get(operation.name)
        if correction is not None:
            bias = correction if bias is None else bias + correction.to(bias.device)
        scale = self.bias_scale(operation, layout)
        if bias is None or scale is None:
            return bias
        scale = scale.detach().to(bias.device)
        if self.bias_bits < 32:
            excess = (bias.detach() / scale).abs().max() / (2 ** (self.bias_bits - 1) - 1)
            scale = scale * power_of_two_above(excess.clamp(min=1))
        return bias_codes(bias.detach(), scale) * scale + (bias - bias.detach())


#: The operators that a target may fuse into the layer before them.
ACTIVATIONS = frozenset({"Relu", "Clip", "Min", "LeakyRelu", "PRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh"})
