"""Every recipe, on graphs that nobody wrote by hand."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, run_in_runtime, sqnr

POOL = {"kernel_shape": [3, 3], "pads": [1] * 4}
STEPS = {
    "conv": lambda net, x, other: net.conv(x, 16),
    "pointwise": lambda net, x, other: net.conv(x, 16, 1, bias=False),
    "grouped": lambda net, x, other: net.conv(x, 16, group=2),
    "depthwise": lambda net, x, other: net.conv(x, 16, group=16),
    "transposed": lambda net, x, other: net.op("ConvTranspose", x, net.random(16, 8, 1, 1, scale=0.3), group=2),
    "linear": lambda net, x, other: net.linear(x, 8),
    "batchnorm": lambda net, x, other: net.batchnorm(x),
    "relu": lambda net, x, other: net.op("Relu", x),
    "clip": lambda net, x, other: net.op("Clip", x, torch.tensor(0.2), torch.tensor(2.0)),
    "bounded": lambda net, x, other: net.op("Min", net.op("Relu", x), net.random(16, 1, 1).abs() + 1),
    "leaky": lambda net, x, other: net.op("LeakyRelu", x),
    "silu": lambda net, x, other: net.op("Mul", x, net.op("Sigmoid", x)),
    "shift": lambda net, x, other: net.op("Add", x, net.random(8)),
    "add": lambda net, x, other: net.op("Add", x, other),
    "concat": lambda net, x, other: net.conv(net.op("Concat", x, other, axis=1), 16, 1),
    "maxpool": lambda net, x, other: net.op("MaxPool", x, **POOL),
    "averagepool": lambda net, x, other: net.op("AveragePool", x, **POOL),
    "transpose": lambda net, x, other: net.op("Transpose", x, perm=[0, 1, 3, 2]),
    "resize": lambda net, x, other: net.conv(
        net.op("Resize", x, net.constant(torch.zeros(0)), torch.tensor([1.0, 1, 2, 2])), 16, strides=[2, 2]
    ),
}
#: Each with how close the runtime must be to the simulator: a tie that goes the other way is one step of noise.
RECIPES = {
    "int8": ("int8", 30),
    "int8-dynamic": ("int8-dynamic", 35),
    "w8": ("w8", 90),
    "w8a16": ("w8a16", 60),
    "fp8": ("fp8", 25),
    "static": ({"extends": "int8", "activations": {"bits": 8}}, 30),
    "symmetric": ({"weights": {"power_of_two": True}, "activations": {"signed": True, "symmetric": True}}, 25),
    "w4a6": ({"weights": {"bits": 4, "symmetric": False}, "activations": {"bits": 6}}, 20),
    "w12a12": ({"weights": {"bits": 12, "granularity": "tensor"}, "activations": {"bits": 12}}, 45),
    "blocks": ({"weights": {"bits": 4, "block": 16, "observer": "mse"}}, 90),
}


@st.composite
def networks(draw):
    net = GraphBuilder(opset=draw(st.sampled_from([11, 13, 18, 21])), seed=draw(st.integers(0, 99)))
    values = [net.input("batch", 16, 8, 8)]
    values.append(net.conv(values[0], 16))
    for step in draw(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6)):
        values.append(STEPS[step](net, values[-1], draw(st.sampled_from(values))))
    head = draw(st.sampled_from(["none", "conv", "classifier"]))
    if head == "conv":
        values.append(net.conv(values[-1], 16))
    elif head == "classifier":
        values.append(net.linear(net.op("Flatten", net.op("GlobalAveragePool", values[-1])), 10))
    return net, net.build(*dict.fromkeys([values[-1], draw(st.sampled_from(values[1:]))]))


@given(networks())
def test_the_float_recipe_keeps_the_function(network):
    net, graph = network
    (feed,) = net.samples(1)
    model = assert_matches_runtime(qcore.quantize(graph, recipe="float"), [feed], min_sqnr=90)
    expected, found = run_in_runtime(graph, feed), run_in_runtime(model, feed)
    assert min(sqnr(expected[name], found[name]) for name in expected) > 90


#: For FP8 activations, a bound for each channel on codes, and 4-bit codes that are widened as the file loads.
OLDEST_RUNTIMES = {"fp8": "1.32", "static": "1.24", "symmetric": "1.24", "w4a6": "1.24", "blocks": "1.23"}


@pytest.mark.parametrize("name", RECIPES)
@settings(max_examples=15)
@given(network=networks())
def test_every_recipe_writes_a_valid_file_that_runs_as_simulated(name, network):
    pytest.importorskip("onnxruntime", minversion=OLDEST_RUNTIMES.get(name))
    (net, graph), (recipe, closeness) = network, RECIPES[name]
    if name == "int8" and any(operation.kind == "Min" for operation in graph.walk()):
        pytest.importorskip("onnxruntime", minversion="1.24")
    result = qcore.quantize(graph, net.samples(2), recipe)
    assert result.config.input("Conv", 1) is not None
    assert_matches_runtime(result, net.samples(1), min_sqnr=closeness)
