import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, sqnr

W4 = {"weights": {"bits": 4, "observer": "mse"}}


def quality(result, feeds):
    reference = qcore.Executor(result.graph)
    return sqnr(*([next(iter(run(feed).values())) for feed in feeds] for run in (reference.run, result.run)))


def smooth(net, count):
    """Feeds that have nearly all their power in a few directions."""
    feeds, mixing = net.samples(count, 8), net.random(3, 32)
    for feed in feeds:
        x = feed["x"].movedim(1, -1)
        feed["x"] = (x[..., :3] @ mixing + 0.2 * x + 1).movedim(-1, 1)
    return feeds


LAYERS = {
    "conv": lambda net: net.conv(net.input("batch", 32, 5, 5), 8),
    "grouped": lambda net: net.conv(net.input("batch", 32, 9), 8, group=2),
    "gemm": lambda net: net.op("Gemm", net.input("batch", 32), net.random(8, 32), net.random(8), transB=1),
    "scaled gemm": lambda net: net.op("Gemm", net.input("batch", 32), net.random(32, 8), alpha=0.5),
    "matmul": lambda net: net.linear(net.input("batch", 32), 8),
    "weight on the left": lambda net: net.op("MatMul", net.random(8, 32), net.input("batch", 32, 6)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("grid", [{}, {"granularity": "tensor"}, {"block": 16, "signed": False, "symmetric": False}])
def test_gptq_beats_nearest_rounding_on_unseen_samples_and_runs_as_simulated(layer, grid):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    net = GraphBuilder()
    graph, feeds, recipe = net.build(LAYERS[layer](net)), smooth(net, 36), {"weights": W4["weights"] | grid}
    nearest, tuned = (qcore.quantize(graph, feeds[4:], recipe, passes=passes) for passes in ([], ["gptq"]))
    assert quality(tuned, feeds[:4]) > quality(nearest, feeds[:4]) + 4
    assert_matches_runtime(tuned, feeds[:1])


def test_a_depthwise_conv_gains_on_smooth_images():
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 16, 8, 8), 16, 5, group=16, pads=[0] * 4))
    feeds = [{"x": 0.1 * feed["x"] + feed["x"][..., :1, :1]} for feed in net.samples(20, 4)]
    nearest, tuned = (qcore.quantize(graph, feeds[4:], W4, passes=passes) for passes in ([], ["gptq"]))
    assert quality(tuned, feeds[:4]) > quality(nearest, feeds[:4]) + 2


@pytest.mark.parametrize("shortcut", [False, True])
def test_a_layer_repairs_the_error_of_those_before_it(shortcut):
    net = GraphBuilder()
    rough = net.linear(net.input("batch", 8), 32, bias=False, name="rough")
    fine = net.linear(rough, 32, name="fine")
    output = net.op("Add", fine, rough) if shortcut else fine
    recipe = {"weights": {"bits": 8}, "rules": [{"name": "rough", "weights": {"bits": 3}}]}
    graph, feeds = net.build(output), net.samples(36, 16)
    job = qcore.start(graph, feeds[4:], recipe=recipe)
    job.run_through("calibrate")
    before = quality(qcore.finish(job), feeds[:4])
    job.run_pass("gptq", layers=["fine"])
    assert quality(qcore.finish(job), feeds[:4]) > before + 15


def test_fewer_samples_than_features_and_a_dead_input_raise_the_damping():
    net = GraphBuilder()
    graph, feeds = net.build(net.linear(net.input("batch", 64), 16)), net.samples(3, 2)
    for feed in feeds:
        feed["x"][:, 5] = 0
    result = qcore.quantize(graph, feeds, W4, passes=["gptq:damping=0"])
    assert result.report["details"]["gptq"]["blocks"][0]["damping"] > 1
    assert quality(result, net.samples(4)) > 15


def test_zero_weights_and_an_input_that_is_always_zero_stay_finite():
    net = GraphBuilder()
    dead = net.op("MatMul", net.input("batch", 16), torch.zeros(16, 16))
    graph, feeds = net.build(net.linear(dead, 16)), net.samples(8)
    result = qcore.quantize(graph, feeds, W4, passes=["gptq", "blocktune:iterations=4"])
    assert quality(result, feeds) > 100
    assert all((quantizer.scale > 0).all() for quantizer in result.config.quantizers())


def test_eight_bit_codes_keep_the_pair_bound(resnet):
    (graph, feeds), passes = resnet(), ["gptq", "blocktune:iterations=20"]
    result = qcore.quantize(graph, feeds, {"weights": {"bits": 8}, "activations": {"bits": 8}}, passes=passes)
    chosen = [quantizer for quantizer in result.config.quantizers() if quantizer.codes is not None]
    assert chosen
    for quantizer in chosen:
        rows = quantizer.spec.rows(quantizer.codes.int())
        assert quantizer.spec.pair_bound
        assert rows[:, : rows.shape[1] // 2 * 2].unflatten(1, (-1, 2)).sum(2).abs().max() <= 128


def test_a_large_bias_on_tiny_weights_still_fits_its_integers():
    net = GraphBuilder()
    weight, bias = net.random(4, 32, 1, 1, scale=0.1), torch.full((4,), 3.0)
    weight[0] *= 1e-9
    graph, feeds = net.build(net.op("Conv", net.input("batch", 32, 6, 6), weight, bias)), smooth(net, 8)
    result = qcore.quantize(graph, feeds, W4 | {"activations": {"bits": 8}}, passes=["gptq"])
    assert result.report["details"]["gptq"]["outcome"] == "kept"
    assert result.config.input(result.graph.operations[0], 1).codes is not None
    assert (next(iter(result.run(feeds[0]).values()))[:, 0] - 3).abs().max() < 0.3


def test_without_clip_the_calibrated_scales_stay(resnet):
    nearest, tuned = (qcore.quantize(*resnet(), W4, passes=passes) for passes in ([], ["gptq:clip=false"]))
    assert torch.equal(tuned.config.input("unit0.a", 1).scale, nearest.config.input("unit0.a", 1).scale)
    assert tuned.config.input("unit0.a", 1).codes is not None


def test_synthetic_feeds_of_only_massive_rows_do_not_spoil_the_repair_of_the_others():
    net = GraphBuilder()
    rough = net.linear(net.input("batch", 8), 32, bias=False, name="rough")
    fine = net.linear(net.op("LayerNormalization", rough, torch.ones(32)), 32, name="fine")
    recipe = {"weights": {"bits": 8}, "rules": [{"name": "rough", "weights": {"bits": 3}}]}
    graph, feeds = net.build(net.op("Add", fine, rough)), net.samples(36, 16)

    def tuned(synthetic):
        job = qcore.start(graph.copy(), feeds[4:], recipe=recipe, passes=["gptq:layers=fine"])
        job.synthetic = synthetic
        return quality(qcore.finish(job), feeds[:4])

    massive = qcore.read_samples([{"x": 1000 * feed["x"]} for feed in feeds[4:6]], graph)
    assert tuned(massive) > tuned(qcore.Samples()) - 1.5
