"""`equalize-activations`: exact through every gate, and an extra Mul only where it pays."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcore
from qcore.testing import GraphBuilder, assert_keeps_function, run_pass, sqnr
from qcore_equalize.activations import Offer, worth_taking
from qcore_equalize.gates import storable_factors
from qcore_equalize.layers import editable_layers
from qcore_equalize.noise import RoundedValues, quietest_factors
from qcore_equalize.tracing import find_groups

#: Pinned, so that these small graphs get static ranges everywhere.
STATIC = {"extends": "float", "weights": {"bits": 8}, "activations": {"bits": 8, "dynamic": False}}
PASS = "equalize-activations"

ACTIVATIONS = {
    "swish": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "gate first": lambda net, x: net.op("Mul", net.op("Sigmoid", x), x),
    "hard-swish": lambda net, x: net.op("HardSwish", x),
    "spelt out": lambda net, x: net.op("Mul", x, net.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "other slope": lambda net, x: net.op("Mul", x, net.op("HardSigmoid", x)),
    "relu": lambda net, x: net.op("Relu", x),
}


def excited(net, x, width, activation, gate="Sigmoid"):
    squeezed = activation(net, net.conv(net.op("GlobalAveragePool", x), 4, 1))
    return net.op("Mul", x, net.op(gate, net.conv(squeezed, width, 1)))


def inverted_residual(net, x, activation):
    wide = activation(net, net.conv(activation(net, net.conv(x, 16, 1)), 16, group=16))
    return net.op("Add", x, net.conv(excited(net, wide, 16, activation, "HardSigmoid"), 8, 1))


def shared_gate(net, x, activation):
    gate = net.op("Sigmoid", x)
    return net.op("Add", net.op("Mul", x, gate), net.conv(gate, 8, 1))


BLOCKS = {
    "pointwise": lambda net, x, activation: activation(net, net.conv(x, 8, 1)),
    "depthwise": lambda net, x, activation: activation(net, net.conv(x, 8, group=8, bias=False)),
    "again": lambda net, x, activation: activation(net, x),
    "excited": lambda net, x, activation: excited(net, x, 8, activation),
    "inverted residual": inverted_residual,
    "gated stream": lambda net, x, activation: net.op("Add", x, activation(net, net.conv(x, 8))),
    "concat": lambda net, x, activation: net.conv(activation(net, net.op("Concat", x, net.conv(x, 8), axis=1)), 8, 1),
    "partly pinned": lambda net, x, activation: net.conv(
        activation(net, net.op("Concat", net.op("Tanh", x), net.conv(x, 8), axis=1)), 8, 1
    ),
    "shared gate": shared_gate,
    "transposed": lambda net, x, activation: activation(net, net.op("Transpose", x, perm=[0, 3, 2, 1])),
    "linear": lambda net, x, activation: net.linear(activation(net, net.linear(x, 16)), 8),
}
chains = st.lists(st.tuples(st.sampled_from(list(BLOCKS)), st.sampled_from(list(ACTIVATIONS))), min_size=1, max_size=4)


def network(blocks, seed):
    net = GraphBuilder(seed=seed)
    x = net.conv(net.input("batch", 3, 8, 8), 8)  # every axis is 8 long, so that a wrong one would fit
    for block, activation in blocks:
        x = BLOCKS[block](net, x, ACTIVATIONS[activation])
    return net, net.build(net.conv(x, 4, 1))


@given(blocks=chains, seed=st.integers(0, 99))
@settings(max_examples=15)
def test_any_factors_keep_the_function(blocks, seed):
    net, graph = network(blocks, seed)
    (feed,), (output,) = net.samples(1), graph.outputs
    job = qcore.start(graph, recipe={"extends": "none"})
    groups = find_groups(job, editable_layers(job), through_gates=True)
    for group in groups:
        factors = net.random(group.size).exp().double()
        factors[0] = 1
        group.rescale(factors)
    assert sqnr(qcore.Executor(graph).run(feed)[output], job.executor().run(feed)[output]) > 60


@given(blocks=chains, seed=st.integers(0, 99))
@settings(max_examples=5)
def test_the_pass_keeps_the_function(blocks, seed):
    net, graph = network(blocks, seed)
    assert_keeps_function(graph, f"{PASS}:min_gain=0", net.samples(2), recipe=STATIC, min_sqnr=60)


def uneven(activation, spread=1.5):
    """Channels of very different sizes, which all count alike in the output."""
    net = GraphBuilder()
    sizes = net.random(16, 1, 1, 1, scale=spread).exp()
    x = net.op("Conv", net.input("batch", 4, 8, 8), net.random(16, 4, 1, 1) * sizes, name="first")
    x = net.op("Conv", ACTIVATIONS[activation](net, x), net.random(16, 1, 3, 3) / sizes, group=16, name="depthwise")
    return net, net.build(net.conv(x, 4, 1))


def kinds(graph):
    return Counter(operation.kind for operation in graph.walk())


@pytest.mark.parametrize("activation", ["swish", "spelt out", "relu"])
def test_quiet_channels_are_no_longer_drowned(activation):
    net, graph = uneven(activation)
    feeds, (fresh,), (output,) = net.samples(8), net.samples(1, size=8), graph.outputs
    plain, equalized = (qcore.quantize(graph, feeds, recipe=STATIC, passes=passes) for passes in ([], [PASS]))
    expected = qcore.Executor(graph).run(fresh)[output]
    assert sqnr(expected, equalized.run(fresh)[output]) > sqnr(expected, plain.run(fresh)[output]) + 10
    assert kinds(equalized.graph)["Mul"] - kinds(plain.graph)["Mul"] == (activation != "relu")


def test_even_channels_get_no_extra_operator():
    net, graph = uneven("swish", spread=0)
    assert kinds(run_pass(graph, PASS, net.samples(8), recipe=STATIC).graph) == kinds(graph)


def test_a_layer_kept_in_float_keeps_its_weights():
    net, graph = uneven("swish")
    job = run_pass(graph, PASS, net.samples(4), recipe=STATIC, keep_float=["depthwise"])
    assert job.graph.constant(job.graph["depthwise"], 1).equal(graph.constant(graph["depthwise"], 1))


def test_a_channel_that_the_samples_never_wake_stays_finite():
    net, graph = uneven("relu")
    graph.set_constant(graph["first"], 2, -1e4 * (torch.arange(16) == 3))
    job = assert_keeps_function(graph, PASS, net.samples(4), recipe=STATIC)
    assert all(tensor.isfinite().all() for tensor in job.graph.constants.values())


def test_the_quietest_factors_give_channels_that_count_alike_one_range():
    ranges = torch.tensor([0, 1, 4, 16], dtype=torch.float64)
    sensitivity = torch.tensor([0, 1, 1 / 4**2, 1 / 16**2], dtype=torch.float64)
    evened = (quietest_factors([RoundedValues(0 * ranges, ranges, sensitivity, 255)], 4) * ranges)[1:]
    assert torch.allclose(evened, evened[0], rtol=0.01)


def test_the_constant_of_a_gate_is_exact_in_8_bits():
    factors = torch.tensor([1, 0.11, 0.9, 3.3, 7.7], dtype=torch.float64)
    inverses = 1 / storable_factors(factors, [torch.arange(5)], 255)
    codes = inverses / inverses.max() * 255
    assert torch.allclose(codes, codes.round())
    assert torch.allclose(inverses, 1 / factors, rtol=0.2)


def test_an_offer_is_taken_if_its_gain_pays_for_its_time():
    figures = {"free": (1, 0.9, 0), "good": (100, 1, 0.05), "dear": (1, 0.9, 0.05), "harmful": (1, 2, 0)}
    offers = [Offer(name, None, *values) for name, values in figures.items()]
    assert {offer.group for offer in worth_taking(offers, negligible=1e-3, min_gain=0.05)} == {"free", "good"}
    assert {offer.group for offer in worth_taking(offers, negligible=1e3, min_gain=0.05)} == {"free"}
