import pytest
import torch

from qcore.testing import GraphBuilder


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("groups", "each"), [(1, 6), (2, 3), (4, 1), (4, 2)])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_it_folds_into_any_grouping(prepare, kind, groups, each, bias):
    net = GraphBuilder()
    weight = net.random(*((groups * each, 4 // groups) if kind == "Conv" else (4, each)), 2, 2)
    layer = net.op(kind, net.input("n", 4, 3, 3), weight, *[net.random(groups * each)] * bias, group=groups, name="a")
    graph = net.build(net.batchnorm(layer))
    (folded,) = prepare(graph, "fold-batchnorm").graph.walk()
    assert (folded.kind, folded.name) == (kind, "a")


@pytest.mark.parametrize("transposed", [0, 1])
def test_it_folds_into_a_gemm_with_factors(prepare, transposed):
    net = GraphBuilder()
    y = net.op("Gemm", net.input("n", 4), net.random(4, 4), net.random(1, 4), alpha=2.0, beta=0.5, transB=transposed)
    assert prepare(net.build(net.batchnorm(y)), "fold-batchnorm").kinds == "Gemm"


@pytest.mark.parametrize(("shape", "left"), [(("n", 4), "Gemm"), (("n", 4, 4), "MatMul BatchNormalization")])
def test_it_folds_into_a_matmul_only_when_their_channels_are_one_axis(prepare, shape, left):
    net = GraphBuilder()
    assert (
        prepare(net.build(net.batchnorm(net.linear(net.input(*shape), 4, bias=False))), "fold-batchnorm").kinds == left
    )


def test_a_conv_that_also_feeds_a_skip_is_left(prepare):
    net = GraphBuilder()
    y = net.conv(net.input("n", 3, 4, 4), 3)
    assert prepare(net.build(net.op("Add", net.batchnorm(y), y))).kinds == "Conv BatchNormalization Add"


def test_shared_and_zero_weights_with_names_that_clash(prepare):
    net = GraphBuilder()
    x, weight, bias = net.input("n", 3, 4, 4), net.random(3, 3, 1, 1), net.constant(net.random(3), "b")
    weight[0] = 0
    shared, clash = net.constant(weight, "w"), net.constant(net.random(3, 1, 1), "b_1")
    first, second = (net.op("Conv", x, net.op("Identity", shared), bias) for _ in range(2))
    graph = net.build(net.op("Sum", net.batchnorm(first), second, clash))
    done = prepare(graph)
    assert done.kinds == "Conv Conv Sum"
    assert done.graph.constant(done.graph["Conv_1"], 1) is weight


def test_statistics_that_would_give_infinite_weights_are_left(prepare):
    net = GraphBuilder()
    y, ones = net.conv(net.input("n", 2, 3, 3), 2), torch.ones(2)
    graph = net.build(net.op("BatchNormalization", y, ones, ones, ones, 0 * ones, epsilon=0.0))
    assert prepare(graph).kinds == "Conv BatchNormalization"


def test_a_separate_scale_and_shift_follow_it_in(prepare):
    net = GraphBuilder()
    y = net.op("Mul", net.batchnorm(net.conv(net.input("n", 2, 3, 3), 2)), net.random(2, 1, 1))
    assert prepare(net.build(net.op("Add", y, net.random(2, 1, 1)))).kinds == "Conv"
