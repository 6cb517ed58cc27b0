"""Valid ONNX models that cannot be quantized: too old, too new, or quantized in a form that cannot be read back."""

from __future__ import annotations

import re

import onnx
import torch
from onnx import ModelProto

from qcore.errors import InputError, listing
from qcore.graph.graph import Graph
from qcore.graph.reading import nested_graphs
from qcore.graph.writing import RECIPE_PROPERTY, properties
from qcore.onnx.opset import OLDEST

_QDQ = ("QuantizeLinear", "DequantizeLinear")
#: ONNX Runtime's QOperator form.
_OPERATOR_FORM = re.compile(r"QLinear\w+|QGemm")
_OTHER_FORMS = re.compile(
    r"DynamicQuantize\w+|QOrdered\w+|\w+Integer(16|ToFloat)?|Q(Attention|EmbedLayerNormalization|MoE)"
    r"|MatMul(NBits|Bnb4|FpQ4)|GatherBlockQuantized|(Bipolar|Int|Float)?Quant|FakeQuantize"
)
_CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_DECODING = ("Cast", "Clip", "Sub", "Add", "Mul", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity")
#: The inputs at which each kind of layer takes weights.
_WEIGHTS = {"Conv": (1,), "ConvTranspose": (1,), "Gemm": (0, 1), "MatMul": (0, 1), "Einsum": (0, 1), "Gather": (0,)}
_WEIGHTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2))


def _already_quantized(subject: str, evidence: str, instead: str = "the float model") -> InputError:
    return InputError(f"{subject} is already quantized, but not in the Q/DQ form ({evidence}); give {instead}")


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
    kinds = sorted({node.op_type for body in (*nested_graphs(model.graph), *model.functions) for node in body.node})
    if found := list(filter(_OPERATOR_FORM.fullmatch, kinds)):
        instead = "the float model, or quantize that again in ONNX Runtime with quant_format=QuantFormat.QDQ"
        raise _already_quantized(subject, f"it has {listing(found, 3)}", instead)
    if found := list(filter(_OTHER_FORMS.fullmatch, kinds)):
        is_own = any(item.key == RECIPE_PROPERTY for item in model.metadata_props)
        instead = "the float model" + ", or the run that --save kept" * is_own
        raise _already_quantized(subject, f"it has {listing(found, 3)}", instead)


def check_weights(graph: Graph, subject: str) -> None:
    """Refuse a quantized model in which no layer's weight can be decoded."""
    if has_coded_weights(graph):
        return
    if any(operation.type in _QDQ for operation in graph.walk()):
        raise InputError(f"{subject} is already quantized, but none of its weights is; give the float model")
    if (recipe := properties(graph).get(RECIPE_PROPERTY, "float")) != "float":
        raise _already_quantized(subject, f'by the recipe "{recipe}"', "the float model, or the run that --save kept")


def is_quantized(graph: Graph) -> bool:
    """In any form."""
    types = {operation.type for operation in graph.walk()}
    return has_coded_weights(graph) or any(_OPERATOR_FORM.fullmatch(t) or _OTHER_FORMS.fullmatch(t) for t in types)


def has_coded_weights(graph: Graph) -> bool:
    """Whether a layer's weight comes from a DequantizeLinear, or from codes that are cast and scaled."""
    weights = (layer.input(index) for layer in graph.walk() for index in _WEIGHTS.get(layer.kind, ()))
    return any(_is_decoded(graph, name) for name in weights)


def _is_decoded(graph: Graph, value: str) -> bool:
    types = set()
    while (step := graph.producer(value)) and step.type in (*_DECODING, *_QDQ) and step.inputs:
        types.add(step.type)
        is_scale_first = step.type in ("Mul", "Add") and step.inputs[0] in graph.constants
        value = step.inputs[1 if is_scale_first else 0]
    if step is not None and step.kind == "Constant":  # as a tensor of 4 bits is
        return "DequantizeLinear" in types or {"Cast", "Mul"} <= types
    stored = graph.constants.get(value)
    return stored is not None and ("DequantizeLinear" in types or (stored.dtype in _CODES and {"Cast", "Mul"} <= types))
