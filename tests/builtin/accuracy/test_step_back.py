"""Which mixes `step-back` takes, and how it measures them."""

import pytest
import torch

import qcore
from qcore.builtin.accuracy import by_file
from qcore.builtin.onnxruntime.backend import OnnxRuntime
from qcore.onnx.runner import OnnxRunner
from qcore.pipeline.runner import MissingRuntime
from qcore.testing import GraphBuilder


def chain(width, side):
    """Eleven layers. The middle one's weights for an empty channel are so large that the others round to zero."""
    net = GraphBuilder()
    x = net.input("batch", width, side, side)
    for index in range(11):
        weight = torch.linalg.qr(net.random(width, width))[0].contiguous()
        if index == 4:
            weight[0] = 0
        if index == 5:
            weight[:, 0] = 30
        x = net.op("Conv", x, weight[..., None, None], name=f"layer{index}")
    return net.build(x), net.samples(16)


def integer_layers(result):
    return [layer["name"] for layer in result.report["layers"] if layer["mode"] == "integer"]


@pytest.mark.parametrize(("width", "left"), [(32, 0), (128, 10)])
def test_integer_layers_stay_beside_a_float_one_only_if_they_pay_for_their_conversions(width, left):
    graph, feeds = chain(width, 8)
    assert len(integer_layers(qcore.quantize(graph, feeds, passes={"step-back": None}))) == 11
    result = qcore.quantize(graph, feeds)
    assert len(integer_layers(result)) == left
    assert sum(layer["weights"] == "int8 per channel" for layer in result.report["layers"]) == 10


@pytest.fixture
def runs(monkeypatch):
    """The feeds that went through ONNX Runtime, where any model counts as large enough for that."""
    feeds, run = [], OnnxRunner.run
    monkeypatch.setattr(OnnxRunner, "run", lambda self, feed: (feeds.append(feed), run(self, feed))[1])
    monkeypatch.setattr(by_file, "_FILE_COST", 0)
    monkeypatch.setattr(by_file, "_WEIGHT_COST", 0)
    return feeds


def test_running_the_file_leads_to_the_steps_that_simulating_it_does(runs, monkeypatch):
    graph, feeds = chain(128, 8)
    measured = qcore.quantize(graph, feeds).job
    assert runs

    def missing(self, file):
        raise MissingRuntime("it is not installed")

    monkeypatch.setattr(OnnxRuntime, "open", missing)
    simulated = qcore.quantize(graph, feeds).job
    assert list(measured.details["step-back"]) == list(simulated.details["step-back"]) == ["layer5"]


def test_a_file_whose_sums_depend_on_the_cpu_is_simulated(runs):
    job = qcore.quantize(*chain(128, 8), backend="onnxruntime:assume_vnni=true").job
    assert "layer5" in job.details["step-back"]
    assert not runs
