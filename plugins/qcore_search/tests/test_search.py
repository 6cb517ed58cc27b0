import math
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import qcore
from qcore.onnx import OnnxRunner, QdqWriter, write_onnx
from qcore.testing import GraphBuilder, run_in_runtime, runtime_kernels, sqnr
from qcore_search import BoundNotMet, search, write_recipe


def found(result):
    return result.report["details"]["search"]


def file_sqnr(result, graph, feeds, folder):
    result.export(path := folder / "model.onnx")
    feed = {name: torch.cat([feed[name] for feed in feeds]) for name in feeds[0]}
    (expected,), (given,) = (run_in_runtime(model, feed).values() for model in (graph, path))
    return sqnr(expected, given)


@pytest.mark.parametrize("sensitive", [3, 11, 17])
def test_the_sensitive_layer_is_raised_and_at_most_one_more(deep, sensitive, tmp_path):
    graph, feeds = deep(sensitive)
    result = search(graph, feeds, min_sqnr=16)
    assert found(result)["trials"][0]["figure"] < 11
    assert f"layer{sensitive}" in found(result)["changed"]
    assert file_sqnr(result, graph, feeds, tmp_path) >= 16
    assert runtime_kernels(tmp_path / "model.onnx")["QLinearConv"] >= 18


def test_a_bound_that_the_recipe_meets_changes_nothing(deep):
    result = search(*deep(depth=4), min_sqnr=15)
    assert found(result)["changed"] == {}
    assert len(found(result)["trials"]) == 1


def test_more_channels_are_scaled_before_any_layer_loses_its_kernel(encoder, tmp_path):
    result = search(*encoder, min_sqnr=27, passes=["scale-channels:min_gain=1"])
    assert found(result)["trials"][0]["figure"] < 20
    assert "linear1" in result.recipe.passes["scale-channels"]["layers"]
    assert [layer["mode"] for layer in result.report["layers"][1:]] == ["dynamic"] * 4
    assert file_sqnr(result, *encoder, tmp_path) >= 27


def test_the_recipe_file_gives_the_same_bytes(encoder, tmp_path):
    result = search(*encoder, min_sqnr=36)
    assert found(result)["changed"]
    write_recipe(result.recipe, tmp_path / f"{result.recipe.name}.toml")
    result.export(tmp_path / "first.onnx")
    qcore.quantize(*encoder, recipe=tmp_path / f"{result.recipe.name}.toml").export(tmp_path / "second.onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()


def test_the_scaled_layers_do_not_depend_on_the_formats_chosen(encoder):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    result = search(*encoder, min_sqnr=5, minimize="size")
    assert found(result)["changed"]["linear1"].startswith("4-bit")
    assert result.report["details"]["scale-channels"] == ["linear1"]


def test_minimizing_size_spends_a_loose_bound_on_four_bits(encoder, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    sizes = []
    for bound in (5, 17, 45):
        result = search(*encoder, min_sqnr=bound, minimize="size")
        assert file_sqnr(result, *encoder, tmp_path) >= bound
        sizes.append((tmp_path / "model.onnx").stat().st_size / (4 * 256 * 256))
    assert sizes[0] < 0.62
    assert sizes[0] < sizes[1] < 1 < sizes[2] < 2.2


def test_formats_limits_where_layers_are_moved_to(deep, tmp_path):
    graph, feeds = deep(2, depth=6)
    result = search(graph, feeds, min_sqnr=22, formats=["16-bit"])
    assert found(result)["changed"] == {"layer2": "16-bit", "layer3": "16-bit"}
    assert file_sqnr(result, graph, feeds, tmp_path) >= 22


def test_only_what_the_backend_can_express_is_chosen(encoder):
    result = search(*encoder, min_sqnr=50, minimize="size", backend="onnxruntime:opset=18")
    assert "float" in found(result)["changed"].values()
    assert not any("bit" in format for format in found(result)["changed"].values())


def test_a_residual_add_is_raised_where_its_grid_is_to_blame(tmp_path):
    net = GraphBuilder()
    value = net.conv(net.conv(net.input("batch", 16, 16, 16), 16), 16)
    value = net.op("Add", net.op("Add", net.conv(value, 16), value), torch.tensor([0.0] * 15 + [400]).reshape(-1, 1, 1))
    value = net.op("Conv", value, net.random(16, 16, 1, 1) * torch.tensor([1.0] * 15 + [0]).reshape(-1, 1, 1))
    graph, feeds = net.build(net.conv(net.conv(value, 16), 16)), net.samples(4)
    result = search(graph, feeds, min_sqnr=27)
    assert not found(result)["trials"][0]["met"]
    assert file_sqnr(result, graph, feeds, tmp_path) >= 27
    assert runtime_kernels(tmp_path / "model.onnx")["QLinearConv"] >= 4


def test_what_the_user_keeps_float_or_pins_is_left_alone(deep):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    recipe = {"extends": "int8", "rules": [{"name": "layer3", "weights": {"bits": 8}}]}
    result = search(*deep(depth=4), min_sqnr=1, minimize="size", keep_float=["layer0"], recipe=recipe)
    weights = [layer["weights"].split()[0] for layer in result.report["layers"]]
    assert weights == ["float", "int4", "int4", "int8"]


def test_the_metric_gets_a_model_to_call_a_logarithmic_number_of_times(deep, tmp_path):
    graph, feeds = deep()
    (name,), calls = graph.outputs, []
    expected = run_in_runtime(graph, feeds[0])[name]

    def metric(model):
        calls.append(model)
        assert torch.equal(model(feeds[0]["x"].double().numpy())[name], model(feeds[0])[name])
        return -(model(feeds[0])[name] - expected).norm() / expected.norm()

    result = search(graph, feeds, metric=metric, max_drop=0.01)
    assert 3 <= len(calls) <= 3 + math.ceil(math.log2(4 * 20))
    assert file_sqnr(result, graph, feeds[:1], tmp_path) >= 40
    assert any(layer["weights"] != "float" for layer in result.report["layers"])


def test_the_bound_is_confirmed_on_samples_that_the_ranking_did_not_see(deep, monkeypatch):
    from qcore.accuracy.search import noise
    from qcore_search.exported import Exported

    ranked, confirmed, output_noise, call = set(), set(), noise.output_noise, Exported.__call__

    def ranking(executor, configs, feeds, outputs):
        ranked.update(float(sample.sum()) for feed in feeds for sample in feed["x"])
        return output_noise(executor, configs, feeds, outputs)

    def confirming(model, feed):
        confirmed.update(float(sample.sum()) for sample in feed["x"])
        return call(model, feed)

    monkeypatch.setattr(noise, "output_noise", ranking)
    monkeypatch.setattr(Exported, "__call__", confirming)
    graph, feeds = deep(1, depth=4)
    search(graph, feeds[:1], min_sqnr=25)
    assert len(ranked) == len(confirmed) == 2
    assert not ranked & confirmed


@dataclass(frozen=True)
class Faulty:
    """A backend whose writer is at odds with the simulation: it spoils any model with a quantized first layer."""

    target = qcore.Target("faulty")

    def write(self, graph, config, path, registry):
        config = config.copy()
        if weight := config.input("layer0", 1):
            weight.codes = -weight.encode(graph.constant(graph["layer0"], 1))
        write_onnx(QdqWriter(graph, config, self.target, registry).lower(), path)
        return []

    def open(self, file):
        return OnnxRunner(file, stand_in=True)


def test_it_is_the_file_that_is_measured_and_not_the_simulation(deep):
    registry = qcore.Registry([qcore.BackendEntry("faulty", Faulty)])
    result = search(*deep(depth=3), min_sqnr=10, backend="faulty", registry=registry)
    assert found(result)["changed"]["layer0"] == "float"


@dataclass(frozen=True)
class Foreign:
    target = replace(Faulty.target, name="foreign")

    def write(self, graph, config, path, registry):
        Path(path).write_text(repr(sorted((port, str(q.spec)) for port, q in config.items())))
        return []


def test_a_file_that_cannot_be_run_is_simulated_and_the_user_is_told(deep):
    registry = qcore.Registry([qcore.BackendEntry("foreign", Foreign)])
    result = search(*deep(1, depth=4), min_sqnr=25, backend="foreign", registry=registry)
    assert found(result)["simulated"]
    assert "in simulation" in str(result)


def test_a_discrete_output_is_judged_by_the_scores_behind_it(deep):
    graph, feeds = deep(1, depth=4)
    (scores,) = graph.outputs
    graph.outputs = {graph.add("ArgMax", [scores], axis=1).outputs[0]: qcore.ValueType(torch.int64, (None,) * 4)}
    result = search(graph, feeds, min_sqnr=25)
    assert "layer1" in found(result)["changed"]
    assert list(result.graph.outputs) == list(graph.outputs)


def test_a_bound_out_of_reach_raises_with_the_best_figure(deep):
    with pytest.raises(BoundNotMet, match="bound of 90 dB cannot be met") as caught:
        search(*deep(depth=3), min_sqnr=90, formats=["weight-only"])
    assert 25 < caught.value.best < 60
    assert caught.value.best == max(trial["figure"] for trial in found(caught.value.result)["trials"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give one bound"),
        ({"min_sqnr": 20, "metric": len, "max_drop": 1}, "give one bound"),
        ({"metric": len}, "give one bound"),
        ({"min_sqnr": 20, "max_drop": 1}, "give one bound"),
        ({"min_sqnr": 20, "max_size": 9}, "give one bound"),
        ({"max_size": "9 lb"}, "no size"),
        ({"min_sqnr": math.nan}, "finite number"),
        ({"metric": "accuracy", "max_drop": 1}, "must be a function"),
        ({"metric": lambda model: "good", "max_drop": 1}, "one number, not a str"),
        ({"metric": lambda model: math.nan, "max_drop": 1}, "float model is not a finite"),
        ({"metric": lambda model: 1 / 0, "max_drop": 1}, "failed with ZeroDivisionError"),
        ({"metric": lambda model: model({"y": 0}), "max_drop": 1}, 'lacks the input "x"'),
        ({"min_sqnr": 20, "minimize": "sise"}, 'did you mean "size"'),
        ({"min_sqnr": 20, "formats": ["flot"]}, 'did you mean "float"'),
        ({"min_sqnr": 20, "recipe": "fp8"}, 'cannot start from the recipe "fp8"'),
        ({"min_sqnr": 20, "samples": 1}, "at least two"),
    ],
)
def test_a_wrong_request_names_its_cause(deep, settings, message):
    with pytest.raises(qcore.InputError, match=message):
        search(*deep(depth=1), **settings)


@pytest.mark.skipif(not find_spec("qcore_targets"), reason="the backend is another plugin's")
def test_a_float_file_with_a_table_is_judged_with_its_rounding(deep, caplog):
    graph, feeds = deep(1, depth=4)
    with torch.inference_mode():
        result = search(graph, feeds, min_sqnr=25, backend="ncnn")
    assert sqnr(*run_in_runtime(graph, feeds[0]).values(), *result.run(feeds[0]).values()) > 24
    assert "ranges taken at run time" not in caplog.text


def test_a_bound_on_size_is_met_and_a_larger_one_buys_accuracy(encoder, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    ratios = []
    for most in (170_000, "220 kB", "0.4MB"):
        result = search(*encoder, max_size=most)
        ratios.append(file_sqnr(result, *encoder, tmp_path))
        assert 0.75 * found(result)["bound"] < (tmp_path / "model.onnx").stat().st_size <= found(result)["bound"]
    assert ratios[0] + 1 < ratios[1] < ratios[2] - 10


def test_a_size_out_of_reach_names_the_smallest_file(encoder):
    with pytest.raises(BoundNotMet, match=r"smallest file has 1[34]"):
        search(*encoder, max_size="100kB")


def test_a_metric_of_the_judge_is_a_bound(encoder, tmp_path):
    result = search(*encoder, judge="*=embedding:tolerance=0.00003")
    result.export(tmp_path / "model.onnx")
    (expected,), (given,) = (run_in_runtime(m, encoder[1][0]).values() for m in (encoder[0], tmp_path / "model.onnx"))
    assert found(result)["changed"]
    assert 1 - torch.cosine_similarity(expected.double(), given.double(), -1).mean() < 0.00003
    assert result.report["outputs"][0]["metric"] == "embedding"


def test_ten_times_the_layers_cost_at_most_twelve_times_the_work(deep, monkeypatch):
    calls, apply = [], qcore.Executor.apply
    monkeypatch.setattr(qcore.Executor, "apply", lambda *arguments: (calls.append(1), apply(*arguments))[1])

    def work(depth):
        graph, feeds = deep(1, depth=depth, side=4)
        calls.clear()
        trials = len(found(search(graph, feeds[:2], min_sqnr=15))["trials"])
        assert trials <= 10
        return len(calls) / trials

    assert work(40) <= 12 * work(4)
