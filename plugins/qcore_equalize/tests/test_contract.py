"""What every pass promises: the float function stays, whatever the graph."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcore
from qcore.graph import Body
from qcore.testing import GraphBuilder, assert_keeps_function, run_pass

PASSES = ["equalize", "split-channels", "smooth"]
every_pass = pytest.mark.parametrize("name", PASSES)


def provoking(net, *outputs):
    """A graph that gives every pass work: each layer's channels are uneven, and some biases are high."""
    graph = net.build(*outputs)
    for layer in (op for op in graph.walk() if op.kind in ("Conv", "ConvTranspose", "Gemm", "MatMul")):
        if (weight := graph.constant(layer, 1)) is None or graph.fan_out(layer.inputs[1]) > 1:
            continue
        weight = weight.clone()
        weight[1 % len(weight)] *= 12
        weight[:, 1 % weight.shape[1]] *= 12
        graph.set_constant(layer, 1, weight / 4)
        if (bias := graph.constant(layer, 2)) is not None:
            graph.set_constant(layer, 2, bias + 30 * (torch.arange(len(bias)) == 2))
    return graph


def check(graph, name, net, **settings):
    return assert_keeps_function(graph, name, net.samples(6), min_sqnr=80, **settings)


def head(net, x, width):
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    hidden = net.op("Relu", net.op("Gemm", pooled, net.random(width, 16, scale=0.2), net.random(16)))
    return net.op("Gemm", hidden, net.random(4, 16), net.random(4), transB=1)


def relu6(net, x):
    return net.op("Clip", x, torch.tensor(0.0), torch.tensor(6.0))


@every_pass
def test_relu6_still_cuts_channels_driven_far_above_six(name):
    net = GraphBuilder()
    bounded = relu6(net, net.conv(net.input("batch", 3, 6, 6), 16))
    graph = provoking(net, last := net.conv(bounded, 16, 1), head(net, relu6(net, net.conv(last, 16, 1)), 16))
    assert (qcore.Executor(graph).run(net.samples(1)[0], [bounded])[bounded] == 6).float().mean() > 0.05
    job = check(graph, name, net)
    assert any(not torch.equal(job.graph.constants.get(k, -t), t) for k, t in graph.constants.items())


@every_pass
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_transposed_convolutions_use_their_true_channels(name, groups):
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 3, 4, 4), 8))
    x = net.op("ConvTranspose", x, net.random(8, 16 // groups, 2, 2), net.random(16), group=groups, strides=[2, 2])
    check(provoking(net, net.conv(net.op("Relu", x), 4, 1)), name, net)


@every_pass
@pytest.mark.parametrize("dead", ["row", "column", "weight", "activation"])
def test_zeros_leave_every_constant_finite(name, dead):
    net = GraphBuilder()
    first, second, bias = net.random(8, 16) * net.random(16).exp(), net.random(16, 4), net.random(16)
    if dead == "activation":
        bias -= 1e3
    else:
        for weight in (first, second):
            weight[{"row": 3, "column": (..., 3), "weight": ...}[dead]] = 0
    hidden = net.op("Relu", net.op("Gemm", net.input("batch", 8), first, bias))
    graph = net.build(net.op("Gemm", hidden, second, net.random(4)))
    job = check(graph, name, net)
    assert all(tensor.isfinite().all() for tensor in job.graph.constants.values())
    result = qcore.quantize(graph, net.samples(), recipe="int8-per-tensor", passes=[name])
    assert all((q.scale > 0).all() for q in result.config.quantizers() if q.scale is not None)


def two_uses_of_one_weight():
    net = GraphBuilder()
    x, shared = net.input("batch", 5, 16), net.constant(net.random(16, 16) * (2 * net.random(16, 1)).exp(), "shared")
    first = net.op("MatMul", net.op("Relu", net.linear(x, 16)), shared, name="first")
    second = net.op("MatMul", net.op("Relu", net.linear(x, 16)), net.op("Identity", shared), name="second")
    return net, provoking(net, first, second), shared


@every_pass
def test_a_layer_kept_float_keeps_the_weight_that_it_shares(name):
    net, graph, shared = two_uses_of_one_weight()
    job = check(graph, name, net, recipe="float", keep_float=["second"])
    assert torch.equal(job.graph.constant(job.graph["second"], 1), graph.constants[shared])
    assert job.graph["second"].inputs[0] == graph["second"].inputs[0]
    if name == "equalize":
        assert not torch.equal(job.graph.constant(job.graph["first"], 1), graph.constants[shared])


@every_pass
def test_a_tied_weight_is_still_stored_once(name):
    net, graph, _ = two_uses_of_one_weight()
    job = check(graph, name, net, recipe="float")
    assert job.graph["first"].inputs[1] == job.graph["second"].inputs[1]


@every_pass
def test_layers_inside_a_branch_may_read_the_channels(name):
    net = GraphBuilder()
    graph, hidden = net.graph, net.op("Relu", net.op("Gemm", net.input(2, 8), net.random(8, 16), net.random(16)))
    branches = {key: Body({}, {key: qcore.ValueType(torch.float32)}) for key in ("then_branch", "else_branch")}
    chosen = net.op("If", net.input(name="flag", dtype=torch.bool), **branches)
    for key, body in branches.items():
        graph.add("Gemm", [hidden, net.random(16, 4)], [key], into=body)
    check(provoking(net, chosen), name, net)


BLOCKS = {
    "relu": lambda net, x: net.op("Relu", net.conv(x, 8, 1)),
    "relu6": lambda net, x: relu6(net, net.conv(x, 8)),
    "depthwise": lambda net, x: relu6(net, net.conv(x, 8, group=8)),
    "grouped": lambda net, x: net.op("LeakyRelu", net.conv(x, 8, 1, group=2, bias=False)),
    "prelu": lambda net, x: net.op("PRelu", net.conv(x, 8, 1), net.random(8, 1, 1)),
    "batchnorm": lambda net, x: net.op("Relu", net.batchnorm(x)),
    "residual": lambda net, x: net.op("Add", x, net.conv(net.op("Relu", net.conv(x, 16, 1)), 8, 1)),
    "concat": lambda net, x: net.conv(net.op("Concat", net.op("Relu", net.conv(x, 8, 1)), x, axis=1), 8, 1),
    "crossed": lambda net, x: net.op("Add", x, net.op("Concat", net.conv(x, 3, 1), net.conv(x, 5, 1), axis=-3)),
    "gate": lambda net, x: net.op("Mul", net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 8, 1)), x),
    "square": lambda net, x: net.op("Tanh", net.op("Mul", x, x)),
    "offset": lambda net, x: net.op("Sub", x, torch.tensor(0.5)),
    "affine": lambda net, x: net.op("Add", net.op("Mul", x, net.random(8, 1, 1)), net.random(1, 8, 1, 1)),
    "pool": lambda net, x: net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "average": lambda net, x: net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "transpose": lambda net, x: net.op("Transpose", x, perm=[0, 3, 2, 1]),
    "linear": lambda net, x: net.linear(net.op("Relu", net.linear(x, 16)), 8),
    "norm": lambda net, x: net.linear(net.op("LayerNormalization", x, net.random(8).exp(), net.random(8)), 8),
}


@every_pass
@given(blocks=st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=5), seed=st.integers(0, 99))
def test_any_chain_of_blocks_keeps_its_function(name, blocks, seed):
    net = GraphBuilder(seed=seed)
    x = net.conv(net.input("batch", 3, 8, 8), 8)  # every axis is 8 long, so that a wrong one would fit
    for block in blocks:
        x = BLOCKS[block](net, x)
    check(provoking(net, net.conv(x, 4, 1)), name, net)


@every_pass
def test_half_precision_is_left_alone(name):
    net = GraphBuilder()
    x = net.input("batch", 8, dtype=torch.float16)
    hidden = net.op("Relu", net.op("Gemm", x, net.random(8, 16).half(), net.random(16).half()))
    graph = provoking(net, net.op("Gemm", hidden, net.random(16, 4).half()))
    job = run_pass(graph, name, net.samples())
    assert all(job.graph.constants[key] is tensor for key, tensor in graph.constants.items())


@every_pass
@pytest.mark.parametrize(("pattern", "message"), [("fist", 'matches no layer.*"first"'), ("Relu", "without weights")])
def test_a_pattern_that_matches_no_layer_is_refused(name, pattern, message):
    net, graph, _ = two_uses_of_one_weight()
    with pytest.raises(qcore.InputError, match=message):
        run_pass(graph, f"{name}:layers=first,{pattern}", net.samples(1))


@pytest.mark.parametrize("choice", ["equalize:include_activations", "smooth"])
def test_a_pass_that_needs_samples_says_so(choice):
    with pytest.raises(qcore.InputError, match="needs samples"):
        run_pass(two_uses_of_one_weight()[1], choice)


@pytest.mark.parametrize(
    "choice",
    [
        *("equalize:iterations=0", "equalize:threshold=-1", "equalize:bias_multiplier=inf", "split-channels:growth=-1"),
        *("split-channels:ratio=0.5", "smooth:strength=1.5", "smooth:rows=0"),
    ],
)
def test_an_option_out_of_range_is_named(choice):
    with pytest.raises(qcore.InputError, match=f"{choice.split(':')[1].split('=')[0]} must be"):
        run_pass(two_uses_of_one_weight()[1], choice)
