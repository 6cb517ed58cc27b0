import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_keeps_function, assert_matches_runtime, run_pass, sqnr

WIDTH = 128
#: A few channels are forty times the rest.
OUTLIERS = 1 + 39.0 * (torch.arange(WIDTH) % 50 == 7)


def tokens(net):
    return net.input("batch", "tokens", WIDTH)


def reader(net, x, name="reader", outputs=32):
    """A layer to which each channel matters alike, as training makes it."""
    return net.op("MatMul", x, net.random(WIDTH, outputs) / OUTLIERS[:, None].sqrt(), name=name)


def loud(net, x):
    return net.op("MatMul", x, net.random(WIDTH, WIDTH, scale=0.1) * OUTLIERS)


def rms_norm(net, x):
    power = net.op("ReduceMean", net.op("Pow", x, torch.tensor(2.0)), torch.tensor([-1]))
    return net.op("Mul", OUTLIERS, net.op("Div", x, net.op("Sqrt", net.op("Add", power, torch.tensor(1e-6)))))


def layer_norm(net, x):
    centred = net.op("Sub", x, net.op("ReduceMean", x, torch.tensor([-1])))
    return net.op("Add", rms_norm(net, centred), net.random(WIDTH))


def gated(net, x):
    gate = net.linear(x, WIDTH)
    return net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), loud(net, x))


def attention(net, x, shared=1):
    """Four heads, of which `shared` read the same values."""
    width = WIDTH // shared
    values = net.op("MatMul", x, net.random(WIDTH, width, scale=0.1) * OUTLIERS[:width])
    values = net.op("Reshape", values, torch.tensor([0, 0, 4 // shared, 1, 32]))
    values = net.op("Expand", net.op("Transpose", values, perm=[0, 2, 3, 1, 4]), torch.tensor([1, 1, shared, 1, 1]))
    values = net.op("Reshape", values, torch.tensor([0, 4, -1, 32]))
    scores = net.op("Softmax", net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1])))
    mixed = net.op("MatMul", net.op("Unsqueeze", scores, torch.tensor([1])), values)
    return net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), torch.tensor([0, 0, WIDTH]))


FOLDABLE = {
    "fused LayerNorm": lambda net, x: net.op("LayerNormalization", x, OUTLIERS, net.random(WIDTH)),
    "fused RMSNorm": lambda net, x: net.op("RMSNormalization", x, OUTLIERS),
    "LayerNorm": layer_norm,
    "RMSNorm": rms_norm,
    "linear and Relu": lambda net, x: net.op("Relu", net.op("Add", loud(net, x), net.random(WIDTH))),
    "gated": gated,
    "attention": attention,
    "attention with shared values": lambda net, x: attention(net, x, 2),
}


def record(job, layer="reader"):
    return next((found for found in job.details["smooth"] if layer in found["layers"]), None)


@pytest.mark.parametrize("before", FOLDABLE)
def test_factors_fold_into_what_comes_before(before):
    pytest.importorskip("onnxruntime", minversion="1.23")  # for opset 23
    net = GraphBuilder(opset=23)
    x = FOLDABLE[before](net, tokens(net))
    graph = net.build(reader(net, x), reader(net, x, "sibling"))
    job = assert_keeps_function(graph, "smooth:layers=reader,sibling", net.samples(2, size=8), min_sqnr=100)
    assert (record(job)["layers"], record(job)["folded"]) == (["reader", "sibling"], True)
    assert len(job.graph.operations) == len(graph.operations)


@pytest.mark.parametrize("other", ["residual", "output", "float layer"])
def test_a_value_that_something_else_reads_gets_a_mul(other):
    net = GraphBuilder()
    x = rms_norm(net, tokens(net))
    second = x if other == "output" else net.op("Tanh", x) if other == "residual" else reader(net, x, "kept")
    graph, keep = net.build(reader(net, x), second), ["kept"] * (other == "float layer")
    job = assert_keeps_function(graph, "smooth", net.samples(2, size=8), min_sqnr=100, keep_float=keep)
    assert job.graph.producer(job.graph["reader"].inputs[0]).inputs[0] == x
    assert len(job.graph.operations) == len(graph.operations) + 1


def test_no_mul_is_spent_on_a_small_gain():
    net = GraphBuilder()
    even, uneven = net.build(net.linear(tokens(net), 32)).copy(), net.build(reader(net, net.op("Elu", loud(net, "x"))))
    feeds = net.samples(4, size=8)
    assert not run_pass(even, "smooth", feeds).details["smooth"]
    assert record(run_pass(uneven, "smooth", feeds))
    assert not run_pass(uneven, "smooth:min_gain=60", feeds).details["smooth"]


def quality(graph, feeds, **settings):
    result = qcore.quantize(graph, feeds[:-2], **settings)
    assert_matches_runtime(result, feeds[-1:])
    runs = qcore.Executor(graph).run, result.run
    return sqnr(*([value for feed in feeds[-2:] for value in run(feed).values()] for run in runs))


@pytest.mark.parametrize("recipe", ["int8-dynamic", {"weights": {"bits": 8}, "activations": {"dynamic": False}}])
def test_the_quantized_model_is_better_on_unseen_samples(recipe):
    net = GraphBuilder()
    graph, feeds = net.build(reader(net, rms_norm(net, tokens(net)), outputs=300)), net.samples(10, size=8)
    assert quality(graph, feeds, recipe=recipe, passes=["smooth"]) > quality(graph, feeds, recipe=recipe) + 6


def test_the_strength_follows_the_formats_unless_it_is_given():
    def strength(choice, bits):
        recipe = {"weights": {"bits": bits}, "activations": {"dynamic": True}}
        return record(run_pass(graph, choice, feeds, recipe=recipe))["strength"]

    net = GraphBuilder()
    graph, feeds = net.build(reader(net, rms_norm(net, tokens(net)))), net.samples(4, size=8)
    assert strength("smooth", 5) < strength("smooth", 8)
    assert strength("smooth:strength=0.25", 8) == 0.25


def test_smoothing_leaves_a_layer_with_a_float_input_alone():
    net = GraphBuilder()
    graph = net.build(reader(net, rms_norm(net, tokens(net))))
    assert not run_pass(graph, "smooth", net.samples(2), recipe="w8").details["smooth"]


def test_factors_do_not_fold_into_a_weight_with_one_scale():
    net = GraphBuilder()
    graph = net.build(reader(net, loud(net, tokens(net))))
    recipe = {"weights": {"bits": 8, "granularity": "tensor"}, "activations": {"dynamic": True}}
    assert not record(run_pass(graph, "smooth", net.samples(4, size=8), recipe=recipe))["folded"]


def test_no_more_samples_are_run_than_give_the_rows(monkeypatch):
    net = GraphBuilder()
    job = qcore.start(net.build(reader(net, tokens(net))), net.samples(40, size=4), recipe="float")
    runs, run = [], qcore.Executor.run
    monkeypatch.setattr(qcore.Executor, "run", lambda *given, **more: runs.append(1) or run(*given, **more))
    job.run_pass("smooth", rows=64)
    assert len(runs) == 64 // (4 * 4)


@pytest.mark.parametrize(("rules", "observer"), [([], "minmax"), ([{"activations": {"observer": "kl"}}], "kl")])
def test_a_smoothed_input_is_not_clipped_unless_a_rule_says_so(rules, observer):
    net = GraphBuilder()
    graph = net.build(reader(net, layer_norm(net, tokens(net))))
    recipe = {"extends": "int8", "activations": {"bits": 8}, "rules": rules}
    assert (
        qcore.quantize(graph, net.samples(8, 8), recipe, passes=["smooth"]).config.input("reader").observer == observer
    )


def test_a_range_that_is_taken_at_run_time_counts_the_padding():
    net = GraphBuilder()
    x, mask = tokens(net), net.input("batch", "tokens", name="attention_mask", dtype=torch.int64)
    graph = net.build(reader(net, x), net.op("Identity", mask))
    real = torch.arange(8) < torch.full((16, 1), 4)
    values = torch.randn(16, 8, WIDTH, generator=torch.Generator().manual_seed(0))
    feed = {x: values.where(real[..., None], values * OUTLIERS), mask: real.long()}
    job = qcore.start(graph, [feed], recipe="int8-dynamic")
    job.run_pass("smooth")
    (site,) = job.details["smooth"]
    assert site["gain_db"] > 6
