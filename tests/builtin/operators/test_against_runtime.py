"""What the node tests leave out, against ONNX Runtime: old opsets, integers, and mixes of attributes."""

import itertools
import random

import pytest
import torch

import qcore
from qcore.builtin.onnxruntime.fallback import Fallback
from qcore.builtin.operators import layers
from qcore.graph.operation import ValueType
from qcore.testing import GraphBuilder, run_in_runtime


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    def refuse(self, values):
        raise AssertionError("it was handed to the fallback")

    monkeypatch.setattr(Fallback, "__call__", refuse)


def single(type, opset, inputs, outputs=1, **attributes):
    """A graph of one operation, and its feed. A tuple is a random input's shape; None omits an input."""
    net, feed, names = GraphBuilder(opset=opset), {}, []
    for item in inputs:
        if item is None:
            names.append("")
        else:
            value = net.random(*item) if isinstance(item, tuple) else torch.as_tensor(item)
            names.append(net.input(*([None] * value.ndim if value.ndim > 1 else value.shape), dtype=value.dtype))
            feed[names[-1]] = value
    for name in net.graph.add(type, names, outputs, **attributes).outputs:
        net.graph.outputs[name] = ValueType()
    return net.graph, feed


def check(type, opset, inputs, outputs=1, **attributes):
    graph, feed = single(type, opset, inputs, outputs, **attributes)
    expected = run_in_runtime(graph, feed, optimize=False)
    found = qcore.Executor(graph).run(feed)
    exact = not any(value.is_floating_point() for value in expected.values())
    tolerance = 0 if exact else 1e-4
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, msg=lambda why: f"{inputs} {attributes}: {why}"
    )


IMAGE = (2, 4, 5, 6)
SIGNED = [-7, 7, -7, 7], [2, 2, -2, -2]
FORMS = [
    ("BatchNormalization", 7, [(2, 3, 4), (3, 4), (3, 4), (3, 4), torch.ones(3, 4)], {"spatial": 0}),
    ("BatchNormalization", 9, [(5, 2), (2,), (2,), (2,), [0.5, 2.0]], {}),
    ("Cast", 9, [[-1.7, -0.2, 0.0, 2.9]], {"to": 7}),
    ("Cast", 9, [[-1.7, -0.2, 0.0, 2.9]], {"to": 9}),
    ("Clip", 7, [IMAGE], {"min": -0.5, "max": 0.25}),
    ("Clip", 7, [IMAGE], {"max": 0.25}),
    ("Clip", 13, [[2**60 + 1, 3], None, 2**60 - 1], {}),
    ("Concat", 11, [torch.ones(1, 0, 3), (2, 4, 3)], {"axis": 1}),
    ("ConstantOfShape", 9, [torch.zeros(0, dtype=torch.int64)], {"value": torch.tensor([3])}),
    ("Div", 7, SIGNED, {}),
    ("Dropout", 7, [IMAGE], {"ratio": 0.3}),
    ("Expand", 8, [(3, 1, 1), [1, 4]], {}),
    ("Expand", 8, [(1, 3), [0, 1]], {}),
    ("Flatten", 9, [IMAGE], {"axis": 4}),
    ("Gather", 7, [IMAGE, -1], {"axis": 2}),
    ("Gather", 13, [IMAGE, torch.tensor([[0, -2], [1, 1]], dtype=torch.int32)], {"axis": -1}),
    ("GatherND", 12, [IMAGE, [[[-1, 2], [0, 1]], [[3, -5], [2, 2]]]], {"batch_dims": 1}),
    ("Gemm", 7, [(3, 2), (4, 3), (4,)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("InstanceNormalization", 7, [(2, 3, 7), (3,), (3,)], {}),
    ("LayerNormalization", 17, [IMAGE, (6,), (5, 6)], {"axis": 2}),
    ("LogSoftmax", 11, [IMAGE], {"axis": -2}),
    ("LpNormalization", 7, [[[0.0, 0.0], [3.0, -4.0]]], {"p": 1}),
    ("LRN", 7, [IMAGE], {"size": 3, "alpha": 0.5}),
    ("Mod", 10, SIGNED, {}),
    ("Mod", 10, SIGNED, {"fmod": 1}),
    ("OneHot", 11, [[[0, -1], [5, 2]], [3], [0.5, 2.0]], {"axis": 0}),
    ("Pad", 7, [IMAGE], {"pads": [0, 1, 2, -1, 0, 0, 1, 2], "value": 1.5}),
    ("Pad", 7, [IMAGE], {"pads": [0, 0, 2, -1, 0, 0, 1, 2], "mode": "reflect"}),
    ("Pad", 11, [IMAGE, [1, 0, -2, 1, 0, 2, 1, 2]], {"mode": "edge"}),
    ("Pad", 13, [[1, 2], [1, 1], 2**60 + 1], {}),
    ("Pow", 13, [[2, 3, 10], 0.5], {}),
    ("Pow", 13, [[3, -2], [30, 3]], {}),
    ("PRelu", 7, [IMAGE, (4, 1, 1)], {}),
    ("Range", 11, [0.0, 1.0, 0.1], {}),
    ("Range", 11, [0.0, 0.3, 0.1], {}),
    ("Range", 11, [5, 0, 1], {}),
    ("ReduceL2", 11, [IMAGE], {"axes": [-1, 1], "keepdims": 0}),
    ("ReduceMax", 7, [IMAGE], {}),
    ("ReduceMean", 13, [torch.tensor([[-3, -4], [3, 4]], dtype=torch.int32)], {"axes": [1]}),
    ("ReduceProd", 11, [torch.tensor([2, 3, 4], dtype=torch.int32)], {"keepdims": 0}),
    ("ReduceSum", 11, [IMAGE], {"axes": [0, 2]}),
    ("Resize", 10, [IMAGE, [1.0, 1.0, 0.7, 1.7]], {}),
    ("Resize", 10, [IMAGE, [1.0, 1.0, 2.0, 2.0]], {"mode": "linear"}),
    ("Resize", 11, [IMAGE, torch.ones(0), torch.ones(0), [2, 4, 7, 3]], {"mode": "linear"}),
    ("Resize", 13, [(2, 3, 5), None, [1.0, 1.0, 2.5]], {"mode": "linear"}),
    ("Scatter", 9, [(3, 2), [[2, 0]], (1, 2)], {}),
    ("ScatterND", 11, [(3, 2), [[-1], [0]], (2, 2)], {}),
    ("Slice", 9, [IMAGE], {"starts": [1, -3], "ends": [2**63 - 1, -1], "axes": [1, 3]}),
    ("Slice", 10, [IMAGE, [-1], [-(2**63)], [3], [-2]], {}),
    ("Slice", 13, [IMAGE, [3], [2**63 - 1], [-1], [-1]], {}),
    ("Slice", 13, [IMAGE, [-99], [-(2**63)], [-1], [-1]], {}),
    ("Softmax", 7, [IMAGE], {}),
    ("Softmax", 11, [IMAGE], {"axis": 2}),
    ("Split", 7, [IMAGE], {"outputs": 2, "axis": 2, "split": [1, 4]}),
    ("Split", 11, [IMAGE], {"outputs": 3, "axis": -1}),
    ("Squeeze", 7, [(1, 3, 1)], {}),
    ("Squeeze", 11, [(1, 3, 1)], {"axes": [-1]}),
    ("TopK", 9, [[[1.0, 2.0, 2.0, 1.0, 2.0]]], {"outputs": 2, "k": 4}),
    ("Unsqueeze", 11, [(2, 3)], {"axes": [-1, 0]}),
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 3.0]}),
    ("Upsample", 9, [IMAGE, [1.0, 1.0, 1.5, 2.0]], {"mode": "linear"}),
]


@pytest.mark.parametrize(("type", "opset", "inputs", "attributes"), FORMS, ids=[f"{f[0]}-{f[1]}" for f in FORMS])
def test_form_agrees_with_the_runtime(type, opset, inputs, attributes):
    if type == "LayerNormalization":
        pytest.importorskip("onnxruntime", minversion="1.24")  # older ones want a scale and a bias of one shape
    check(type, opset, inputs, **attributes)


def windows(count=120):
    """Seeded spatial sizes and window attributes."""
    rng = random.Random(0)
    for _ in range(count):
        axes = range(rng.randint(1, 3))
        kernel = [rng.randint(1, 4) for _ in axes]
        attributes = {"kernel_shape": kernel, "strides": [rng.randint(1, 3) for _ in axes]}
        auto_pad = rng.choice(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
        if auto_pad == "NOTSET":
            before, after = ([rng.randrange(size) for size in kernel] for _ in range(2))
            attributes["pads"] = before + rng.choice([before, after])
        if not auto_pad.startswith("SAME") and rng.random() < 0.5:  # the runtime has no dilated SAME
            attributes["dilations"] = [rng.randint(1, 2) for _ in axes]
        yield rng, [rng.randint(7, 10) for _ in axes], attributes | {"auto_pad": auto_pad}


def test_convolutions_agree_with_the_runtime():
    for rng, size, attributes in windows():
        group = rng.choice([1, 2, 4])
        check(
            "Conv", 11, [(2, 4, *size), (4, 4 // group, *attributes["kernel_shape"]), (4,)], group=group, **attributes
        )


def test_transposed_convolutions_agree_with_the_runtime():
    for rng, size, attributes in windows():
        if rng.random() < 0.5:
            attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
        elif rng.random() < 0.5:
            attributes["output_shape"] = [
                n * s - rng.randrange(s) for n, s in zip(size, attributes["strides"], strict=True)
            ]
        check("ConvTranspose", 11, [(2, 4, *size), (4, 3, *attributes["kernel_shape"]), (6,)], group=2, **attributes)


@pytest.mark.parametrize(
    ("type", "options"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_pools_agree_with_the_runtime(type, options):
    if options:
        pytest.importorskip("onnxruntime", minversion="1.26")  # older ones miscount the padding under ceil_mode
    for rng, size, attributes in windows():
        if attributes["auto_pad"].startswith("SAME"):  # gaps between windows make the runtime's padding negative
            attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
        check(type, 19, [(2, 3, *size)], ceil_mode=rng.randint(0, 1), **attributes, **options)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize_agrees_with_the_runtime(coordinates):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": name} for name in roundings)]
    targets = [[[1.0, 1.0, 2.0, 3.0]], [[1.0, 1.0, 0.5, 1.7]], [None, [2, 4, 1, 9]], [None, [2, 4, 13, 4]]]
    for mode, target in itertools.product(modes, targets):
        check("Resize", 19, [IMAGE, None, *target], coordinate_transformation_mode=coordinates, **mode)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, torch.tensor([5, 2, 0], dtype=torch.int32)], ids=["full", "ragged"])
@pytest.mark.parametrize(
    ("type", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"clip": 0.7, "activations": ["Relu"]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.7, "linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {"activations": ["HardSigmoid", "Tanh", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
    ],
)
def test_recurrent_layers_agree_with_the_runtime(type, attributes, lengths, direction):
    if type == "RNN" and lengths is not None:
        pytest.importorskip("onnxruntime", minversion="1.26")  # older ones leave an empty sequence's state unset
    sides, rows = 1 + (direction == "bidirectional"), 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[type]
    inputs = [(5, 3, 2), (sides, rows, 2), (sides, rows, 4), (sides, 2 * rows), lengths, (sides, 3, 4)]
    inputs += [(sides, 3, 4), (sides, 12)] if type == "LSTM" else []
    attributes = {key: value * sides if isinstance(value, list) else value for key, value in attributes.items()}
    check(type, 7, inputs, 3 if type == "LSTM" else 2, direction=direction, hidden_size=4, **attributes)


@pytest.mark.parametrize(
    ("type", "inputs"), [("Gather", [(3,), [3]]), ("Gather", [(3,), [-4]]), ("Squeeze", [(2, 3), [0]])]
)
def test_what_the_runtime_refuses_is_an_error(type, inputs):
    graph, feed = single(type, 13, inputs)
    with pytest.raises(qcore.InputError, match=type):
        qcore.Executor(graph).run(feed)


def test_a_mask_made_from_a_shape_meets_data_on_another_device():
    net = GraphBuilder()
    x = net.input("batch", 4)
    length = net.op("Gather", net.op("Shape", x), torch.tensor(1))
    places = net.op("Range", torch.tensor(0), length, torch.tensor(1))
    masked = net.op("Where", net.op("Less", places, torch.tensor(2)), x, net.op("Cast", places, to=1))
    y = net.op("Reshape", net.op("Gather", masked, places, axis=1), net.op("Shape", masked))
    found = qcore.Executor(net.build(y), device="meta").run(net.samples(1)[0])[y]
    assert (found.device.type, found.shape) == ("meta", (2, 4))


@pytest.mark.parametrize(
    ("type", "shapes", "attributes"),
    [
        ("MatMul", [(256, 256), (256, 300)], {}),
        ("MatMul", [(2, 3, 50, 256), (256, 300)], {}),
        ("Gemm", [(256, 260), (300, 256)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    ],
)
def test_products_large_enough_for_onednn(type, shapes, attributes):
    check(type, 17, shapes, **attributes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_product_is_not_tied_to_onednn():
    traced = torch.jit.trace(lambda a, b: layers.matmul(a, b), (torch.ones(256, 256), torch.ones(256, 256)))
    assert "aten::matmul" in str(traced.graph)
