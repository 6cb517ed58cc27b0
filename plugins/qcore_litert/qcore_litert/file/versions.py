"""The version of each operator, by which a runtime that is too old for a file refuses it and computes nothing wrong.

The numbers are those of LiteRT's converter (tflite/converter/tools/versioning/op_version.cc).
"""

from __future__ import annotations

import torch

from qcore_litert.file.program import Operator

#: The versions that brought int8 and int16, where those are not 1.
_BY_WIDTH = {
    **dict.fromkeys(("ADD", "ABS", "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "CONCATENATION"), (2, 3)),
    **dict.fromkeys(("DEQUANTIZE", "LOGISTIC", "TANH", "SOFTMAX", "PAD", "PADV2", "RELU", "RELU6", "MEAN"), (2, 3)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD"), (2, 3)),
    **dict.fromkeys(("MUL", "GATHER", "SLICE", "MAXIMUM", "MINIMUM"), (2, 4)),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (3, 4)),
    **dict.fromkeys(("SUM", "LOG_SOFTMAX", "EXP", "GELU", "STRIDED_SLICE", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), (2, 2)),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), (2, 1)),
    "SUB": (2, 5),
    "TRANSPOSE": (2, 5),
    "LEAKY_RELU": (1, 2),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
}
#: Those that brought ranks above 4, and int64.
_BY_RANK = {
    "TRANSPOSE": 6,
    "SLICE": 5,
    "STRIDED_SLICE": 4,
    "PAD": 4,
    "PADV2": 4,
    "SUB": 3,
    "DIV": 2,
    "MAXIMUM": 3,
    "MINIMUM": 3,
}
_INT64 = {"ADD": 4, "SUB": 4, "MUL": 5}
#: Those that brought 4-bit weights, and int8 weights on float inputs.
_INT4 = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10, "EMBEDDING_LOOKUP": 4, "DEQUANTIZE": 6}
_HYBRID = {"CONV_2D": 5, "FULLY_CONNECTED": 12, "EMBEDDING_LOOKUP": 4, "DEQUANTIZE": 5}


def version(operator: Operator) -> int:
    code, options, first, output = operator.code, operator.options, operator.inputs[0], operator.outputs[0]
    weight = next((tensor.scales for tensor in operator.inputs if tensor.scales), None)
    needs = [1]
    if first.grid and code in _BY_WIDTH:
        needs.append(_BY_WIDTH[code][first.dtype == torch.int16])
    if len(first.shape) > 4:
        needs.append(_BY_RANK.get(code, 1))
    if first.dtype == torch.int64:
        needs.append(_INT64.get(code, 1))
    if weight and weight.nibbles:
        needs.append(13 if code == "FULLY_CONNECTED" and first.dtype == torch.int16 else _INT4.get(code, 1))
    if weight and output.dtype == torch.float32:
        needs.append(_HYBRID[code])
    match code:
        case "CONV_2D" if first.shape[3] != operator.inputs[1].shape[3]:  # it has groups
            needs.append(6)
        case "DEPTHWISE_CONV_2D" if max(options["dilationHFactor"], options["dilationWFactor"]) > 1:
            needs.append(2)
        case "FULLY_CONNECTED" if options.get("keepNumDims"):
            needs.append(5)
        case "TRANSPOSE_CONV":
            needs.append(4 if "fusedActivationFunction" in options else 3)
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if any(options.values()):
            needs.append(3)
        case "QUANTIZE" if output.dtype == torch.int16:
            needs.append(2)
        case "MUL" if first.grid and output.grid and (other := operator.inputs[1].grid):
            needs.append(3 if first.grid.scale * other.scale >= output.grid.scale else 2)
        case "BROADCAST_TO":
            needs.append(3 if first.grid else 2)
    return max(needs)
