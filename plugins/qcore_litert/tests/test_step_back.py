"""Files that mix float and integer layers."""

import torch

from qcore.testing import GraphBuilder, run_in_runtime


def test_layers_that_step_back_keep_their_fused_operators_and_take_their_depthwise_neighbours_along(write):
    """Integers gain nothing in a depthwise layer, so a pair of conversions around one would be pure loss."""
    net = GraphBuilder()
    x = net.input(1, 32, 8, 8)
    for name in ("first", "second"):
        weight = net.random(32, 32, 1, 1, scale=0.25)
        weight[:, 0] = 60  # for an empty channel, so that the others round to zero
        x = net.op("HardSwish", net.op("Conv", x, weight, name=name))
        kernels = net.random(32, 1, 3, 3, scale=0.4)
        kernels[0] = 0
        x = net.op("Relu", net.op("Conv", x, kernels, group=32, pads=[1] * 4))
    graph = net.build(net.conv(net.conv(x, 128), 128))
    feeds = [{"x": feed["x"].index_fill(1, torch.tensor(0), 0)} for feed in net.samples(24)]
    file = write(graph, feeds, "int8")
    modes = [layer["mode"] for layer in file.result.report["layers"]]
    assert "integer" not in modes[:3]
    assert modes[-2:] == ["integer", "integer"]
    assert file.operators["HARD_SWISH"] == 2
    assert file.operators["QUANTIZE"] == 1
    assert not file.operators.keys() & {"MUL", "RELU"}
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), feeds[:2]) > 21


def test_the_grids_that_an_app_sees_stay_when_the_layers_beside_them_step_back(write):
    net = GraphBuilder()
    graph = net.build(net.conv(net.conv(net.input(1, 8, 16, 16), 16), 8))
    feeds = net.samples(24)
    plain, widened = (write(graph, feeds, "int8", "integer_io", min_sqnr=floor) for floor in (21, 60))
    assert "QUANTIZE" not in plain.operators
    assert widened.operators["QUANTIZE"] == 2
    (before,), (after,) = (file.interpreter.get_input_details() for file in (plain, widened))
    assert after["quantization"] == before["quantization"]


def test_offsets_that_leave_scores_a_few_dozen_codes_are_warned_of(write):
    net = GraphBuilder()
    x = net.input(1, 4, 8, 8)
    graph = net.build(net.op("Concat", net.op("Sigmoid", net.conv(x, 1)), net.conv(x, 4), axis=1))
    file = write(graph, net.samples(4), options="integer_io")
    assert any("split_outputs=true" in warning for warning in file.result.report["warnings"])
