"""Valid ONNX models that cannot be quantized: too old, too new, or quantized already."""

from __future__ import annotations

import re

import onnx
import torch
from onnx import ModelProto

from qcore.errors import InputError, listing
from qcore.graph.graph import Graph
from qcore.graph.reading import nested_graphs
from qcore.onnx.opset import OLDEST

_QUANTIZED = re.compile(
    r"(Dynamic)?(Quantize|Dequantize)(Linear|MatMul|LSTM)|QLinear\w+|QOrdered\w+|\w+Integer(16|ToFloat)?"
    r"|Q(Gemm|Attention|EmbedLayerNormalization|MoE)|MatMul(NBits|Bnb4|FpQ4)|GatherBlockQuantized"
    r"|(Bipolar|Int|Float)?Quant|FakeQuantize"
)
_CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_DECODING = ("Cast", "Sub", "Add", "Mul", "Reshape", "Transpose", "Identity")
#: The inputs at which each kind of layer takes weights.
_WEIGHTS = {"Conv": (1,), "ConvTranspose": (1,), "Gemm": (0, 1), "MatMul": (0, 1), "Einsum": (0, 1), "Gather": (0,)}
_WEIGHTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2))


def _already_quantized(subject: str, evidence: str) -> InputError:
    return InputError(f"{subject} is already quantized ({evidence}); start from the float model")


def check_model(model: ModelProto, subject: str) -> None:
    """Refuse what the message alone shows, before any weight is read."""
    if not model.graph.output:
        raise InputError(f"{subject} has no outputs")
    versions = [item.version for item in model.opset_import if item.domain in ("", "ai.onnx")]
    opset, newest = max(versions, default=OLDEST if model.opset_import else 1), onnx.defs.onnx_opset_version()
    if opset < OLDEST:
        raise InputError(f"{subject} has opset {opset}, and the oldest that is read is {OLDEST}; export it again")
    if opset > newest:
        raise InputError(f"{subject} has opset {opset}, but the installed onnx knows up to {newest}; upgrade onnx")
    recipe = next((item.value for item in model.metadata_props if item.key == "qcore.recipe"), "float")
    if recipe != "float":
        raise _already_quantized(subject, f'by the recipe "{recipe}"')
    kinds = {node.op_type for body in (*nested_graphs(model.graph), *model.functions) for node in body.node}
    if found := sorted(filter(_QUANTIZED.fullmatch, kinds)):
        raise _already_quantized(subject, f"it has {listing(found, 3)}")


def check_float_weights(graph: Graph, subject: str) -> None:
    """Refuse weight-only storage: 8-bit codes that are cast and scaled on their way into a layer."""
    for layer in graph.walk():
        if any(_is_decoded(graph, layer.input(index)) for index in _WEIGHTS.get(layer.kind, ())):
            raise _already_quantized(subject, f'the weight of "{layer.name}" is stored in 8 bits')


def _is_decoded(graph: Graph, value: str) -> bool:
    kinds = set()
    for _ in _DECODING:
        step = graph.producer(value)
        if step is None or step.kind not in _DECODING or not step.inputs:
            break
        kinds.add(step.kind)
        value = next((name for name in step.inputs if name not in graph.constants), step.inputs[0])
    codes = graph.constants.get(value)
    return codes is not None and codes.dtype in _CODES and {"Cast", "Mul"} <= kinds
