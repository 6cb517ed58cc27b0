import onnx
import pytest
import torch
from onnx import parser

from qcore.errors import InputError
from qcore.graph.operation import ValueType
from qcore.graph.reading import from_onnx
from qcore.graph.writing import to_onnx
from qcore.onnx.opset import convert_opset, upwards
from qcore.testing import GraphBuilder, run_in_runtime

X = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def floats(name, *values):
    return f"{name} = Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>() "


def ints(name, *values):
    return floats(name, *values).replace("float[", "int64[")


def read(opset, body):
    text = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]> g (float[n, 4, 5, 6] x) => (y) {{{body}}}'
    return from_onnx(parser.parse_model(text))


def check(graph, version):
    expected = run_in_runtime(graph, {"x": X}, optimize=False)["y"]
    graph.outputs["y"] = ValueType(expected.dtype, (None,) * expected.ndim)
    before = str(graph)
    converted = convert_opset(graph, version)
    assert (converted.opset, str(graph)) == (version, before)
    assert all(operation.name in converted for operation in graph.walk())
    onnx.checker.check_model(to_onnx(converted))
    torch.testing.assert_close(run_in_runtime(converted, {"x": X}, optimize=False)["y"], expected)


SCALES = [(1, 1, 2, 3), (1, 1, 1.7, 2.5), (1, 1, 0.6, 0.7), (1, 1, 0.7, 1.7)]
OLD = [
    (7, 'y = Upsample<mode = "nearest", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
    (9, floats("s", 1, 1, 2, 1.5) + 'y = Upsample<mode = "linear">(x, s)'),
    *((10, floats("s", *s) + f'y = Resize<mode = "{m}">(x, s)') for s in SCALES for m in ("nearest", "linear")),
    (10, floats("t", 1, 1, 0.7, 1.7) + "s = Abs(t) y = Resize(x, s)"),
    (11, floats("r") + ints("z", 2, 4, 7, 9) + 'y = Resize<mode = "cubic">(x, r, r, z)'),
    (7, floats("v", 1, 2, 3, 4) + "y = BatchNormalization<spatial = 1>(x, v, v, v, v)"),
    (7, "m = ReduceMax<axes = [0], keepdims = 0>(x) v = Abs(m) y = BatchNormalization<spatial = 0>(x, m, m, m, v)"),
    (7, "y = ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0, 4.0]>(x)"),
    (7, "y, mask = Dropout<ratio = 0.3>(x)"),
    (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
    (9, "y, i = TopK<k = 2>(x)"),
    (9, "y = Clip<max = 0.5>(x)"),
    (9, "d = Cast<to = 11>(x) y = Pad<pads = [0, 0, 1, 2, 0, 0, -1, 0], value = 1.5>(d)"),
    (9, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 1, 0], mode = "reflect">(x)'),
    (9, "i = ArgMax<axis = 1>(x) u = ReduceMin<axes = [1]>(x) y = Scatter<axis = 1>(x, i, u)"),
    (9, "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)"),
    (9, "a, y = Split<axis = 1>(x)"),
    (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
    (9, "u = Unsqueeze<axes = [0, 5]>(x) s = Squeeze<axes = [0]>(u) y = ReduceSum<axes = [1]>(s)"),
    (11, "y = ReduceMean<axes = [-1, 1], keepdims = 0>(x)"),
    *((11, f"y = {op}{axis}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis = 3>")),
    (11, "g = com.microsoft.Gelu(x) y = Softmax<axis = -2>(g)"),
    (
        11,
        "c = Constant<value = bool {1}>() y = If(c) <then_branch = a () => (float[] t) { t = Softmax(x) },"
        "else_branch = b () => (float[] e) { e = ReduceSum<axes = [1]>(x) }>",
    ),
    (
        11,
        'k = Constant<value = int64 {2}>() y = Loop(k, "", x) <body = b (int64 i, bool c, float[] v)'
        "=> (bool d, float[] w) { d = Identity(c) w = Softmax<axis = 2>(v) }>",
    ),
    (10, "r = Constant<value = float[1, 4] {0.5, 0.5, 3, 3}>()" + ints("b", 0) + "y = RoiAlign(x, r, b)"),
    (16, ints("s", 2, 6, 10, 2) + 'g = Reshape(x, s) y = GridSample<mode = "bicubic">(x, g)'),
    (17, ints("a", -1) + "u = Unsqueeze(x, a) y = DFT(u)"),
]


@pytest.mark.parametrize("version", [13, 21])
@pytest.mark.parametrize(("opset", "body"), OLD)
def test_a_newer_opset_computes_the_same(opset, body, version):
    check(read(opset, body), max(opset, version))


@pytest.mark.parametrize("source", ["x", "com.microsoft.Gelu"])
def test_group_normalization_gets_a_scale_for_each_channel(source):
    first = "t = Identity(x) " if source == "x" else f"t = {source}(x) "
    graph = read(18, first + floats("s", 2, 3) + "y = GroupNormalization<num_groups = 2>(t, s, s)")
    t, each = (X if source == "x" else torch.nn.functional.gelu(X)), torch.tensor([2.0, 2, 3, 3])
    found = run_in_runtime(convert_opset(graph, 21), {"x": X})["y"]
    torch.testing.assert_close(found, torch.nn.functional.group_norm(t, 2, each, each), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("version", [9, 11, 13])
@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 1>(x)",
        "y = HardSwish(x)",
        "y = Mish(x)",
        "y = Shape<start = 1, end = -1>(x)",
        floats("s", 1, 2, 3, 4, 5, 6) + "y = LayerNormalization(x, s, s)",
        "a, y = Split<axis = 2, num_outputs = 2>(x)",
        ints("a", -1) + "u = Unsqueeze(x, a) s = Squeeze(u, a) m = ReduceMax(s, a) y = ReduceSum(m, a)",
        ints("p", 0, 0, 1, 1, 0, 0, 1, 1) + "y = Pad(x, p)",
        ints("a", 1) + ints("b", 3) + "y = Slice(x, a, b, a)",
        "top = Constant<value_float = 0.5>() y = Clip(x, , top)",
        floats("s", 1, 1, 2, 2) + 'y = Resize<coordinate_transformation_mode = "asymmetric", mode = "linear">(x, , s)',
        "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1], ceil_mode = 0>(x)",
        "y = Gelu(x)",
        'y = Gelu<approximate = "tanh">(x)',
    ],
)
def test_an_older_opset_computes_the_same(body, version):
    check(read(21, body), version)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Trilu(x)", "Trilu.*newer"),
        ("a = Shape(x) y = ReduceMax(x, a)", "ReduceMax.*constant"),
        ("i = Cast<to = 3>(x) y = Relu(i)", "Relu.*int8"),
        ("y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", "AveragePool.*dilations"),
    ],
)
def test_what_has_no_older_form_is_named(body, message):
    with pytest.raises(InputError, match=message):
        convert_opset(read(21, body), 13)


def test_everything_that_a_config_or_a_file_depends_on_is_kept():
    net = GraphBuilder(opset=11)
    graph = net.build(net.conv(net.input("batch", 3, 4, 4), 4, name="stem"))
    graph.metadata["key"], graph.sources = 1, ("m.onnx",)
    graph.envelope = onnx.ModelProto(producer_name="me").SerializeToString()
    converted = convert_opset(graph, 21)
    for field in ("inputs", "outputs", "metadata", "sources", "envelope"):
        assert getattr(converted, field) == getattr(graph, field)
    assert converted.constant(converted["stem"], 1) is graph.constant(graph["stem"], 1)


def test_every_operator_that_lost_an_attribute_has_an_adapter():
    for schema in onnx.defs.get_all_schemas_with_history():
        version = schema.since_version
        if schema.domain or version <= 7 or not onnx.defs.has(schema.name, version - 1):
            continue
        if onnx.defs.get_schema(schema.name, version - 1).attributes.keys() - schema.attributes.keys():
            assert schema.name in upwards.ADAPTERS.get(version, {}), (schema.name, version)
