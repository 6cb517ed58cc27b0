"""Balanced rounding, bias correction, channel scaling and stepping back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcore
from qcore.builtin.calibrate.rounding import balanced_codes
from qcore.testing import GraphBuilder, assert_keeps_function, assert_matches_runtime, run_in_runtime, sqnr


def decibels(result):
    return result.report["outputs"][0]["sqnr_db"]


@given(st.integers(0, 999), st.integers(1, 40))
def test_balanced_codes_cancel_their_errors_and_stay_within_a_step(seed, length):
    steps = GraphBuilder(seed=seed).random(6, length, scale=30)
    errors = balanced_codes(steps) - steps
    assert errors.abs().max() < 1
    assert errors.sum(-1).abs().max() <= 0.501


def test_balanced_rounding_helps_on_smooth_images():
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 8, 8, 8), 8, pads=[0] * 4))
    images = net.random(16, 8, 1, 1) + net.random(16, 8, 8, 8, scale=0.1)
    nearest = qcore.quantize(graph, images, "w8", passes=[("balance-rounding", None)])
    assert decibels(qcore.quantize(graph, images, "w8")) > decibels(nearest) + 6


@pytest.mark.parametrize("kind", ["Conv", "MatMul"])
def test_bias_correction_removes_the_mean_error_and_adds_a_bias_where_there_was_none(kind):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    net = GraphBuilder()
    x = net.input("batch", 32, 4, 32)
    graph = net.build(net.conv(x, 16, 1, bias=False) if kind == "Conv" else net.linear(x, 16, bias=False))
    data, recipe = 3 + net.random(32, 32, 4, 32, scale=0.3), {"weights": {"bits": 4}}
    corrected = qcore.quantize(graph, data, recipe, passes=["bias-correction"])
    # The mean is ten times the spread, so the error falls to a tenth.
    assert decibels(corrected) == pytest.approx(decibels(qcore.quantize(graph, data, recipe)) + 20, abs=4)
    assert_matches_runtime(corrected, [{"x": data[:2]}], min_sqnr=90)


def outlying(layers, sensitive, by_channel, width=128):
    """A chain in which one layer's input has a huge channel, or a huge row, that the rest of the chain ignores."""
    net = GraphBuilder()
    x = net.input("batch", 16, width)
    for index in range(layers):
        weight = torch.linalg.qr(net.random(width, width))[0].contiguous()
        sizes = torch.ones(width if by_channel else (16, 1))
        sizes[0] = 300 if index == sensitive else 1
        x = net.op("Mul", x, sizes) if index == sensitive else x
        x = net.op("MatMul", x, weight / sizes[:, None] if by_channel else weight, name=f"layer{index}")
        x = net.op("Div", x, sizes) if index == sensitive and not by_channel else x
    return net, net.build(x), x


def test_an_outlying_channel_is_scaled_and_the_layer_keeps_its_kernel():
    net, graph, y = outlying(6, 3, by_channel=True)
    result, (unseen,) = qcore.quantize(graph, net.samples()), net.samples(1)
    assert result.report["details"] == {"scale-channels": ["layer3"]}
    assert (
        sqnr(
            run_in_runtime(graph, unseen)[y],
            run_in_runtime(assert_matches_runtime(result, [unseen], min_sqnr=30), unseen)[y],
        )
        > 25
    )
    assert (
        len(assert_keeps_function(graph, "scale-channels:layers=*", net.samples(2)).graph.operations)
        == len(graph.operations) + 1
    )


def test_only_the_layer_to_blame_is_stepped_back_by_the_cheapest_step_and_the_summary_says_why():
    net, graph, _ = outlying(12, 7, by_channel=False, width=512)
    result = qcore.quantize(graph, net.samples(), passes=["step-back:rounds=3"])
    assert result.report["details"]["step-back"] == {"layer7": "dynamic ranges per row"}
    assert decibels(result) > 25
    assert result.report["layers"][7]["reason"].startswith("stepped back to dynamic ranges per row, as")
    assert_matches_runtime(result, net.samples(1), min_sqnr=28)


def test_stepping_back_costs_sweeps_in_proportion_to_the_graph(monkeypatch):
    counts, apply = [], qcore.Executor.apply
    monkeypatch.setattr(qcore.Executor, "apply", lambda *arguments: (counts.append(1), apply(*arguments))[1])

    def cost(layers, feeds):
        net, graph, _ = outlying(layers, 1, by_channel=False)
        counts.clear()
        qcore.quantize(graph, net.samples(feeds))
        return len(counts)

    assert cost(16, 4) <= 2.2 * cost(8, 4)
    assert cost(8, 8) <= 2.2 * cost(8, 4)


def test_a_floor_that_only_float_reaches_is_still_reached():
    net, graph, _ = outlying(3, 1, by_channel=False)
    result = qcore.quantize(graph, net.samples(), min_sqnr=110)
    assert decibels(result) >= 110
    assert not result.report["warnings"]


def test_a_recipe_that_pins_a_format_only_warns():
    net, graph, _ = outlying(3, 1, by_channel=False)
    result = qcore.quantize(graph, net.samples(), {"extends": "int8", "weights": {"bits": 3}})
    assert {layer["weights"] for layer in result.report["layers"]} == {"int3 per channel"}
    assert "below the floor" in str(result)


def test_an_output_chosen_by_argmax_is_judged_by_its_scores():
    net, graph, scores = outlying(3, 1, by_channel=False)
    graph.outputs.clear()
    result = qcore.quantize(net.build(net.op("ArgMax", scores, axis=-1)), net.samples())
    assert list(result.report["details"]["step-back"]) == ["layer1"]
    assert result.report["outputs"][0]["agreement"] > 0.9


def test_a_model_that_draws_random_numbers_is_compared_on_the_same_draw():
    net = GraphBuilder()
    hidden = net.linear(net.input("batch", 16, 128), 128)
    graph = net.build(net.linear(net.op("Add", hidden, net.op("RandomNormalLike", hidden)), 128))
    result = qcore.quantize(graph, net.samples())
    assert [layer["mode"] for layer in result.report["layers"]] == ["dynamic", "dynamic"]
    assert 30 < decibels(result) < 50


#: They need a folder of labels, and a Q/DQ model.
NOT_FOR_ANY_RUN = {"labels", "keep-scales"}


@pytest.mark.parametrize("name", sorted(set(qcore.Registry(discover=False).names(qcore.PassEntry)) - NOT_FOR_ANY_RUN))
def test_every_pass_runs_at_its_defaults_with_no_compiler_and_a_layer_of_zeros(name, monkeypatch):
    monkeypatch.setenv("PATH", "")
    net = GraphBuilder()
    x = net.input("batch", 8, 8, 8)
    dead = net.conv(net.op("Relu", net.op("Conv", x, torch.zeros(8, 8, 1, 1))), 8)
    graph, feeds = net.build(y := net.linear(net.op("Add", dead, net.conv(x, 8)), 8)), net.samples()
    result = qcore.quantize(graph, feeds, {"extends": "int8", "activations": {"bits": 8}}, passes=[name])
    assert all(((q.scale > 0) & q.scale.isfinite()).all() for q in result.config.quantizers())
    assert sqnr(run_in_runtime(graph, feeds[0])[y], result.run(feeds[0])[y]) > 28


def test_an_outlying_channel_is_scaled_before_a_static_range_too():
    net, graph, _ = outlying(1, 0, by_channel=True)
    feeds, recipe = net.samples(), {"extends": "int8", "activations": {"dynamic": False}}
    scaled, plain = (qcore.quantize(graph, feeds, recipe, passes=p) for p in ((), {"scale-channels": None}))
    assert scaled.report["layers"][0]["mode"] == "integer"
    assert decibels(scaled) > decibels(plain) + 10


def test_a_layer_behind_a_relu_that_seldom_opens_loses_nothing_by_channel_scaling():
    """As in a detection transformer. Its zeros are exact, so there is little noise to move into the weights."""
    net = GraphBuilder()
    hidden = net.op("MatMul", net.input("batch", 32, 64), net.random(64, 512, scale=1 / 8))
    sparse = net.op("Mul", net.op("Relu", net.op("Sub", hidden, torch.tensor(2.5))), net.random(512).exp())
    graph, feeds = net.build(net.linear(sparse, 128, bias=False, name="layer")), net.samples(16)
    recipe = {"extends": "int8", "rules": [{"position": "first", "weights": {"quantize": False}}]}
    scaled, plain = (
        qcore.quantize(graph, feeds, recipe, passes={"step-back": None, "scale-channels": options})
        for options in ({"min_gain": 0}, None)
    )
    assert decibels(scaled) > decibels(plain) - 1
