import cProfile
import pstats

import onnx
import onnxruntime
import pytest
import torch

from qcore.graph.writing import to_onnx
from qcore.testing import GraphBuilder, run_pass


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


IMAGE, ROWS = "float[n, 4, 6, 6] x", "float[n, 4] x"
CONSTANTS = {
    **{name: [value] for name, value in {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "i4": 4, "end": 2**63 - 1}.items()},
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "first": 0, "second": 1},
    **{"k": random(4, 4, 3, 3), "w": random(4, 4), "v": random(4), "per_channel": random(4, 1, 1)},
}
PAD, SHUFFLE = {"p": [0, 0, 1, 2, 0, 0, 0, 1]}, "r = Reshape(x, s) t = Transpose<perm = [0, 2, 1, 3, 4]>(r) "
ATTENTION = """t = Transpose<perm = [0, 1, 3, 2]>(x) s = MatMul(x, t) c = Less(x, three) m = Where(c, low, zero)
    a = Add(s, m) p = Softmax(a) bad = IsNaN(p) y = Where(bad, zero, p)"""
GELU = """a = Mul(c, x) b = Mul(x, a) d = Mul(x, b) e = Add(x, d) f = Mul(r, e) g = Tanh(f) h = Add(one, g)
    i = Mul(half, h) y = Mul(x, i)"""
HARD_SWISH = "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, {})"

CASES = [
    # Idle operations
    (IMAGE, "a = Identity(x) b = Dropout(a) c = Cast<to = 1>(b) d = Pad(c, p) y = Neg(d)", {"p": [0] * 8}, "Neg"),
    (IMAGE, "a = Slice(x, i0, end) b = Mul(a, one) c = Concat<axis = 0>(b) y = Neg(c)", {}, "Neg"),
    (IMAGE, "y = Slice(x, i0, i2)", {}, "Slice"),
    (IMAGE, "y = Slice(x, last, start, i1, last)", {"last": [-1], "start": [-99]}, "Slice"),
    (IMAGE, "a = Cast<to = 11>(x) b = Cast<to = 1>(a) y = Neg(b)", {}, "Neg"),
    (IMAGE, "a = Cast<to = 6>(x) y = Cast<to = 1>(a)", {}, "Cast Cast"),
    (ROWS, "y = Add(x, z)", {"z": torch.zeros(2, 1, 4)}, "Add"),
    (ROWS, "y = Sub(zero, x)", {}, "Sub"),
    (ROWS, "s = Shape(x) e = Expand(v, s) y = Mul(x, e)", {}, "Mul"),
    (IMAGE, ATTENTION, {"low": -1e30}, "Transpose MatMul Less Where Add Softmax"),
    (IMAGE, ATTENTION, {"low": -torch.inf}, "Transpose MatMul Less Where Add Softmax IsNaN Where"),
    (
        "float[3, n, 4] x",
        "b = Shape<start = 1, end = 2>(x) s = Concat<axis = 0>(i1, b, i2) h = ConstantOfShape(s)"
        "y = GRU<hidden_size = 2>(x, a, r, , , h)",
        {"a": random(1, 6, 4), "r": random(1, 6, 2)},
        "GRU",
    ),
    # Duplicates
    (ROWS, "a = Add(x, half) b = Add(x, same) y = Mul(a, b)", {"same": 0.5}, "Add Mul"),
    (ROWS, "a = Softmax<axis = 0>(x) b = Softmax<axis = 1>(x) y = Mul(a, b)", {}, "Softmax Softmax Mul"),
    (ROWS, "a = MatMul(x, w) b = MatMul(x, w) y = Mul(a, b)", {}, "MatMul MatMul Mul"),
    # Reshapes and transposes
    (IMAGE, "a = Transpose<perm = [0, 2, 3, 1]>(x) b = Transpose<perm = [0, 3, 1, 2]>(a) y = Neg(b)", {}, "Neg"),
    (ROWS, "a = Unsqueeze(x, i1) b = Transpose<perm = [0, 2, 1]>(a) y = Unsqueeze(b, i3)", {}, "Reshape"),
    ("float[a, b] x", "t = Unsqueeze(x, i0) y = Unsqueeze(t, i0)", {}, "Unsqueeze"),
    ("float[a, b, 4] x", "s = Shape<end = 2>(x) t = Concat<axis = 0>(s, i2, i2) y = Reshape(x, t)", {}, "Reshape"),
    ("float[a, b] x", "s = Shape(x) t = Gather(s, swap) y = Reshape(x, t)", {"swap": [1, 0]}, "Shape Gather Reshape"),
    (
        IMAGE,
        "a = Reshape(x, s) b = Transpose<perm = [0, 2, 1]>(a) y = Reshape(b, t)",
        {"s": [-1, 6, 6], "t": [-1, 4, 6, 6]},
        "Transpose",
    ),
    (IMAGE, SHUFFLE + "y = Gather<axis = 1>(t, second)", {"s": [0, 2, 2, 6, 6]}, "Slice"),
    # Slices and joins
    (IMAGE, "a = Slice(x, i1, i4, i1) y = Slice(a, i1, end, i1)", {}, "Slice"),
    (IMAGE, "m = Neg(x) c = Concat<axis = 1>(x, m) y = Slice(c, i4, end, i1)", {}, "Neg"),
    (IMAGE, "m = Neg(x) c = Concat<axis = 1>(x, m) y = Slice(c, i3, end, i1)", {}, "Neg Concat Slice"),
    (IMAGE, "a = Concat<axis = -1>(x, x) y = Concat<axis = 3>(a, x)", {}, "Concat"),
    (IMAGE, "a = Concat<axis = 1>(x, x) y = Concat<axis = 2>(a, a)", {}, "Concat Concat"),
    ("float[4, 3] x, float[2, 3] u", "y = ScatterND(x, i, u)", {"i": [[1], [2]]}, "Slice Slice Concat"),
    ("float[4, 3] x, float[2, 3] u", "y = ScatterND(x, i, u)", {"i": [[2], [1]]}, "ScatterND"),
    ("float[2, 3] x, float[2] u", "y = ScatterND(x, i, u)", {"i": [[0, 2], [1, 2]]}, "Reshape Slice Concat"),
    ("float[2, 3] x, float[2] u", "y = ScatterND(x, i, u)", {"i": [[0, 1], [1, 2]]}, "ScatterND"),
    # Layers
    (IMAGE, "a = Pad(x, p) y = Conv<pads = [1, 0, 0, 1]>(a, k)", PAD, "Conv"),
    (IMAGE, "a = Pad(x, q, , axes) y = Conv(a, k)", {"q": [1, 2], "axes": [-1]}, "Conv"),
    (IMAGE, "a = Pad(x, p, one) y = Conv(a, k)", PAD, "Pad Conv"),
    (IMAGE, 'a = Pad<mode = "edge">(x, p) y = Conv(a, k)', PAD, "Pad Conv"),
    (IMAGE, 'a = Pad(x, p) y = Conv<auto_pad = "SAME_UPPER">(a, k)', PAD, "Pad Conv"),
    (IMAGE, "a = Conv(x, k) b = Sub(per_channel, a) c = Div(b, three) y = Mul(c, per_channel)", {}, "Conv"),
    (IMAGE, "a = ConvTranspose(x, k) b = Sub(a, per_channel) y = Neg(b)", {}, "ConvTranspose"),
    (IMAGE, "a = Conv(x, k) y = Add(a, v)", {}, "Conv Add"),
    (IMAGE, "a = Conv(x, k) y = Div(three, a)", {}, "Conv Div"),
    (IMAGE, "a = Conv(x, k) b = Conv(x, k) c = Neg(a) y = Max(b, c)", {}, "Conv Conv Neg Max"),
    (ROWS, "a = MatMul(x, w) b = Add(v, a) y = Mul(b, v)", {}, "Gemm"),
    (
        "float[n, 3, 4] x",
        "a = MatMul(x, w) b = Add(a, v) t = Transpose(b) y = Mul(t, half)",
        {},
        "MatMul Add Transpose",
    ),
    (IMAGE, "a = Conv(x, k) y = ReduceMean<keepdims = 0>(a, s)", {"s": [-1, 2]}, "Conv GlobalAveragePool Flatten"),
    (IMAGE, "a = Conv(x, k) m = ReduceMean(a, s) y = Sub(a, m)", {"s": [2, 3]}, "Conv ReduceMean Sub"),
    (
        "int32[n, 9, 1] x",
        "e = Equal(x, ids) c = Cast<to = 1>(e) y = MatMul(c, w)",
        {"ids": torch.arange(4, dtype=torch.int32)},
        "Squeeze Clip Gather",
    ),
    # Activations
    (ROWS, "y = Clip(x, zero)", {}, "Relu"),
    (ROWS, "y = Clip(x, zero, six)", {}, "Clip"),
    (ROWS, HARD_SWISH.format("six"), {}, "HardSigmoid Mul"),
    (ROWS, HARD_SWISH.format("three"), {}, "Add Clip Mul Div"),
    (ROWS, GELU, {"c": 0.044715, "r": 0.7978846}, "Pow Mul Add Mul Tanh Add Mul Mul"),
]


@pytest.mark.parametrize(("inputs", "body", "constants", "left"), CASES, ids=[case[1] for case in CASES])
def test_a_rewrite_applies_only_where_it_keeps_the_function(parse, prepare, inputs, body, constants, left):
    assert prepare(parse(inputs, body, **CONSTANTS | constants), "clean-up").kinds == left


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (GELU, "FastGelu"),
        ("a = Div(x, root) e = Erf(a) b = Add(e, one) h = Mul(half, b) y = Mul(x, h)", "Gelu"),
        ("a = Div(x, root) e = Erf(a) b = Add(e, one) h = Mul(x, b) y = Mul(h, half)", "Gelu"),
    ],
)
def test_the_runtime_fuses_gelu_however_it_was_spelt(parse, prepare, tmp_path, body, fused):
    constants = {"c": 0.044715, "r": 0.7978846, "root": 2**0.5, "one": 1.0, "half": 0.5}
    graph = prepare(parse(ROWS, body + " z = Neg(y)", outputs="z", **constants)).graph
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(to_onnx(graph).SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node] == [fused, "Neg"]


def test_a_gemm_ends_with_no_factors_and_a_vector_bias(parse, prepare):
    graph = parse(ROWS, "y = Gemm<alpha = 2.0, beta = 3.0>(x, w, c)", w=random(4, 4), c=[[1.0]])
    graph = prepare(graph).graph
    assert (graph["Gemm"].attributes, graph.constant(graph["Gemm"], 2).shape) == ({}, (4,))


def test_average_pool_loses_dilations_of_one(parse, prepare):
    graph = parse(IMAGE, "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)", opset=19)
    graph = prepare(graph).graph
    assert "dilations" not in graph["AveragePool"].attributes


def test_a_reshape_of_an_empty_past_still_runs(parse, prepare):
    body = "s = Shape(x) a = Gather(s, i0) b = Gather(s, i1) c = Mul(b, i4) t = Concat<axis = 0>(a, c)"
    prepare(parse("float[a, b, 4] x", body + "y = Reshape<allowzero = 1>(x, t)", **CONSTANTS), sizes=(0, 3))


def test_rewrites_reach_into_loops(parse, prepare):
    body = """y = Loop(count, , x) <body = b (int64 i, bool c, float[n, 4, 6, 6] state) => (bool d, float[] next) {
        d = Identity(c) a = Conv<pads = [1, 1, 1, 1]>(state, k) b = Mul(a, per_channel)
        e = BatchNormalization(b, v, v, v, positive) t = Tanh(e) next = Identity(t) }>"""
    graph = parse(IMAGE, body, count=2, positive=torch.ones(4), **CONSTANTS)
    assert prepare(graph, tolerance=1e-3).kinds == "Loop Identity Conv Tanh"


def test_work_grows_linearly_with_the_graph():
    def calls(blocks):
        net = GraphBuilder()
        x = hub = net.input("n", 2, 4, 4)
        weight, ones = net.constant(net.random(2, 2, 1, 1)), net.constant(torch.ones(2))
        for _ in range(blocks):
            x = net.op("BatchNormalization", net.op("Conv", net.op("Identity", x), weight), *[ones] * 4)
            x = net.op("Transpose", net.op("Reshape", x, net.op("Shape", hub)), perm=[0, 1, 3, 2])
            x = net.op("Mul", net.op("Add", x, net.op("Neg", hub)), torch.tensor(0.5))
        graph, profile = net.build(x), cProfile.Profile()
        for name in ("widen-float16", "fold-constants", "clean-up", "fold-batchnorm"):
            graph = profile.runcall(run_pass, graph, name).graph
        counts = pstats.Stats(profile).stats
        return sum(count for (file, _, _), (count, *_) in counts.items() if "graph" in file or "passes" in file)

    assert calls(120) < 4.3 * calls(30)
