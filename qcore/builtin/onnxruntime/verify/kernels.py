"""The layers of a quantized file, and the kind of kernel that ONNX Runtime gives each."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import torch

from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.graph.operation import Operation
from qcore.graph.reading import nested_graphs
from qcore.graph.tensors import Nibbles
from qcore.onnx.session import import_runtime
from qcore.quant.quantizer import Quantizer
from qcore.scratch import scratch_folder

Mode = Literal["integer", "fallback", "weight-only", "float"]

#: Operators that multiply integers: the input of each weight, and the input of that weight's zero point.
INTEGER: dict[str, dict[int, int]] = {
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
    "QGemm": {3: 5},
    "ConvInteger": {1: 3},
    "MatMulInteger": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "QAttention": {1: 7},
}
_PACKED = frozenset({"MatMulNBits", "MatMulBnb4", "MatMulFpQ4"})
_EITHER_SIDE = frozenset({"MatMul", "Gemm", "Einsum", "FusedMatMul", "FusedGemm"})
_FLOAT = _EITHER_SIDE | {"Conv", "ConvTranspose", "FusedConv", "LSTM", "GRU", "RNN", "Attention"}
_BYTES = (torch.int8, torch.uint8)


@dataclass(frozen=True)
class LayerKernel:
    """An operation that multiplies by a weight, and how it runs."""

    operation: Operation
    mode: Mode
    #: Why a fallback got no integer kernel, as far as the file shows.
    reason: str = ""


def weight_index(file: QuantizedFile, operation: Operation) -> int | None:
    """The input that holds a layer's weight; None for any other operation."""
    if operation.type in INTEGER:
        candidates = [min(INTEGER[operation.type]), 0]
    elif operation.type in _EITHER_SIDE:
        candidates = [1, 0]
    else:
        candidates = [1] if operation.type in _FLOAT | _PACKED else []
    if file.static.issuperset(operation.outputs):
        return None
    return next((index for index in candidates if operation.input(index) in file.static), None)


def input_quantizer(file: QuantizedFile, operation: Operation, index: int) -> Quantizer | None:
    """The format of an input that a DequantizeLinear gives."""
    decoder = file.producer(operation.input(index), "DequantizeLinear")
    return file.quantizer(decoder) if decoder else None


def find_layers(file: QuantizedFile) -> list[LayerKernel]:
    """Every layer at any depth, in order. Tables are left out, as looking a row up multiplies nothing."""
    fused, layers = _fused(file), []
    for operation in file.graph.walk():
        if (index := weight_index(file, operation)) is None:
            continue
        weight, data = operation.input(index), operation.input(int(index == 0))
        if operation.type in INTEGER or operation.name in fused:
            layers.append(LayerKernel(operation, "integer"))
        elif file.producer(weight, "DequantizeLinear") and file.producer(data, "DequantizeLinear"):
            layers.append(LayerKernel(operation, "fallback", _obstacle(file, operation, index)))
        else:
            stored = operation.type in _PACKED or _is_decoded(file, weight)
            layers.append(LayerKernel(operation, "weight-only" if stored else "float"))
    return layers


def _fused(file: QuantizedFile) -> set[str]:
    """The nodes that the optimizer turns into integer kernels. It adds to names as it fuses, so tag them."""
    tagged = onnx.ModelProto()
    tagged.CopyFrom(file.proto)
    names: list[str] = []
    for node in (node for body in nested_graphs(tagged.graph) for node in body.node):
        names.append(node.name)
        node.name = f"<layer {len(names) - 1}>"
    with scratch_folder() as folder:
        path = folder / "optimized.onnx"

        def save_optimized(options: Any) -> None:
            # The last level only changes memory layouts, and renames nodes as it does.
            options.graph_optimization_level = import_runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(path)

        beyond_2_gb = {"session.optimized_model_external_initializers_file_name": "weights"}
        file.open(tagged, beyond_2_gb, configure=save_optimized)
        optimized = onnx.load(path, load_external_data=False)
    kernels = (node for body in nested_graphs(optimized.graph) for node in body.node if node.op_type in INTEGER)
    return {names[int(tag)] for node in kernels for tag in re.findall(r"<layer (\d+)>", node.name)}


def _is_decoded(file: QuantizedFile, value: str) -> bool:
    """Whether a constant is computed from codes."""
    producer = file.graph.producer(value)
    if producer is None:
        return file.graph.constants[value].itemsize == 1 or file.graph.constants[value].dtype == torch.int16
    return producer.type == "DequantizeLinear" or any(_is_decoded(file, name) for name in producer.reads)


def _obstacle(file: QuantizedFile, operation: Operation, index: int) -> str:
    data = input_quantizer(file, operation, int(index == 0))
    weights = file.producer(operation.input(index), "DequantizeLinear")
    assert weights is not None
    codes = file.constant(weights.input(0))
    readers = [reader.type for reader in file.graph.consumers(operation.outputs[0])]
    if operation.type not in ("Conv", "Gemm", "MatMul"):
        return f"ONNX Runtime has no integer {operation.type}"
    if data and (data.spec.kind, data.spec.bits) != ("int", 8):
        return "its activations are not 8-bit integers"
    if isinstance(file.graph.constants.get(weights.input(0)), Nibbles) or (
        codes is not None and codes.dtype not in _BYTES
    ):
        return "its weights are not 8-bit integers where they are dequantized"
    if {item.name for item in file.proto.graph.input} & set(weights.inputs):
        return "its weight is also listed as an input of the graph"
    if operation.type == "Conv" and readers in (["Relu"], ["Clip"]):
        return f"its {readers[0]} is not followed by a QuantizeLinear whose range makes it redundant"
    if operation.type == "Conv" and (readers != ["QuantizeLinear"] or file.graph.is_output(operation.outputs[0])):
        return "its output must feed one QuantizeLinear and nothing else"
    if (operation.input(2) and not file.producer(operation.input(2), "DequantizeLinear")) or readers == ["Add"]:
        return "its bias is float, where the kernel takes int32 behind a DequantizeLinear"
    if data and data.spec.signed:
        return "its activations are int8, and x86 kernels want uint8"
    return "the optimizer did not recognize its Q/DQ pattern"
