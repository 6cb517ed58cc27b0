import json
import shlex

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d, cosine_similarity

import qcore
from qcore.accuracy import FormatSearch
from qcore.testing import GraphBuilder, run_in_runtime, sqnr
from qcore_analyze import analyze

UNGUARDED = {"passes": [("step-back", None)]}


def by_name(analysis):
    return {layer["name"]: layer for layer in analysis.report["layers"]}


def joined(feeds):
    return {name: torch.cat([feed[name] for feed in feeds]) for name in feeds[0]}


@pytest.mark.parametrize("through", ["activations", "weights"])
@pytest.mark.parametrize("sensitive", [4, 15])
def test_the_sensitive_layer_of_twenty_is_first_with_the_error_it_would_have_had(deep, sensitive, through):
    graph, feeds = deep(sensitive, through)
    report = analyze(graph, feeds).report
    first = report["layers"][0]
    assert len(report["layers"]) == 20
    assert first["name"] == f"layer{sensitive}"
    assert min(("weights", "activations"), key=lambda side: first[f"{side}_effect_db"]) == through
    assert first["stepped_back"] == "weights int8 per channel, activations uint8 per tensor"
    assert first["reason"].startswith("stepped back")
    assert first["effect_db"] < 15 < report["verdict"]["sqnr_db"]


def test_each_figure_is_what_running_the_layer_by_hand_gives(deep):
    graph, feeds = deep(1, depth=3)
    recipe = {"extends": "int8", "rules": [{"name": "layer1", "activations": {"output_range": [0, 50]}}]}
    analysis = analyze(graph, [joined(feeds)], recipe=recipe, **UNGUARDED)
    result, row, feed = analysis.result, by_name(analysis)["layer1"], joined(analysis.result.job.held_out())
    layer, last = result.graph["layer1"], result.graph["layer2"]
    given, output = qcore.Executor(result.graph).run(feed, [layer.inputs[0], last.inputs[0]]).values()
    (simulated,) = result.run(feed, [last.inputs[0]]).values()
    weight, bias = (result.graph.constant(layer, index) for index in (1, 2))
    rounded = conv2d(given, result.config.input(layer, 1)(weight), bias, padding=1).relu()
    peaks = output.amax((0, 2, 3))
    assert row["sqnr_db"] == pytest.approx(sqnr(output, simulated), abs=0.02)
    assert row["cosine"] == pytest.approx(cosine_similarity(output.flatten(), simulated.flatten(), 0).item(), abs=1e-4)
    assert row["local_weights_db"] == pytest.approx(sqnr(output, rounded), abs=0.02)
    assert row["local_activations_db"] == pytest.approx(sqnr(output, result.config.input(last)(output)), abs=0.02)
    assert (row["min"], row["max"]) == pytest.approx((0, output.max().item()), rel=1e-3)
    assert row["clipped"] == pytest.approx((output > 50.1).float().mean().item(), rel=0.02)
    assert row["clipped"] > 0
    assert row["channel_spread"] == pytest.approx(float(peaks.max() / peaks.median()), rel=1e-3)
    assert row["width"] == 16


def test_the_effect_is_near_that_of_quantizing_only_that_layer(deep):
    graph, feeds = deep(depth=4)[0], [{"x": batch} for batch in torch.randn(3, 20, 16, 8, 8)]
    analysis = analyze(graph, [joined(feeds)], recipe="w8")
    result, feed = analysis.result, joined(analysis.result.job.held_out())
    (expected,) = qcore.Executor(result.graph).run(feed).values()
    for name, row in by_name(analysis).items():
        alone = qcore.QuantConfig()
        alone.set_input(name, 1, result.config.input(name, 1))
        (found,) = qcore.Executor(result.graph, alone).run(feed).values()
        assert row["effect_db"] == pytest.approx(sqnr(expected - expected.mean(0), found - expected.mean(0)), abs=3)
        assert row["activations_effect_db"] is None


def test_the_work_for_each_operation_does_not_grow_with_the_depth(deep, monkeypatch):
    calls, apply = [], qcore.Executor.apply
    monkeypatch.setattr(qcore.Executor, "apply", lambda *given: calls.append(1) or apply(*given))
    counts = []
    for depth in (6, 24):
        model = deep(depth=depth)
        calls.clear()
        analyze(*model, **UNGUARDED)
        counts.append(len(calls) / depth)
    assert counts[1] < 1.15 * counts[0]


@pytest.mark.parametrize("through", ["weights", "activations"])
def test_the_flag_to_try_next_gains_about_what_it_promises(deep, through):
    model = deep(1, through, depth=5, names=["layer0", "it's 1*"])
    verdict = analyze(*model, **UNGUARDED).report["verdict"]
    words = shlex.split(verdict["flags"])
    assert not verdict["passed"]
    assert through in verdict["findings"][0]
    assert (set(words[::2]), words[1]) == ({"--keep-float"}, "it's 1*")
    gain = analyze(*model, keep_float=words[1::2], **UNGUARDED).report["verdict"]["sqnr_db"] - verdict["sqnr_db"]
    assert gain == pytest.approx(float(verdict["advice"].split()[-2]), rel=0.3)
    assert gain > 10


def test_where_no_layer_stands_out_the_flag_raises_the_floor(deep):
    graph, feeds = deep(depth=40)
    verdict = analyze(graph, [joined(feeds)], min_sqnr=1).report["verdict"]
    flag, floor = verdict["flags"].split()
    assert flag == "--min-sqnr"
    assert float(floor) >= verdict["sqnr_db"] + 3


def encoder():
    net = GraphBuilder()
    table = net.op("Gather", net.random(2, 256), net.input("batch", 16, name="ids", dtype=torch.int64), name="table")
    value = net.linear(net.op("Add", table, net.input("batch", 16, 256)), 256, name="first")
    masked = net.op("Add", value, torch.tensor([0.0] * 200 + [-torch.inf] * 56))
    return net.build(net.linear(net.op("Softmax", masked), 256, name="second")), net.samples(2)


@pytest.mark.parametrize("recipe", ["int8", "float", "w8", "w8a16", "fp8", "int8-dynamic"])
def test_every_recipe_gives_a_report_and_a_dump(deep, recipe, tmp_path):
    for model in (encoder(), deep(depth=2)):
        analysis = analyze(*model, recipe=recipe)
        analysis.write_html(tmp_path / "report.html")
        analysis.dump(tmp_path / "dump")
        assert (analysis.report["layers"][0]["effect_db"] is None) == (recipe == "float")
        assert analysis.report["verdict"]["headline"] in str(analysis)


def test_an_add_that_rounds_has_a_row_and_a_pool_that_does_not_has_none():
    net = GraphBuilder()
    value = net.conv(net.input("batch", 16, 16, 16), 16, name="a")
    value = net.op("Add", net.conv(value, 16, name="b"), value, name="sum")
    graph = net.build(net.conv(net.op("MaxPool", value, kernel_shape=[2, 2]), 16, name="c"))
    rows = by_name(analyze(graph, net.samples(2)))
    assert sorted(rows, key=lambda name: rows[name]["depth"]) == ["a", "b", "sum", "c"]
    assert rows["sum"]["local_activations_db"] < 50
    assert rows["sum"]["local_weights_db"] is None


def test_a_model_without_layers_has_an_empty_table(tmp_path):
    net = GraphBuilder()
    analysis = analyze(net.build(net.op("Tanh", net.input("batch", 4))), net.samples())
    analysis.write_csv(tmp_path / "layers.csv")
    assert analysis.report["layers"] == []
    assert str(analysis).startswith("Nothing is quantized")


def read_dump(folder):
    index = json.loads((folder / "index.json").read_text())
    feed = {name: np.load(folder / "feed.npz")[f"input{at}"] for at, name in enumerate(index["inputs"])}
    return feed, {layer["name"]: dict(np.load(folder / layer["file"])) for layer in index["layers"]}


def test_integer_arithmetic_on_the_dump_gives_its_codes_and_so_does_the_runtime(deep, tmp_path):
    graph, feeds = deep(depth=3, names=["../../escape"])
    analysis = analyze(graph, feeds)
    analysis.dump(tmp_path / "a" / "b")
    feed, layers = read_dump(tmp_path / "a" / "b")
    assert {file.parent for file in tmp_path.rglob("*.npz")} == {tmp_path / "a" / "b"}
    assert np.array_equal(feed["x"], feeds[0]["x"][:1])
    for arrays in layers.values():
        assert (arrays["output_codes"].dtype, arrays["weight_codes"].dtype) == (np.uint8, np.int8)
        t = {name: torch.from_numpy(array).double() for name, array in arrays.items()}
        sums = conv2d(t["input0_codes"] - t["input0_zero_point"], t["weight_codes"], t["bias_codes"], padding=1)
        codes = (sums * t["bias_scale"].reshape(-1, 1, 1) / t["output_scale"]).round() + t["output_zero_point"]
        assert (codes.clamp(0, 255) == t["output_codes"]).double().mean() > 0.998
    analysis.result.export(tmp_path / "int8.onnx")
    (output,), (exact,) = (run_in_runtime(model, feed).values() for model in (tmp_path / "int8.onnx", graph))
    assert (output == torch.from_numpy(layers["layer2"]["simulated"])).double().mean() > 0.95
    np.testing.assert_allclose(layers["layer2"]["float"], exact, atol=1e-4)


@pytest.mark.parametrize("granularity", ["tensor", "row"])
def test_the_dump_has_the_codes_of_ranges_taken_at_run_time(granularity, tmp_path):
    recipe = {"extends": "int8-dynamic", "activations": {"granularity": granularity}}
    analyze(*encoder(), recipe=recipe).dump(tmp_path)
    arrays = read_dump(tmp_path)[1]["first"]
    sums = (arrays["input0_codes"].astype(int) - arrays["input0_zero_point"]) @ arrays["weight_codes"].astype(int)
    product = sums * arrays["input0_scale"] * arrays["weight_scale"] * arrays.get("input0_peaks", 1)
    np.testing.assert_allclose(product, arrays["simulated"], atol=1e-4)


def test_a_corrected_layers_effect_does_not_depend_on_the_batch_size():
    net = GraphBuilder()
    level = net.op("Add", net.input("batch", 64), torch.tensor(20.0))  # so that most of the error is its mean
    graph, feeds = net.build(net.op("Gemm", level, net.random(64, 64), net.random(64), name="fc")), net.samples(1, 128)
    with torch.inference_mode():
        found = [analyze(graph, feeds, recipe="w8", passes=["bias-correction"], batch_size=size) for size in (1, 32)]
    effects = [by_name(analysis)["fc"]["effect_db"] for analysis in found]
    assert effects == pytest.approx([found[0].report["outputs"][0]["varying_db"]] * 2, abs=2.5)


def test_it_prints_the_words_of_quantize_and_one_share_for_a_layer(deep):
    analysis = analyze(*deep(4, "activations"))
    lines = str(analysis).splitlines()
    assert next(line for line in str(analysis.result).splitlines() if line.startswith("Output")) in lines
    _, name, rest = analysis.report["verdict"]["findings"][-1].split('"')
    assert not by_name(analysis)[name]["stepped_back"]
    assert f"{by_name(analysis)[name]['share']:.1%}" in rest


def test_a_floor_that_step_back_has_missed_is_not_advised_again(deep, monkeypatch):
    monkeypatch.setattr(FormatSearch, "climb", lambda *arguments, **settings: None)
    graph, feeds = deep(depth=40)
    verdict = analyze(graph, [joined(feeds)], min_sqnr=90).report["verdict"]
    assert not verdict["passed"]
    assert verdict["flags"] is None


def test_an_output_with_a_task_is_advised_in_its_metric(deep):
    graph, feeds = deep(depth=40)
    verdict = analyze(graph, [joined(feeds)], judge=["*=spectrum:tolerance=0.9,window=16"]).report["verdict"]
    assert "SQNR of the spectrum" in verdict["headline"]
    assert verdict["flags"].startswith("--judge ")
