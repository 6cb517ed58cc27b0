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
