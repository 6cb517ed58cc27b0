import pytest
import torch

import qcore
import qcore_round
from qcore.testing import GraphBuilder, assert_matches_runtime, sqnr

REGISTRY = qcore.Registry([qcore_round], discover=False)


def convolutions(net):
    hidden = net.op("Relu", net.conv(net.input("batch", 16, 6, 6), 32))
    return net.conv(hidden, 32, group=2)


def experts(net):
    return net.op("MatMul", net.input("batch", 3, 20, 64), net.random(3, 64, 32))


def model(layers):
    """With inputs whose features move together, as real ones do. On white noise nearest rounding is the best."""
    net = GraphBuilder()
    graph = net.build(layers(net))
    noise = [feed["x"] for feed in net.samples(17, 4)]
    return graph, [{"x": x.cumsum(1).cumsum(-1)} for x in noise]


@pytest.mark.parametrize("layers", [convolutions, experts])
@pytest.mark.parametrize("weights", [{"bits": 4}, {"bits": 4, "granularity": "block", "block": 16}])
def test_it_beats_nearest_rounding_on_a_sample_that_it_never_saw(layers, weights):
    graph, (unseen, *feeds) = model(layers)
    (expected,) = qcore.Executor(graph).run(unseen).values()

    def quality(*passes):
        result = qcore.quantize(graph, feeds, {"weights": weights}, passes=passes, registry=REGISTRY)
        with torch.no_grad():
            return sqnr(expected, *result.run(unseen).values())

    assert quality("round-by-output") > quality() + 2


def test_the_integer_model_runs_as_simulated():
    graph, feeds = model(convolutions)
    recipe = {"weights": {"bits": 8}, "activations": {"bits": 8}}
    result = qcore.quantize(graph, feeds, recipe, passes=["round-by-output"], registry=REGISTRY)
    assert {layer["mode"] for layer in result.report["layers"]} == {"integer"}
    assert all(layer.quantizer.spec.pair_bound for layer in qcore.Executor(result.graph, result.config).layers())
    assert_matches_runtime(result, feeds)
