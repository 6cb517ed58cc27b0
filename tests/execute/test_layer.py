import pytest
import torch

import qcore
from qcore.calibration import input_rows
from qcore.testing import GraphBuilder, assert_matches_runtime, run_in_runtime

PRODUCTS = [
    ("Conv", (2, 4, 7, 8), (6, 2, 3, 2), {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]}),
    ("Conv", (2, 4, 9), (8, 1, 3), {"group": 4, "dilations": [2]}),
    ("Conv", (1, 2, 5, 6, 4), (3, 2, 2, 3, 1), {"auto_pad": "SAME_UPPER", "strides": [2, 2, 3]}),
    ("Conv", (1, 2, 5, 6), (3, 2, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
    ("Gemm", (5, 3), (4, 5), {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("Gemm", (3, 5), (5, 4), {}),
    ("MatMul", (2, 3, 5), (5, 4), {}),
    ("MatMul", (5,), (5, 4), {}),
    ("MatMul", (3, 7, 5), (3, 5, 4), {}),
    ("MatMul", (2, 1, 7, 5), (3, 5, 4), {}),
    ("MatMul", (2, 6, 7, 5), (2, 1, 5, 4), {}),
    ("MatMul", (7, 5), (2, 3, 5, 4), {}),
]
WEIGHT_FIRST = [
    ("Gemm", (5, 3), (4, 5), {}),
    ("Gemm", (3, 5), (5, 4), {"transA": 1, "transB": 1}),
    ("MatMul", (2, 5, 3), (4, 5), {}),
    ("MatMul", (2, 5, 3), (2, 4, 5), {}),
]


def single(kind, input_shape, weight_shape, attributes, weight_first=False):
    """A layer, an input, and the output that ONNX Runtime gives for it."""
    net = GraphBuilder()
    x, operands = net.random(*input_shape), [net.input(*input_shape), net.random(*weight_shape)]
    graph = net.build(net.op(kind, *(reversed(operands) if weight_first else operands), **attributes))
    (output,) = run_in_runtime(graph, {"x": x}).values()
    return qcore.Layer.of(graph, graph.operations[0]), x, output


@pytest.mark.parametrize("case", PRODUCTS + [(*case, True) for case in WEIGHT_FIRST], ids=str)
def test_rows_times_the_matrix_give_the_operators_output(case):
    layer, x, output = single(*case)
    torch.testing.assert_close(layer.rows(x) @ layer.matrix, layer.output_rows(output))
    some = layer.positions(x)[::2]
    assert torch.equal(layer.rows(x, some), layer.rows(x)[:, ::2])
    assert torch.equal(layer.from_matrix(layer.matrix), layer.weight)
    assert len(layer.matrix) == layer.groups


def test_stacked_experts_are_groups():
    layer, x, _ = single("MatMul", (3, 7, 5), (3, 5, 4), {})
    assert torch.equal(layer.matrix, layer.weight)
    assert torch.equal(layer.rows(x), x)


TRANSPOSED = [
    ("ConvTranspose", (1, 4, 3, 3), (4, 3, 2, 2), {"group": 2}),
    ("ConvTranspose", (1, 4, 5), (4, 1, 2), {"group": 4}),
]


@pytest.mark.parametrize("case", PRODUCTS + TRANSPOSED, ids=str)
def test_factors_on_the_weight_act_on_the_input_and_output_channels(case):
    layer, x, output = single(*case)
    before, after = torch.arange(1.0, layer.input_channels + 1), torch.arange(2.0, layer.output_channels + 2)
    layer.set_weight(layer.weight * layer.per_input(before) * layer.per_output(after))
    divided = (x.movedim(layer.input_axis, -1) / before).movedim(-1, layer.input_axis)
    (found,) = run_in_runtime(layer.graph, {"x": divided.contiguous()}).values()
    expected = output.movedim(layer.output_axis, -1) * after
    torch.testing.assert_close(found.movedim(layer.output_axis, -1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", PRODUCTS[:8] + TRANSPOSED, ids=str)
def test_features_are_in_the_order_that_the_pair_bound_counts(case):
    layer, _, _ = single(*case)
    spec = qcore.QuantSpec(axis=layer.layout.axis, groups=layer.layout.groups)
    assert torch.equal(layer.matrix.mT.flatten(0, 1), spec.rows(layer.weight))


def test_a_plugins_operator_gets_what_its_declaration_allows():
    def entry(name, **declared):
        weights = [qcore.WeightInput(1, 0, **declared)]
        return qcore.OperatorEntry(name, lambda x, w: x @ w.T, domain="com.example", weights=weights)

    registry = qcore.Registry([entry("Dense", output_axis=-1), entry("Opaque")], discover=False)
    graph, x, weight = qcore.Graph({"x": qcore.ValueType()}), torch.rand(2, 3, 5), torch.rand(4, 5)
    for name in ("Dense", "Opaque"):
        graph.add(name, ["x", weight], domain="com.example")
    dense, opaque = qcore.Executor(graph, registry=registry).layers()
    assert torch.equal(dense.rows(x)[0], x.flatten(0, 1))
    assert torch.equal(opaque.matrix[0], weight.T)
    with pytest.raises(qcore.InputError, match="has no rows"):
        opaque.rows(x)
    with pytest.raises(qcore.InputError, match=r"takes 5 channels, not an input of \[2, 5, 3\]"):
        dense.rows(x.mT)


def calibrated(recipe):
    net = GraphBuilder()
    graph = net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 32, 4, 4), 32)), 32))
    feeds = net.samples(4)
    job = qcore.start(graph, feeds, recipe=recipe)
    job.run_through("calibrate")
    return job, feeds


def test_codes_that_are_set_reach_the_file():
    job, feeds = calibrated("w8")
    layer = job.executor().layers()[0]
    scale, zero_point = layer.grid()
    layer.set_codes((layer.matrix / scale + zero_point).trunc())
    result = qcore.finish(job)
    assert (result.config.input(layer.name, 1)(layer.weight).abs() <= layer.weight.abs() + 1e-6).all()
    assert_matches_runtime(result, feeds)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (torch.zeros(1, 32, 288), r"takes \[groups, features, channels\] = \[1, 288, 32\], not \[1, 32, 288\]"),
        (torch.full((1, 288, 32), 0.5), "round and clamp"),
        (torch.full((1, 288, 32), 200), "from -127 to 127"),
        (torch.full((1, 288, 32), torch.nan), "round and clamp"),
        (torch.full((1, 288, 32), 65), "sum to more than 128"),
    ],
)
def test_codes_that_cannot_be_deployed_are_refused(codes, message):
    job, _ = calibrated("int8")
    with pytest.raises(qcore.InputError, match=message):
        job.executor().layers()[0].set_codes(codes)
    with pytest.raises(qcore.InputError, match="has no quantizer"):
        job.executor(quantized=False).layers()[0].set_codes(codes)


def test_input_rows_follow_the_codes_of_earlier_layers():
    job, _ = calibrated("w8")
    found = []
    for layer, batches in input_rows(job, reversed(job.executor().layers()), job.samples):
        found.append(torch.cat(list(batches), 1))
        layer.set_codes(torch.zeros_like(layer.matrix))
    first = job.executor().layers()[0]
    assert found[0].shape == (1, 8 * 16, 288)
    torch.testing.assert_close(found[1][0, :, 4 * 32 : 5 * 32], first.bias.relu().expand(8 * 16, -1))


def test_input_rows_leave_out_padding_and_run_each_operation_once(monkeypatch):
    net = GraphBuilder()
    x, mask = net.input("batch", 6, 8), net.input("batch", 6, name="attention_mask", dtype=torch.int64)
    for _ in range(5):
        x = net.linear(x, 8, bias=False)
    real, values = torch.arange(6) < torch.tensor([[2], [5]]), net.random(2, 6, 8)
    job = qcore.start(net.build(x, net.op("Identity", mask)), [{"x": values, mask: real.long()}], recipe="float")
    runs, apply = [], qcore.Executor.apply
    monkeypatch.setattr(qcore.Executor, "apply", lambda *given: runs.append(given[1]) or apply(*given))
    found = [list(batches) for _, batches in input_rows(job, job.executor().layers(), job.samples)]
    assert torch.equal(found[0][0][0], values[real])
    assert len(runs) == len(set(runs)) == 4
