"""Reading any tool's quantized model: its constants however they are stored, its grids, and its float form."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import TensorProto
from torch import Tensor

from qcore.errors import InputError, first_line
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.reading import from_onnx, nested_graphs
from qcore.graph.tensors import TORCH_TYPES, Nibbles, to_torch
from qcore.onnx.parsing import parse_model
from qcore.onnx.weights import WeightReader
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec

_FOUR_BITS: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
_FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


@dataclass
class Lifted:
    """A Q/DQ model as a graph without those nodes, and a config. Its weights have their shapes, but no values."""

    graph: Graph
    config: QuantConfig = field(default_factory=QuantConfig)
    #: For each operation whose third input is stored as integers, their bits and scale.
    biases: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    #: The operations that read or make a value whose grid cannot be told, each with the reason.
    faults: list[tuple[str, str]] = field(default_factory=list)


class QdqReader:
    """An ONNX file that is quantized already, or the graph that a `QdqWriter` lowered."""

    def __init__(self, model: Graph | str | os.PathLike[str], registry: Registry | None = None) -> None:
        #: The nodes as the file has them. Its `sources` are the files that were read.
        self.graph = model.copy() if isinstance(model, Graph) else self._read(Path(model).expanduser())
        self._widen_nibbles()
        self.executor = Executor(self.graph, registry=registry)
        #: The values that depend on no input.
        self.static = set(self.graph.constants)
        for operation in self.graph.walk():
            if not operation.bodies and self.static.issuperset(operation.reads):
                self.static.update(filter(None, operation.outputs))

    def _read(self, path: Path) -> Graph:
        proto = parse_model(path)
        self.proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        _name_nodes(self.proto)
        weights, side_files = WeightReader(path), _load_external_nibbles(self.proto, path.parent)
        graph = from_onnx(self.proto, weights.read)
        graph.sources = tuple({file.resolve() for file in (path, *weights.files, *side_files)})
        return graph

    def _widen_nibbles(self) -> None:
        """A graph keeps 4-bit tensors as nodes. Make them constants."""
        for operation in self.graph.walk():
            value = operation.attributes.get("value") if operation.kind == "Constant" else None
            if isinstance(value, onnx.AttributeProto) and value.t.data_type in _FOUR_BITS:
                array = onnx.numpy_helper.to_array(value.t).astype(_FOUR_BITS[value.t.data_type])
                self.graph.remove(operation)
                self.graph.constants[operation.outputs[0]] = to_torch(array).as_subclass(Nibbles)

    def constant(self, name: str) -> Tensor | None:
        """A value that depends on no input, also where it is cast, transposed or quantized on its way."""
        if name not in self.static or (producer := self.graph.producer(name)) is None:
            return self.graph.constants.get(name)
        outputs = self.executor.apply(producer, [self.constant(item) for item in producer.inputs])
        value = outputs[producer.outputs.index(name)]
        return value if isinstance(value, Tensor) else None

    def producer(self, value: str, type: str) -> Operation | None:
        """The node that gives a value, if it is of this type in any domain."""
        producer = self.graph.producer(value)
        return producer if producer and producer.type == type else None

    def quantizer(self, decoder: Operation) -> Quantizer | None:
        """What the file shows of a DequantizeLinear's format: the width of its type, and no rounding.

        None if its grid is not constant, or its codes are wider than any but a bias's.
        """
        encoder = self.producer(decoder.inputs[0], "QuantizeLinear")
        codes = None if encoder else self.constant(decoder.inputs[0])
        scale, zero_point = self.constant(decoder.input(1)), self.constant(decoder.input(2))
        declared = encoder.attributes.get("output_dtype", 0) if encoder else 0
        typed = zero_point if codes is None else codes
        dtype = TORCH_TYPES.get(declared, torch.uint8) if typed is None else typed.dtype
        if scale is None or (decoder.input(2) and zero_point is None) or dtype.itemsize > 2:
            return None
        bits = 4 if isinstance(typed, Nibbles) else 8 * dtype.itemsize  # it stays one through a Cast or Transpose
        scale, offset = scale.float(), torch.zeros(scale.shape) if zero_point is None else zero_point.float()
        offset = offset.as_subclass(Tensor)
        block = decoder.attributes.get("block_size", 0)
        if scale.numel() == 1 and not block:
            scale, offset = scale.reshape(()), offset.flatten()[0]
        spec = QuantSpec(
            bits=bits,
            kind=_FP8.get(dtype, "int"),
            signed=dtype.is_signed,
            symmetric=dtype in _FP8 or bool((offset == (0 if dtype.is_signed else 1 << (bits - 1))).all()),
            granularity="block" if block else "channel" if scale.ndim else "tensor",
            axis=decoder.attributes.get("axis", 1),
            block=block or 1,
            power_of_two=bool((torch.frexp(scale).mantissa == 0.5).all()),
        )
        return Quantizer(spec, scale, offset, codes)

    def lift(self) -> Lifted:
        """The reverse of `QdqWriter.lower`, so that one set of rules serves to write a file and to check one."""
        lifted = Lifted(self.graph.copy())
        for decoder in self.graph.walk():
            if decoder.type == "DequantizeLinear":
                self._lift_decoder(lifted, lifted.graph[decoder.name])
        lifted.graph.prune()
        for port, _ in lifted.config.items():
            if port.operation not in lifted.graph:
                lifted.config.set(port, None)
        return lifted

    def _lift_decoder(self, lifted: Lifted, decoder: Operation) -> None:
        graph, scale, result = lifted.graph, self.constant(decoder.input(1)), decoder.outputs[0]
        if scale is None or not self.static.issuperset(filter(None, decoder.inputs[1:])):
            lifted.faults.append((decoder.name, "scales and zero points must be constants"))
            return
        if not bool(((scale > 0) & scale.isfinite()).all()):
            lifted.faults.append((decoder.name, "scales must be positive and finite"))
            return
        encoder = self.producer(decoder.inputs[0], "QuantizeLinear")
        source = (graph[encoder.name] if encoder else decoder).inputs[0]
        quantizer = self.quantizer(self.graph[decoder.name])
        stored = graph.constants[source] if source in graph.constants else self.constant(source)
        for reader in graph.consumers(result):
            for index in (index for index, name in enumerate(reader.inputs) if name == result):
                if index == 2 and stored is not None and reader.kind in ("Conv", "ConvTranspose", "Gemm"):
                    lifted.biases[reader.name] = (quantizer.spec.bits if quantizer else 32), scale.float()
                elif quantizer:
                    lifted.config.set_input(reader, index, quantizer)
                else:
                    lifted.faults.append((reader.name, "only a bias can have 32-bit codes"))
        if stored is not None:
            # Rules ask only for a weight's shape, but for a bias's size.
            is_bias = not encoder and stored.ndim == 1 and scale.numel() in (1, len(stored))
            hollow = torch.zeros(()).expand(stored.shape)
            source = graph.add_constant(result, stored.float() * scale.flatten() if is_bias else hollow)
        elif quantizer and (producer := graph.producer(source)) and graph.fan_out(source) == 1:
            lifted.config.set_output(producer, producer.outputs.index(source), quantizer)
        graph.replace_uses(result, source)
        if not graph.is_output(result):
            graph.remove(decoder)


def _name_nodes(model: onnx.ModelProto) -> None:
    """Name each node once, so that the graph and the message agree on the names."""
    taken: set[str] = set()
    for node in (node for body in nested_graphs(model.graph) for node in body.node):
        node.name = node.name or f"{node.op_type}_{len(taken)}"
        while node.name in taken:
            node.name += f"_{len(taken)}"
        taken.add(node.name)


def _load_external_nibbles(model: onnx.ModelProto, folder: Path) -> list[Path]:
    files = []
    for tensor in (tensor for body in nested_graphs(model.graph) for tensor in body.initializer):
        if tensor.data_type in _FOUR_BITS and tensor.data_location == TensorProto.EXTERNAL:
            files += [folder / item.value for item in tensor.external_data if item.key == "location"]
            try:
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            except (onnx.checker.ValidationError, OSError, ValueError) as error:
                raise InputError(f'the weight "{tensor.name}" cannot be read: {first_line(error)}') from error
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
    return files
