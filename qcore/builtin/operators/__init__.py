"""Torch kernels for ONNX operators. This module only lists them, and imports none.

The executor runs each node with the first of these that can:

1. A torch kernel, built in or from a plugin. It runs on the data's device, and has a gradient.
2. ONNX Runtime, with one session for the node. It runs on one CPU thread, and has no gradient.
3. `onnx.reference`, which has no gradient either. It is far slower, so it logs a warning.

A kernel hands its rare cases to ONNX Runtime: training mode, MaxPool's indices, windows of more than three axes,
interpolated integers, strings, 4-bit types, casts to 8-bit floats, the Scan of opset 8, and any attribute that it does
not know.

Where ONNX Runtime differs from the specification or its tests, the kernels follow the runtime, since it runs the
exported file:

- AveragePool with `ceil_mode` and `count_include_pad` never counts places past the padding.
- A Slice with a negative step reads an end of `INT32_MAX` or `INT64_MAX` as "to the first element".
- Concat ignores the other sizes of an empty input.
- A recurrent layer's last state is zero for a sequence of length 0.

A kernel returns a tensor, or a tuple for several outputs. An output may be a view of an input, and a 2-D Conv on the
CPU returns a channels-last tensor. So use `reshape` and not `view` on a value, and do not write to it. Inputs can have
any strides, and an integer input can be on the CPU while the float ones are on another device.
"""

from qcore.plugin.entries import OperatorEntry
from qcore.plugin.hookspecs import hookimpl

#: Operator type: its kernel as "module:function", and the oldest opset that the kernel is right for.
KERNELS: dict[str, tuple[str, int]] = {
    "Conv": ("layers:conv", 1),
    "ConvTranspose": ("layers:conv_transpose", 1),
    "Einsum": ("layers:einsum", 1),
    "Gemm": ("layers:gemm", 7),
    "MatMul": ("layers:matmul", 1),
    "GRU": ("recurrent:gru", 7),
    "LSTM": ("recurrent:lstm", 7),
    "RNN": ("recurrent:rnn", 7),
    "BatchNormalization": ("normalization:batch_normalization", 7),
    "GroupNormalization": ("normalization:group_normalization", 1),
    "InstanceNormalization": ("normalization:instance_normalization", 1),
    "LayerNormalization": ("normalization:layer_normalization", 1),
    "LpNormalization": ("normalization:lp_normalization", 1),
    "LRN": ("normalization:lrn", 1),
    "RMSNormalization": ("normalization:rms_normalization", 1),
    "AveragePool": ("pooling:average_pool", 1),
    "GlobalAveragePool": ("pooling:global_average_pool", 1),
    "GlobalMaxPool": ("pooling:global_max_pool", 1),
    "MaxPool": ("pooling:max_pool", 1),
    "Celu": ("activations:celu", 1),
    "Clip": ("activations:clip", 1),
    "Dropout": ("activations:dropout", 7),
    "Elu": ("activations:elu", 1),
    "Gelu": ("activations:gelu", 1),
    "HardSigmoid": ("activations:hard_sigmoid", 1),
    "HardSwish": ("activations:hard_swish", 1),
    "LeakyRelu": ("activations:leaky_relu", 1),
    "LogSoftmax": ("activations:log_softmax", 1),
    "Mish": ("activations:mish", 1),
    "PRelu": ("activations:prelu", 7),
    "Relu": ("activations:relu", 1),
    "Selu": ("activations:selu", 6),
    "Sigmoid": ("activations:sigmoid", 1),
    "Softmax": ("activations:softmax", 1),
    "Softplus": ("activations:softplus", 1),
    "Softsign": ("activations:softsign", 1),
    "Swish": ("activations:swish", 1),
    "Tanh": ("activations:tanh", 1),
    "ThresholdedRelu": ("activations:thresholded_relu", 1),
    "Abs": ("elementwise:abs_", 1),
    "Acos": ("elementwise:acos", 1),
    "Acosh": ("elementwise:acosh", 1),
    "Add": ("elementwise:add", 7),
    "And": ("elementwise:and_", 7),
    "Asin": ("elementwise:asin", 1),
    "Asinh": ("elementwise:asinh", 1),
    "Atan": ("elementwise:atan", 1),
    "Atanh": ("elementwise:atanh", 1),
    "BitwiseAnd": ("elementwise:and_", 1),
    "BitwiseNot": ("elementwise:bitwise_not", 1),
    "BitwiseOr": ("elementwise:or_", 1),
    "BitwiseXor": ("elementwise:xor", 1),
    "Cast": ("elementwise:cast", 6),
    "CastLike": ("elementwise:cast_like", 1),
    "Ceil": ("elementwise:ceil", 1),
    "Cos": ("elementwise:cos", 1),
    "Cosh": ("elementwise:cosh", 1),
    "Div": ("elementwise:div", 7),
    "Equal": ("elementwise:equal", 7),
    "Erf": ("elementwise:erf", 1),
    "Exp": ("elementwise:exp", 1),
    "Floor": ("elementwise:floor", 1),
    "Greater": ("elementwise:greater", 7),
    "GreaterOrEqual": ("elementwise:greater_or_equal", 1),
    "IsInf": ("elementwise:is_inf", 1),
    "IsNaN": ("elementwise:is_nan", 1),
    "Less": ("elementwise:less", 7),
    "LessOrEqual": ("elementwise:less_or_equal", 1),
    "Log": ("elementwise:log", 1),
    "Max": ("elementwise:max_", 1),
    "Mean": ("elementwise:mean", 1),
    "Min": ("elementwise:min_", 1),
    "Mod": ("elementwise:mod", 1),
    "Mul": ("elementwise:mul", 7),
    "Neg": ("elementwise:neg", 1),
    "Not": ("elementwise:not_", 1),
    "Or": ("elementwise:or_", 7),
    "Pow": ("elementwise:pow_", 7),
    "Reciprocal": ("elementwise:reciprocal", 1),
    "Round": ("elementwise:round_", 1),
    "Sign": ("elementwise:sign", 1),
    "Sin": ("elementwise:sin", 1),
    "Sinh": ("elementwise:sinh", 1),
    "Sqrt": ("elementwise:sqrt", 1),
    "Sub": ("elementwise:sub", 7),
    "Sum": ("elementwise:add", 1),
    "Tan": ("elementwise:tan", 1),
    "Where": ("elementwise:where", 1),
    "Xor": ("elementwise:xor", 7),
    "ArgMax": ("reductions:arg_max", 1),
    "ArgMin": ("reductions:arg_min", 1),
    "CumSum": ("reductions:cum_sum", 1),
    "ReduceL1": ("reductions:reduce_l1", 1),
    "ReduceL2": ("reductions:reduce_l2", 1),
    "ReduceLogSum": ("reductions:reduce_log_sum", 1),
    "ReduceLogSumExp": ("reductions:reduce_log_sum_exp", 1),
    "ReduceMax": ("reductions:reduce_max", 1),
    "ReduceMean": ("reductions:reduce_mean", 1),
    "ReduceMin": ("reductions:reduce_min", 1),
    "ReduceProd": ("reductions:reduce_prod", 1),
    "ReduceSum": ("reductions:reduce_sum", 1),
    "ReduceSumSquare": ("reductions:reduce_sum_square", 1),
    "TopK": ("reductions:top_k", 1),
    "Concat": ("shapes:concat", 4),
    "ConstantOfShape": ("shapes:constant_of_shape", 1),
    "DepthToSpace": ("shapes:depth_to_space", 1),
    "Expand": ("shapes:expand", 1),
    "Flatten": ("shapes:flatten", 1),
    "Identity": ("shapes:identity", 1),
    "Pad": ("shapes:pad", 2),
    "Range": ("shapes:range_", 1),
    "Reshape": ("shapes:reshape", 5),
    "Shape": ("shapes:shape", 1),
    "Size": ("shapes:size", 1),
    "SpaceToDepth": ("shapes:space_to_depth", 1),
    "Split": ("shapes:split", 2),
    "Squeeze": ("shapes:squeeze", 1),
    "Tile": ("shapes:tile", 6),
    "Transpose": ("shapes:transpose", 1),
    "Unsqueeze": ("shapes:unsqueeze", 1),
    "Gather": ("indexing:gather", 1),
    "GatherElements": ("indexing:gather_elements", 1),
    "GatherND": ("indexing:gather_nd", 1),
    "NonZero": ("indexing:non_zero", 1),
    "OneHot": ("indexing:one_hot", 1),
    "Scatter": ("indexing:scatter_elements", 1),
    "ScatterElements": ("indexing:scatter_elements", 1),
    "ScatterND": ("indexing:scatter_nd", 1),
    "Slice": ("indexing:slice_", 1),
    "Trilu": ("indexing:trilu", 1),
    "GridSample": ("resampling:grid_sample", 1),
    "Resize": ("resampling:resize", 1),
    "Upsample": ("resampling:upsample", 7),
    "Attention": ("attention:attention", 1),
    "RotaryEmbedding": ("attention:rotary_embedding", 1),
}
#: The operator types whose weights `qcore.execute.layouts` declares.
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Gather", "LSTM", "GRU", "RNN")


@hookimpl
def qcore_operators() -> list[OperatorEntry]:
    entries = []
    for name, (kernel, since) in KERNELS.items():
        weights = "qcore.execute.layouts:standard" if name in _WEIGHTED else ()
        entries.append(OperatorEntry(name, f"{__name__}.{kernel}", since=since, weights=weights))
    return entries
