"""From a Q/DQ graph to the float graph that it rounds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.builtin.lift.grids import BOUNDED, MOVING, data_inputs, ends, grid_of, lowest_code, spread_grids
from qcore.builtin.lift.weights import by_channel
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.layer import Layer
from qcore.graph.annotations import WeightGrid
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.tensors import Nibbles
from qcore.onnx.quantized import QdqReader
from qcore.plugin.registry import Registry
from qcore.quant.quantizer import Quantizer

_VIEWS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
_NEVER_NEGATIVE = ("Relu", "Sigmoid", "HardSigmoid", "Softmax", "Exp", "Abs")
_CODE_TYPES = (TensorProto.UINT8, TensorProto.INT8, TensorProto.UINT16, TensorProto.INT16)


@dataclass(frozen=True)
class _Steps:
    """The grid of a decoded constant, with a scale and an offset for each element."""

    bits: int
    scale: Tensor
    offset: Tensor
    #: Whether it was decoded for a float kernel.
    stored_only: bool = False


class Decoder:
    """Edits a copy of the graph, operation by operation. Each value that held codes then holds their floats."""

    def __init__(self, source: Graph, registry: Registry) -> None:
        self.reader, self.registry = QdqReader(source, registry), registry
        self.graph = self.reader.graph.copy()
        self._constants: dict[str, _Steps] = {}
        #: The values that held codes.
        self._codes: dict[str, Quantizer] = {}
        self._never_negative: set[str] = set()

    def decode(self) -> Graph:
        graph, emptied = self.graph, []
        for node in self.reader.graph.walk():
            operation = graph[node.name]
            if self.reader.static.issuperset(node.outputs):
                self._decode_constant(node)
                continue
            if node.type == "QuantizeLinear":
                self._replace_encoder(operation, self._quantizer(node))
            elif node.type == "DequantizeLinear" or not self._codes.keys().isdisjoint(node.inputs):
                self._read_floats(operation, node)
            if operation.kind == "Identity":
                emptied.append(operation)
            if self._is_never_negative(operation):
                self._never_negative.update(operation.outputs)
        graph.prune()
        graph.annotations.grids = graph.annotations.grids | {n: [grid_of(q)] for n, q in self._codes.items()}
        for operation in emptied:
            if operation in graph:
                graph.bypass(operation)
        graph.annotations.grids = spread_grids(graph)
        layers = reversed(Executor(graph, registry=self.registry).layers())  # an operation's first weight counts
        graph.annotations.weight_grids = {layer.name: grid for layer in layers if (grid := self._weight_grid(layer))}
        if not graph.annotations.weight_grids:
            raise InputError("the model is already quantized, in a form that cannot be decoded; give the float model")
        return graph

    def _quantizer(self, node: Operation) -> Quantizer:
        quantizer = self.reader.quantizer(node)
        if quantizer is None or quantizer.scale is None:
            raise _refusal(node, "has a scale that is computed at run time, or codes of over 16 bits")
        if not quantizer.spec.format.uniform:
            raise _refusal(node, f"has codes in {quantizer.spec}, and only integers are read")
        if not ((quantizer.scale > 0) & quantizer.scale.isfinite()).all():
            raise _refusal(node, "has a scale that is not positive and finite")
        if quantizer.scale.ndim and node.outputs[0] not in self.reader.static:
            raise _refusal(node, "has several scales for one activation")
        return quantizer

    def _decode_constant(self, node: Operation) -> None:
        if node.type == "DequantizeLinear":
            self._dequantize(node)
        elif node.kind == "Mul":
            self._multiply(node)
        elif node.kind in _VIEWS and (steps := self._constants.get(node.inputs[0])):
            shaping = [self.reader.constant(name) for name in node.inputs[1:]]
            parts = self.graph.constants[node.inputs[0]], steps.scale, steps.offset
            values, scale, offset = (self.reader.executor.apply(node, [part, *shaping])[0] for part in parts)
            self._store(node, values, replace(steps, scale=scale, offset=offset))

    def _dequantize(self, node: Operation) -> None:
        if self.reader.quantizer(node) is None:  # a bias
            self._store(node, self._value(node.outputs[0]), None)
            return
        quantizer, encoder = self._quantizer(node), self.reader.producer(node.inputs[0], "QuantizeLinear")
        stored = self._value((encoder or node).inputs[0]).float()
        try:
            values = quantizer(stored).as_subclass(Tensor).to(self._value(node.inputs[1]).dtype)
        except (RuntimeError, IndexError) as error:
            raise _refusal(node, f"has scales that do not fit its codes, which are {list(stored.shape)}") from error
        scale, zero_point = quantizer.grid(values)
        self._store(node, values, _Steps(quantizer.spec.bits, scale, zero_point - lowest_code(quantizer.spec)))
        if not scale.ndim:
            self.graph.annotations.grids = self.graph.annotations.grids | {node.outputs[0]: [grid_of(quantizer)]}

    def _multiply(self, node: Operation) -> None:
        """`(Cast(codes) - zero point) * scale`, as weights are stored for float kernels."""
        steps, factor = node.inputs[::-1] if node.inputs[0] in self.reader.graph.constants else node.inputs
        shift = self.reader.producer(steps, "Sub")
        cast = self.reader.producer(shift.inputs[0] if shift else steps, "Cast")
        codes = self.reader.constant(cast.inputs[0]) if cast else None
        if cast is None or codes is None or codes.dtype not in (torch.int8, torch.uint8):
            return
        bits = 4 if isinstance(codes, Nibbles) else 8
        zero_point = self._value(shift.inputs[1]) if shift else torch.zeros(())
        offset = zero_point + (2 ** (bits - 1) if codes.dtype.is_signed else 0)
        scale = self._value(factor)
        self._store(node, (self._value(cast.inputs[0]) - zero_point) * scale, _Steps(bits, scale, offset, True))

    def _value(self, name: str) -> Tensor:
        value = self.reader.constant(name)
        assert value is not None
        return value.as_subclass(Tensor)

    def _store(self, node: Operation, values: Tensor, steps: _Steps | None) -> None:
        self.graph.remove(self.graph[node.name])
        self.graph.constants[node.outputs[0]] = values
        if steps:
            scale, offset = (part.float().expand(values.shape) for part in (steps.scale, steps.offset))
            self._constants[node.outputs[0]] = replace(steps, scale=scale, offset=offset)

    def _replace_encoder(self, operation: Operation, quantizer: Quantizer) -> None:
        """Quantizers drop a Relu or ReLU6 where the ends of the grid do its work."""
        graph, value, grid = self.graph, operation.inputs[0], grid_of(quantizer)
        self._codes[operation.outputs[0]] = quantizer
        if grid["offset"] or value in self._never_negative or self._is_input(value):
            graph.replace(operation, "Identity", [value])
        elif abs(ends(grid)[1] - 6) < grid["scale"] / 2 and graph.opset >= 11:
            dtype = self._value(operation.inputs[1]).dtype
            graph.replace(operation, "Clip", [value, torch.tensor(0, dtype=dtype), torch.tensor(6, dtype=dtype)])
        else:
            graph.replace(operation, "Relu", [value])

    def _is_input(self, value: str) -> bool:
        while (producer := self.graph.producer(value)) and producer.kind in _VIEWS:
            value = producer.inputs[0]
        return value in self.graph.inputs

    def _is_never_negative(self, operation: Operation) -> bool:
        if operation.kind == "Clip" and (lowest := self.graph.constant(operation, 1)) is not None and lowest >= 0:
            return True
        if operation.kind in (*BOUNDED, "Add", "Mul") and self._never_negative.issuperset(data_inputs(operation)):
            return True
        return operation.kind in _NEVER_NEGATIVE

    def _read_floats(self, operation: Operation, node: Operation) -> None:
        """Make a reader of codes do the same to their floats."""
        graph, value = self.graph, operation.inputs[0]
        if node.kind in ("Shape", "Size"):
            return
        quantizer, *others = (self._codes.get(name) for name in data_inputs(node))
        if quantizer is None or any(other is None or grid_of(other) != grid_of(quantizer) for other in others):
            raise _refusal(node, "reads codes that no one QuantizeLinear has made")
        if node.type == "DequantizeLinear":
            if grid_of(self._quantizer(node)) != grid_of(quantizer):
                raise _refusal(node, "has another scale than the QuantizeLinear before it")
            graph.replace(operation, "Identity", [value])
            return
        if node.kind == "Cast" and node.attributes["to"] in _CODE_TYPES:
            graph.replace(operation, "Identity", [value])
        elif node.kind in ("Clip", "Min") and self.reader.static.issuperset(filter(None, node.inputs[1:])):
            scale, zero_point = quantizer.grid(torch.empty(()))
            bounds = [name and (self._value(name).float() - zero_point) * scale for name in node.inputs[1:]]
            graph.replace(operation, node.kind, [value, *bounds])
        elif node.kind not in MOVING:
            raise _refusal(node, "computes on codes")
        self._codes |= dict.fromkeys(node.outputs if node.kind == "Split" else node.outputs[:1], quantizer)

    def _weight_grid(self, layer: Layer) -> WeightGrid | None:
        if (steps := self._constants.get(layer.operation.inputs[layer.layout.index])) is None:
            return None
        scales, offsets, weights = (by_channel(layer, part) for part in (steps.scale, steps.offset, layer.weight))
        # Of scales that vary within a channel, as those of blocks do, few bits would lose the finer ones.
        bits = steps.bits if (scales == scales[:, :1]).all() else max(steps.bits, 8)
        return WeightGrid(
            bits=bits,
            scales=scales.amax(1).tolist(),
            zero_points=(offsets[:, 0] - 2 ** (steps.bits - 1)).tolist(),
            peaks=weights.abs().amax(1).tolist(),
            stored_only=steps.stored_only,
        )


def _refusal(node: Operation, fault: str) -> InputError:
    cause = f'its {node.type} "{node.name}" {fault}'
    return InputError(f"the model is already quantized, and {cause}; give the float model")
