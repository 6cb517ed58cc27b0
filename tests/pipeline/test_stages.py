"""Choosing a frontend, whose fault a failure is, and what one pass may expect of the others."""

from dataclasses import dataclass

import pytest
import torch

import qcore
from qcore import InputError
from qcore.execute import Frontier
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder


def chain(layers=4, sensitive=1):
    """Convs, of which one has a huge channel that the next ignores."""
    net = GraphBuilder()
    value = net.input("batch", 16, 8, 8)
    for index in range(layers):
        weight = net.random(16, 16, 3, 3, scale=0.02)
        weight[:, :, 1, 1] += torch.eye(16)
        weight[0] *= 300 if index == sensitive else 1
        weight[:, 0] *= index - 1 != sensitive
        value = net.op("Conv", value, weight, net.random(16, scale=0.1), pads=[1] * 4, name=f"layer{index}")
    return net.build(value), net.samples(8, 4)


def frontend(name, confidence):
    @dataclass
    class Named:
        depth: int = 1

        def load(self, source, data):
            return qcore.Graph(name=f"{name}{self.depth}")

    return qcore.FrontendEntry(name, Named, lambda source: confidence)


@pytest.mark.parametrize(("a", "z", "winner"), [(0.5, True, "z1"), (0.8, 0.3, "a1"), (False, 0.2, "z1")])
def test_the_surest_frontend_reads_a_model(a, z, winner):
    assert qcore.load("model.bin", registry=qcore.Registry([frontend("a", a), frontend("z", z)])).name == winner


def test_a_tie_between_frontends_is_for_the_user_to_settle():
    registry = qcore.Registry([frontend("a", True), frontend("z", True)])
    with pytest.raises(InputError, match=r'"a" and "z" .* --frontend'):
        qcore.load("model.bin", registry=registry)
    assert qcore.load("model.bin", frontend="z:depth=3", registry=registry).name == "z3"


@pytest.mark.parametrize("as_file", [False, True])
def test_a_misspelt_keyword_is_named_as_one(as_file, tmp_path):
    graph, feeds = chain(1)
    write_onnx(graph, tmp_path / "model.onnx")
    with pytest.raises(InputError, match='there is no argument "min_snqr"; did you mean "min_sqnr"'):
        qcore.quantize(tmp_path / "model.onnx" if as_file else graph, feeds, min_snqr=30)


@pytest.mark.parametrize("constant", [False, True], ids=["run", "folded"])
@pytest.mark.parametrize(
    ("kernel", "error"),
    [
        (lambda x: torch.empty(1 << 50), MemoryError),
        (lambda x: x.no_such_method(), AttributeError),
        (lambda x: x @ torch.ones(7, 7), InputError),
    ],
)
def test_only_inputs_that_do_not_fit_a_kernel_are_the_users_fault(kernel, error, constant, monkeypatch):
    net = GraphBuilder()
    x = net.input(4)
    graph = net.build(net.op("Add", x, net.op("Softplus", net.random(4) if constant else x)))
    monkeypatch.setattr("qcore.builtin.operators.activations.softplus", kernel)
    if constant and error is InputError:  # it may be in a branch that never runs
        assert len(qcore.quantize(graph, recipe="float").graph.operations) == 2
        return
    with pytest.raises(error) as caught:
        qcore.quantize(graph, None if constant else net.samples(), "float")
    assert "Softplus" in str([caught.value, getattr(caught.value, "__notes__", "")])


@pytest.mark.parametrize("count", [2, 9, 40, 256])
def test_bias_correction_sees_no_sample_that_is_held_out(count, monkeypatch):
    net, seen, start = GraphBuilder(), [], Frontier.__init__
    graph = net.build(net.conv(net.input("batch", 32, 4, 4), 32))

    def recording(frontier, streams, feeds):
        seen.extend(float(feed["x"].sum()) for feed in feeds)
        start(frontier, streams, feeds)

    monkeypatch.setattr(Frontier, "__init__", recording)
    job = qcore.start(graph, net.samples(count, 1))
    qcore.finish(job)
    assert seen
    assert set(seen).isdisjoint(float(feed["x"].sum()) for feed in job.held_out())


def test_a_users_rule_stays_whatever_its_reason_says(tmp_path):
    graph, feeds = chain()
    rule = {"name": "layer3", "weights": "float", "reason": "stepped back to float by me", "optional": True}
    qcore.quantize(graph, feeds, {"extends": "int8", "rules": [rule]}).save(tmp_path / "run.qcore")
    again = qcore.quantize(tmp_path / "run.qcore", feeds, min_sqnr=-9)
    reasons = [layer["reason"] for layer in again.report["layers"]]
    assert [reason for reason in reasons if reason.startswith("stepped back")] == [rule["reason"]]


@pytest.mark.parametrize("stage", ["place", "tune"])
def test_what_a_strangers_pass_chose_survives_the_step_back(stage):
    chosen = {}

    @dataclass
    class Choose:
        def run(self, job):
            weight = job.graph.constant(job.graph["layer4"], 1)
            chosen["weight"] = qcore.Quantizer(qcore.QuantSpec(bits=7, granularity="channel")).fit(weight)
            chosen["weight"].codes = chosen["weight"].encode(weight * 0.999)
            job.config.set_input("layer4", 1, chosen["weight"])
            job.config.input("layer0").set_range(-5, 5)
            if stage == "tune":
                job.config.corrections["layer5"] = chosen["shift"] = torch.full((16,), 1e-3)

    step = qcore.PassEntry("choose", Choose, stage, after=["place", "bias-correction"])
    result = qcore.quantize(*chain(6), passes=[step])
    assert "layer1" in result.report["details"]["step-back"]
    assert result.config.input("layer4", 1).spec.bits == 7
    assert result.config.input("layer4", 1).codes is chosen["weight"].codes
    assert float(result.config.input("layer0").scale) == pytest.approx(10 / 255)
    assert stage == "place" or result.config.corrections["layer5"] is chosen["shift"]
