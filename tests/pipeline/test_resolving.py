"""Which passes a run gets without naming them, and what a plugin can put in their place."""

from dataclasses import dataclass, replace

import pytest
import torch

import qcore
from qcore.pipeline.backend import load_backend
from qcore.quant import Format, Rule
from qcore.testing import GraphBuilder


@pytest.fixture
def graph():
    net = GraphBuilder(opset=11)
    hidden = net.op("Tanh", net.linear(net.input("batch", 64), 64, bias=False, name="first"), name="tanh")
    return net.build(net.linear(hidden, 64, bias=False, name="second"))


@dataclass
class Note:
    text: str = ""

    def run(self, job):
        job.notes.append(f"{self.text}, at opset {job.graph.opset}")


def test_the_load_stage_has_run_when_a_job_starts(graph):
    note = qcore.PassEntry("note", Note, "load", after="convert-opset")
    job = qcore.start(graph, recipe="w8", outputs=["tanh"], passes=[(note, {"text": "seen"})])
    assert job.notes == ["seen, at opset 13"]
    assert [layer.name for layer in job.layers()] == ["first"]
    assert {"place", "calibrate"} <= set(job.pending)
    assert not job.history


@pytest.mark.parametrize(("package", "notes"), [("script:note", 1), ("an-installed-package", 0)])
def test_a_pass_joins_a_run_unasked_only_if_a_script_registered_it(graph, package, notes):
    entry = qcore.PassEntry("note", Note, implied=lambda request, recipe, target: {"text": target.name})
    registry = qcore.Registry([entry])
    registry.plugins[-1].package = package
    report = qcore.quantize(graph, recipe="w8", registry=registry).report
    assert report["notes"].count("onnxruntime, at opset 13") == notes


def test_a_recipe_can_bring_its_own_placement(graph):
    @dataclass
    class SpareTheFirst:
        def plan(self, job, rules):
            return job.build_pass("place").plan(job, [*rules, Rule(("first",), weights=Format(quantize=False))])

        def run(self, job):
            job.notes.append("placed")

    result = qcore.quantize(graph, recipe="w8", passes=[qcore.PassEntry("spare", SpareTheFirst, "place")])
    assert [layer["mode"] for layer in result.report["layers"]] == ["float", "weight-only"]


@pytest.mark.parametrize(
    ("settings", "package"),
    [
        ({"backend": "gguf"}, "qcore-transformers"),
        ({"backend": "mnn"}, "qcore-targets"),
        ({"passes": ["smooth"]}, "qcore-equalize"),
        ({"recipe": "w4"}, "qcore-blocktune"),
        ({"plan": qcore.FilePlan("m.rknn")}, "qcore-targets"),
        ({"model": torch.nn.ReLU()}, "qcore-fxfront"),
    ],
)
def test_what_is_missing_names_its_package(graph, settings, package):
    with pytest.raises(qcore.InputError, match=package):
        qcore.start(**{"model": graph, "recipe": "w8"} | settings, registry=qcore.Registry(discover=False))


@pytest.mark.parametrize(
    ("model", "is_name"),
    [("timm/resnet18.a1_in1k", True), ("here/net@main", True), ("here/net", False), ("away/net.onnx", False)],
)
def test_only_a_name_on_the_hub_asks_for_the_plugin_that_reads_it(tmp_path, monkeypatch, model, is_name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(qcore.InputError, match="does not exist") as refusal:
        qcore.load(model, registry=qcore.Registry(discover=False))
    assert ("Hub needs the package qcore-transformers" in str(refusal.value)) == is_name


@pytest.mark.parametrize("name", ["absorb-bias", "awq", "rotate"])
def test_a_retired_pass_is_said_to_be_removed(graph, name):
    with pytest.raises(qcore.InputError, match=f'^the pass "{name}" was removed from qcore; leave it out$'):
        qcore.start(graph, recipe="w8", passes=[name])


def test_a_default_recipe_does_without_plugins_and_names_them(graph, monkeypatch):
    registry, feeds = qcore.Registry(discover=False), [{"x": torch.ones(2, 64)}]
    target = qcore.start(graph, feeds, registry=registry).target
    monkeypatch.setattr(type(load_backend("onnxruntime", registry)), "target", replace(target, recipe="int8-npu"))
    job = qcore.start(graph, feeds, registry=registry)
    assert job.recipe.name == "int8-npu without equalize-activations and gptq"
    assert "ranges-by-effect" in job.pending
    assert any("install qcore-equalize and qcore-blocktune" in note for note in job.notes)
    with pytest.raises(qcore.InputError, match="qcore-equalize, which is not installed"):
        qcore.start(graph, feeds, recipe="int8-npu", registry=registry)
