"""What the figures and the floor see."""

import math
from dataclasses import dataclass

import pytest
import torch

import qcore
from qcore.accuracy import Sqnr
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def fragile(net, x):
    """A layer whose input sits on a level that its bias takes away, which 8 bits cannot follow."""
    weight = net.random(256, 256, scale=1 / 16)
    return net.op("Add", net.op("MatMul", net.op("Add", x, torch.tensor(100.0)), weight), -100 * weight.sum(0))


def both_outputs(graph, result, feed, folder):
    result.export(folder / "out.onnx")
    return [next(iter(run_in_runtime(model, feed).values())) for model in (graph, folder / "out.onnx")]


@pytest.mark.parametrize("mask", [-1e4, -1e9, -torch.inf])
@pytest.mark.parametrize("added", [False, True])
def test_a_mask_in_an_output_hides_no_noise(mask, added, tmp_path):
    net = GraphBuilder()
    y = fragile(net, x := net.input("batch", 16, 256))
    masked = net.op(
        "Where", net.op("Greater", x, torch.tensor(1.0)), torch.tensor(mask), torch.tensor(0.0) if added else y
    )
    graph, (feed,) = net.build(net.op("Add", y, masked) if added else masked), net.samples(1)
    result = qcore.quantize(graph, net.samples(4))
    expected, found = (output[feed["x"] <= 1] for output in both_outputs(graph, result, feed, tmp_path))
    assert sqnr(expected, found) > 20
    assert result.report["outputs"][0]["sqnr_db"] == pytest.approx(sqnr(expected, found), abs=2)


@pytest.mark.parametrize("small", [1.0, 0.0])
def test_large_values_that_are_no_mask_keep_their_noise(small):
    reference, measure = torch.tensor([[1e6, 2e6, small]]), Sqnr()
    measure.accumulate(reference, reference * 1.01)
    assert measure.overall == pytest.approx(40, abs=0.01)


def test_layers_behind_a_selection_are_judged(tmp_path):
    net = GraphBuilder()
    x = net.input("batch", 16, 256)
    best = net.graph.add("TopK", [net.linear(x, 1), torch.tensor([16])], 2, axis=1).outputs[1]
    chosen = net.op("GatherElements", x, net.op("Expand", best, torch.tensor([1, 1, 256])), axis=1)
    graph = net.build(net.op("ReduceSum", fragile(net, chosen), torch.tensor([1])))  # the order does not matter
    result = qcore.quantize(graph, net.samples(8))
    assert sqnr(*both_outputs(graph, result, net.samples(1)[0], tmp_path)) > 20


def test_a_choice_that_is_also_a_result_is_really_compared():
    net = GraphBuilder()
    choice = net.op("ArgMax", fragile(net, net.input("batch", 16, 256)), axis=2, keepdims=0)
    label = net.op("Cast", choice, to=6)
    graph = net.build(label, net.linear(net.op("Gather", net.random(256, 32), choice), 32))
    result = qcore.quantize(graph, net.samples(4), passes={"step-back": None})
    assert result.report["outputs"][0]["agreement"] < 0.95


@dataclass
class Scale:
    factor: float

    def run(self, job):
        (layer,) = job.layers()
        job.graph.set_constant(layer, 1, job.graph.constant(layer, 1) * self.factor)


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, "failed"), (1.05, "passed"), (1.0001, "passed")])
def test_the_error_of_a_rewrite_counts_in_the_verdict(factor, verdict, tmp_path):
    net = GraphBuilder()
    graph, feeds = net.build(net.linear(net.input("batch", 32), 32, bias=False)), net.samples(32)
    result = qcore.quantize(graph, feeds, "w8", passes={qcore.PassEntry("scale", Scale): {"factor": factor}})
    for report in (result.report, result.export(tmp_path / "out.onnx").report):
        assert report["verdict"] == verdict
        assert any("After scale the float model has" in note for note in report["notes"]) == (factor > 1.01)
        if factor > 1.01:
            assert report["outputs"][0]["sqnr_db"] == pytest.approx(-20 * math.log10(factor - 1), abs=0.3)


def test_the_callers_inference_mode_changes_nothing(tmp_path):
    net = GraphBuilder()
    write_onnx(net.build(fragile(net, net.input("batch", 16, 256))), path := tmp_path / "model.onnx")
    feeds = net.samples(4)
    expected = qcore.quantize(path, feeds).report
    with torch.inference_mode():
        assert qcore.quantize(path, [{"x": feed["x"].clone()} for feed in feeds]).report == expected
    assert expected["details"]["step-back"]


def test_no_layer_steps_back_for_an_error_that_a_rewrite_made():
    net = GraphBuilder()
    graph, feeds = net.build(net.linear(net.input("batch", 128), 128, bias=False)), net.samples(32)
    report = qcore.quantize(graph, feeds, passes={qcore.PassEntry("scale", Scale): {"factor": 1.2}}).report
    assert (report["verdict"], report["details"].get("step-back")) == ("failed", None)
    assert report["remedies"][0].startswith("without the passes that change the float model")
