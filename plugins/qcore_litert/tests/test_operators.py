"""Each operator behind a Conv, so that it meets channels-last values: in float, and on integers."""

import pytest
from ai_edge_litert.interpreter import OpResolverType
from torch import tensor

from qcore.testing import GraphBuilder, run_in_runtime

KEEP = {"extends": "none"}
INT8 = {"extends": "none", "weights": {"quantize": True}, "activations": {"quantize": True}}
INT16 = INT8 | {"activations": {"bits": 16}}


def op(kind, *constants, **attributes):
    inputs = [item if isinstance(item, str) else tensor(item) for item in constants]
    return lambda net, x: net.op(kind, x, *inputs, **attributes)


def chain(*steps):
    def build(net, x):
        for step in steps:
            x = step(net, x)
        return x

    return build


def conv(channels, kernel, **attributes):
    return lambda net, x: net.conv(x, channels, kernel, **attributes)


def upconv(shape, **attributes):
    channels = shape[1] * attributes.get("group", 1)
    return lambda net, x: net.op("ConvTranspose", x, net.random(*shape), net.random(channels), **attributes)


def beside(kind, other, **attributes):
    return lambda net, x: net.op(kind, x, other(net, x), **attributes)


def random(*shape):
    return lambda net, x: net.constant(net.random(*shape))


def several(kind, count, *inputs, **attributes):
    return lambda net, x: net.graph.add(kind, [x, *(item(net, x) for item in inputs)], count, **attributes).outputs


def recurrent(kind, gates, sides=1, **attributes):
    weights = [random(sides, gates * 12, 8), random(sides, gates * 12, 12), random(sides, gates * 24)]
    state = [lambda net, x: "", random(sides, 2, 12)] * (sides == 2)
    layer = several(kind, 3 if kind == "LSTM" else 2, *weights, *state, hidden_size=12, **attributes)
    return chain(op("Slice", [0], [1], [2]), op("Reshape", [3, 2, 8]), layer)


def resize(scales, mode, coordinates, **attributes):
    return op("Resize", "", [1.0, 1.0, *scales], mode=mode, coordinate_transformation_mode=coordinates, **attributes)


ROWS, MATRIX = op("Reshape", [1, 8, 42]), op("Reshape", [8, 42])
POSITIVE = chain(op("Abs"), op("Add", 0.5))
INTEGERS = chain(op("Mul", 5.0), op("Cast", to=7))
ABOVE = op("Greater", 0.0)


def best(count, axis):
    return lambda net, x: several("TopK", 2, lambda net, x: tensor([count]), axis=axis)(net, x)[1]


def pairs(net, x):
    """For each of 8 channels, the row and the column of its peak, the row counted from the end."""
    peak = chain(ROWS, op("ArgMax", axis=2))(net, x)
    return net.op("Concat", chain(op("Div", 6), op("Sub", 7))(net, peak), op("Mod", 6)(net, peak), axis=2)


#: The input is [1, 8, 7, 6]. These have integer kernels.
INTEGER = {
    "conv same": conv(4, 3),
    "conv strided": conv(4, 3, strides=[2, 2]),
    "conv uneven": conv(4, 2, pads=[1, 0, 0, 3], strides=[1, 3]),
    "conv same lower": lambda net, x: net.op("Conv", x, net.random(4, 8, 2, 2), auto_pad="SAME_LOWER"),
    "conv dilated": conv(4, 3, dilations=[2, 1], bias=False),
    "conv grouped": conv(4, 3, group=2),
    "conv depthwise": conv(16, 3, group=8, dilations=[2, 2]),
    "conv 1d": chain(ROWS, conv(4, 5, strides=[2]), op("Relu")),
    "conv on swapped axes": chain(op("Transpose", perm=[0, 1, 3, 2]), conv(4, 1)),
    "upconv": upconv((8, 3, 2, 2), strides=[2, 2]),
    "upconv same": upconv((8, 3, 4, 4), strides=[2, 2], pads=[1] * 4),
    "upconv cropped": upconv((8, 3, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    "upconv grouped": upconv((8, 3, 3, 2), strides=[1, 2], group=2, dilations=[2, 1], pads=[3, 0, 1, 2]),
    "upconv depthwise": upconv((8, 1, 2, 2), strides=[3, 2], group=8, output_padding=[2, 1]),
    "upconv 1d": chain(ROWS, upconv((8, 3, 3), strides=[2], auto_pad="SAME_LOWER")),
    "gemm on an image": chain(op("Flatten"), lambda net, x: net.op("Gemm", x, net.random(5, 336), transB=1)),
    "linear": chain(lambda net, x: net.linear(x, 5), op("Relu")),
    "matmul": chain(ROWS, beside("MatMul", op("Transpose", perm=[0, 2, 1]))),
    "max pool": op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "max pool ceil": op("MaxPool", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    "average pool": op("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "average pool with pads": op("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "average pool strided": op("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "average pool 1d": chain(ROWS, op("AveragePool", kernel_shape=[4], strides=[4], ceil_mode=1)),
    "global average": op("GlobalAveragePool"),
    "global max": op("GlobalMaxPool"),
    "nearest": resize([2.0, 2.0], "nearest", "asymmetric", nearest_mode="floor"),
    "nearest odd": resize([1.5, 0.5], "nearest", "half_pixel"),
    "bilinear": resize([2.0, 3.0], "linear", "pytorch_half_pixel"),
    "bilinear corners": resize([2.0, 2.0], "linear", "align_corners"),
    "add": beside("Add", conv(8, 1)),
    "sub constant": beside("Sub", random(8, 1, 1)),
    "gate": beside("Mul", chain(op("GlobalAveragePool"), op("Sigmoid"))),
    "div by a number": op("Div", 3.0),
    "max": beside("Max", conv(8, 1)),
    "min by channel": beside("Min", random(8, 1, 1)),
    "relu after a pool": chain(op("MaxPool", kernel_shape=[2, 2]), op("Relu")),
    "relu6": chain(op("Mul", 4.0), op("Clip", 0.0, 6.0)),
    "clip": op("Clip", -0.5, 1.5),
    "clip above zero": op("Clip", 0.5, 1.5),
    "prelu": beside("PRelu", random(8, 1, 1)),
    **{kind: op(kind) for kind in ("LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Abs", "Neg")},
    "exp": chain(op("Mul", 0.2), op("Exp")),
    "softmax": op("Softmax", axis=1),
    "softmax by row": op("Softmax", axis=2),
    "log softmax": op("LogSoftmax", axis=1),
    "sigmoid joined": beside("Concat", op("Sigmoid"), axis=1),
    "mean": op("ReduceMean", [1, -1], keepdims=0),
    "sum": op("ReduceSum", [2]),
    "least": op("ReduceMin", [1], keepdims=0),
    "shuffle": chain(
        op("Reshape", [1, 2, 4, 7, 6]), op("Transpose", perm=[0, 2, 1, 3, 4]), op("Reshape", [1, 8, 7, 6])
    ),
    "slice": op("Slice", [1, -5], [5, 99], [1, 3]),
    "slice with steps": op("Slice", [1, -1], [99, -99], [1, 2], [2, -2]),
    "slice of six axes": chain(op("Reshape", [1, 2, 4, 7, 2, 3]), op("Slice", [1], [3], [2])),
    "split": several("Split", 3, axis=1, num_outputs=3),
    "gather one": op("Gather", -2, axis=2),
    "gather": op("Gather", [[1, -1], [0, 3]], axis=1),
    "gather elements": op("GatherElements", [[[[1, -1], [0, 3]]] * 3], axis=2),
    "gather nd": op("GatherND", [[0, 1], [0, -3]]),
    "pad": op("Pad", [0, 1, 2, -1, 0, 0, 1, 1]),
    "pad reflect": op("Pad", [0, 0, 2, 1, 0, 0, 1, 1], mode="reflect"),
    "pad edge": op("Pad", [0, 0, 2, 1, 0, 0, 1, 1], mode="edge"),
    "tile": op("Tile", [1, 2, 1, 3]),
    "expand": chain(op("GlobalAveragePool"), op("Expand", [2, 1, 3, 1])),
    "depth to space": op("DepthToSpace", blocksize=2),
    "pixel shuffle": op("DepthToSpace", blocksize=2, mode="CRD"),
    "space to depth": chain(op("Slice", [1], [7], [2]), op("SpaceToDepth", blocksize=2)),
}
FLOAT = {
    **{kind: op(kind) for kind in ("Erf", "Softplus", "Mish", "Selu", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign")},
    **{kind: chain(POSITIVE, op(kind)) for kind in ("Sqrt", "Log", "Reciprocal")},
    **{kind: op(kind, [1, 2]) for kind in ("ReduceL1", "ReduceL2", "ReduceSumSquare")},
    **{kind: beside(kind, conv(8, 1)) for kind in ("Less", "LessOrEqual", "GreaterOrEqual")},
    **{kind: lambda net, x, k=kind: net.op(k, ABOVE(net, x), op("Less", 1.0)(net, x)) for kind in ("And", "Or", "Xor")},
    "not": chain(ABOVE, op("Not")),
    "elu": op("Elu", alpha=0.5),
    "tanh gelu": op("Gelu", approximate="tanh"),
    "rsqrt": chain(POSITIVE, op("Sqrt"), op("Reciprocal")),
    "div": beside("Div", POSITIVE),
    "cube": op("Pow", 3.0),
    "pow": chain(POSITIVE, op("Pow", 1.7)),
    "where": lambda net, x: net.op("Where", ABOVE(net, x), x, tensor(-2.0)),
    "nan": chain(op("Log"), op("IsNaN")),
    "integers": chain(
        INTEGERS, op("Mul", 3), op("Sub", 1), op("Div", 2), op("Mod", 5), op("Clip", 1, 3), op("Equal", 2)
    ),
    "table": lambda net, x: net.op("Gather", net.random(9, 16), chain(INTEGERS, op("Clip", -9, 8))(net, x)),
    "gather the best": beside("Gather", op("ArgMax", axis=1, keepdims=0), axis=1),
    "gather elements by rank": beside("GatherElements", chain(best(3, 2), op("Sub", 4)), axis=2),
    "gather fewer elements": beside("GatherElements", chain(best(2, 1), op("Slice", [1], [4], [3])), axis=1),
    "gather anchors": lambda net, x: net.op("GatherElements", net.random(1, 8, 7, 6), best(2, 3)(net, x), axis=-1),
    "gather peaks": beside("GatherND", pairs, batch_dims=2),
    "gather rows": lambda net, x: net.op("GatherND", op("Reshape", [8, 7, 6])(net, x), pairs(net, x)),
    "one hot": chain(op("ArgMax", axis=1, keepdims=0), op("OneHot", 8, [-1.0, 2.0], axis=1)),
    "scatter": lambda net, x: net.op("ScatterND", x, tensor([[0, 2]]), op("Gather", 1, axis=1)(net, x)),
    "pad with a value": op("Pad", [0, 0, 1, 1, 0, 0, 1, 1], 7.0),
    "argmax": op("ArgMax", axis=1, keepdims=0),
    "argmin": op("ArgMin", axis=2),
    "top k": several("TopK", 2, lambda net, x: tensor([3]), axis=2),
    "bottom k": several("TopK", 2, lambda net, x: tensor([3]), axis=1, largest=0),
    "last argmax": chain(op("Round"), op("ArgMax", axis=1, select_last_index=1)),
    "cumsum": op("CumSum", 1, reverse=1),
    "product": op("ReduceProd", [3]),
    "batchnorm": chain(op("Tanh"), lambda net, x: net.batchnorm(x)),
    "layernorm": several("LayerNormalization", 1, random(7, 6), random(7, 6), axis=2),
    "instancenorm": several("InstanceNormalization", 1, random(8), random(8)),
    "groupnorm": several("GroupNormalization", 1, random(8), random(8), num_groups=2),
    "rmsnorm": several("RMSNormalization", 1, random(6)),
    "odd gemm": chain(MATRIX, several("Gemm", 1, random(8, 13), random(42, 1), transA=1, alpha=0.5, beta=2.0)),
    "weight on the left": lambda net, x: net.op("MatMul", net.random(40, 7), x),
    "stack of weights": beside("MatMul", random(8, 6, 5)),
    "times a vector": beside("MatMul", random(6)),
    "lstm": recurrent("LSTM", 4),
    "lstm both ways": recurrent("LSTM", 4, 2, direction="bidirectional"),
    "gru": recurrent("GRU", 3, direction="reverse"),
    "gru as in torch": recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    "rnn": recurrent("RNN", 1),
}
WITH_WEIGHTS = [
    *("conv same", "conv grouped", "conv depthwise", "upconv", "upconv grouped", "gemm on an image", "linear"),
    *("table", "odd gemm", "weight on the left", "stack of weights", "lstm both ways", "gru as in torch"),
]


def model(name):
    net = GraphBuilder(opset=23)
    outputs = (INTEGER | FLOAT)[name](net, net.conv(net.input(1, 3, 7, 6), 8, 1, name="first"))
    return net.build(*[outputs] if isinstance(outputs, str) else outputs), net.samples(3)


@pytest.mark.parametrize("name", INTEGER | FLOAT)
def test_in_float_it_equals_onnx_runtime(write, name):
    pytest.importorskip("onnxruntime", minversion="1.23")  # for opset 23
    graph, feeds = model(name)
    file = write(graph, None, KEEP)
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
        assert file.agreement(lambda feed: run_in_runtime(graph, feed), feeds[:1], resolver) > 80


@pytest.mark.parametrize("name", INTEGER)
def test_in_int8_it_has_no_float_and_runs_as_simulated(write, name):
    graph, feeds = model(name)
    file = write(graph, feeds, INT8, "integer_io")
    assert not [item["name"] for item in file.tensors.values() if item["dtype"].__name__ == "float32"]
    assert file.result.report["outputs"][0]["sqnr_db"] > 15
    least = 27 if name == "average pool strided" else 33  # its edges are rescaled, and so rounded twice
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
        assert file.agreement(file.result.run, feeds, resolver) > least


@pytest.mark.parametrize("name", INTEGER)
def test_in_int16_it_runs_as_simulated(write, name):
    graph, feeds = model(name)
    file = write(graph, feeds, INT16, "integer_io")
    assert file.agreement(file.result.run, feeds) > (40 if "bilinear" in name else 50)  # its weights have 10 bits


@pytest.mark.parametrize(
    ("recipe", "least"),
    [
        (KEEP | {"weights": {"bits": 8}}, 80),
        (KEEP | {"weights": {"bits": 4}}, 80),
        (INT8 | {"weights": {"bits": 4}}, 30),
        (INT8 | {"weights": {"bits": 4}, "activations": {"bits": 16}}, 50),
        (INT8 | {"weights": {"granularity": "tensor"}}, 30),
        (INT8 | {"weights": {"bits": 8}, "activations": {"dynamic": True}}, 25),
        (INT8 | {"weights": {"bits": 4}, "activations": {"dynamic": True}}, 25),
    ],
    ids=["w8", "w4", "w4a8", "w4a16", "per tensor", "dynamic", "dynamic w4"],
)
@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_its_weights_are_codes_that_run_as_simulated(write, name, recipe, least):
    graph, feeds = model(name)
    file = write(graph, feeds, recipe, keep_float=["first"], passes=["bias-correction"])
    assert file.result.report["layers"][-1]["weights"].startswith("int")
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert file.agreement(file.result.run, feeds, resolver) > least
