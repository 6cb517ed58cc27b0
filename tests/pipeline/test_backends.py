"""What a stranger's backend may be: weight-only, a folder, several files, its own ending, recipe and number format."""

import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch

import qcore
from qcore import cli
from qcore.onnx import QdqWriter, to_onnx, write_onnx
from qcore.pipeline import Findings, MissingRuntime
from qcore.testing import GraphBuilder, check_backend, sqnr


class Squares(qcore.NumberFormat):
    name = "squares"
    defaults: ClassVar = {"bits": 6}

    def limits(self, spec):
        return -31, 31

    def encode(self, spec, x, scale, zero_point):
        return (x / scale).abs().sqrt().copysign(x).round().clamp(-31, 31)

    def decode(self, spec, codes, scale, zero_point):
        return codes * codes.abs() * scale


@dataclass(frozen=True)
class Arrays:
    """Codes in one file and scales in another. Its runtime puts them into the float graph."""

    forgets_squares: bool = False
    installed: bool = True

    companions = ("*.txt",)

    @property
    def target(self):
        return qcore.Target("arrays", formats=frozenset({"int", "squares"}), weight_only=True)

    def files(self, path):
        return [path / "codes", path / "more" / "scales"] if path.is_dir() else [path, path.with_suffix(".scales")]

    def write(self, graph, config, path, registry):
        codes, scales = {}, {}
        for port, quantizer in config.items():
            weight = graph.constants[port.value(graph)]
            scale, zero_point = quantizer.grid(weight)
            is_squares = quantizer.spec.format.name == "squares" and not self.forgets_squares
            codes[port.operation] = (quantizer.encode(weight) - zero_point).to(torch.int8), is_squares
            scales[port.operation] = scale
        for file, content in zip(self.files(path), (codes, scales), strict=True):
            file.parent.mkdir(exist_ok=True)
            torch.save(content, file)
        self.files(path)[0].with_suffix(".txt").write_text("for the vendor's tools")
        return ["Written as arrays."]

    def check(self, file):
        return Findings(files=self.files(file.path))

    def open(self, file):
        if not self.installed:
            raise MissingRuntime("install arrays")
        graph, (stored, scales) = file.graph.copy(), map(torch.load, self.files(file.path))
        for name, (codes, is_squares) in stored.items():
            graph.set_constant(graph[name], 1, codes * scales[name] * (codes.abs() if is_squares else 1))
        return InTorch(graph)


@dataclass
class InTorch(qcore.Runner):
    graph: qcore.Graph
    runtime: str = "torch"

    def run(self, feed):
        return qcore.Executor(self.graph).run(feed)


@dataclass(frozen=True)
class Blind:
    """It has only what every backend must."""

    target = qcore.Target("blind", weight_only=True)

    def write(self, graph, config, path, registry):
        path.write_text("a vendor's format")
        return []


@dataclass(frozen=True)
class Outdated(Blind):
    def verify(self, original, quantized, feeds):
        return {"broken_rules": ["a rule"]}


@dataclass(frozen=True)
class Plain:
    """Claims a format that the Q/DQ writer has no nodes for."""

    target = qcore.Target("plain", formats=frozenset({"int", "squares"}))

    def write(self, graph, config, path, registry):
        write_onnx(QdqWriter(graph, config, self.target, registry).lower(), path)
        return []


ENTRIES = [
    qcore.FormatEntry("squares", Squares),
    qcore.RecipeEntry("squares", {"extends": "float", "weights": {"kind": "squares"}}),
    qcore.BackendEntry("arrays", Arrays, endings=".arrays", recipe="squares"),
    qcore.BackendEntry("folder", Arrays, endings="/", folder=True, recipe="w8"),
    qcore.BackendEntry("plain", Plain),
    qcore.BackendEntry("blind", Blind, endings=".blind", recipe="w8"),
    qcore.BackendEntry("outdated", Outdated, endings=".old", recipe="w8"),
]


@pytest.fixture
def registry():
    return qcore.Registry(ENTRIES, discover=False)


def two_layers():
    net = GraphBuilder()
    return net.build(net.linear(net.op("Relu", net.linear(net.input("batch", 64), 64)), 32)), net.samples(4)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, registry):
    """Run a command in a folder that holds a model and its data. Gives its status, and its report or error."""
    graph, feeds = two_layers()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "Registry", lambda: registry)
    write_onnx(graph, tmp_path / "model.onnx")
    np.savez("data.npz", x=torch.cat([feed["x"] for feed in feeds]).numpy())

    def run(name, *words):
        status = cli.main([name, "model.onnx", *words, "--data", "data.npz", "--json"])
        output, error = capsys.readouterr()
        return status, json.loads(output) if output else error

    return run


@pytest.mark.parametrize("name", ["arrays", "folder"])
def test_the_contract_asks_only_what_a_backend_claims(name, registry):
    assert check_backend(name, registry) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [("plain", "but in onnxruntime"), ("blind", 'no method "open"'), ("arrays:installed=false", "install arrays")],
)
def test_the_contract_says_what_it_could_not_check(name, words, registry):
    with pytest.warns(UserWarning, match=words):
        (sentence,) = check_backend(name, registry)
    assert words in sentence


def test_a_backend_without_a_runner_writes_but_cannot_be_measured(command):
    assert command("quantize", "-o", "m.blind")[0] == 0
    status, error = command("verify", "m.blind")
    assert (status, "cannot run" in error) == (2, True)


def test_a_backend_with_the_old_verify_still_writes_and_is_told_the_new_contract(command, registry):
    assert command("quantize", "-o", "m.old")[0] == 0
    status, error = command("verify", "m.old")
    assert (status, "qcore.Runner" in error) == (2, True)
    with pytest.raises(qcore.InputError, match=r"open\(file\)"):
        check_backend("outdated", registry)


def test_the_contract_takes_a_backends_own_models(registry):
    check_backend("arrays", registry, models=[two_layers()])


def test_the_contract_catches_a_format_that_is_written_as_another(registry):
    with pytest.raises(AssertionError, match="differs from the simulation"):
        check_backend("folder:forgets_squares=true", registry)


@pytest.mark.parametrize(
    ("output", "backend", "recipe", "files"),
    [
        ("m.arrays", "arrays", "squares", ["m.arrays", "m.scales"]),
        ("m/", "folder", "w8", ["m/codes", "m/more/scales"]),
    ],
)
def test_the_ending_chooses_the_backend_and_every_deployed_file_counts(
    command, tmp_path, output, backend, recipe, files
):
    status, made = command("quantize", "-o", output)
    assert (status, made["backend"], made["recipe"]) == (0, backend, recipe)
    assert {layer["mode"] for layer in made["layers"]} == {"weight-only"}
    assert made["bytes_after"] == sum((tmp_path / file).stat().st_size for file in files)
    status, checked = command("verify", output.rstrip("/"))
    assert (status, checked["runtime"], checked["bytes_after"]) == (0, "torch", made["bytes_after"])
    assert checked["outputs"][0]["sqnr_db"] == pytest.approx(made["outputs"][0]["sqnr_db"], abs=0.5)


@pytest.mark.parametrize("backend", ["onnxruntime", "plain"])
def test_a_format_that_cannot_be_stored_is_refused_by_name(command, tmp_path, backend):
    status, error = command("quantize", "-o", "m.onnx", "--recipe", "squares", "--backend", backend)
    assert (status, 'in the format "squares"' in error, (tmp_path / "m.onnx").exists()) == (2, True, False)


def test_a_weight_only_backend_refuses_pinned_activations(command):
    status, error = command("quantize", "-o", "m.arrays", "--recipe", "w8a16")
    assert (status, "stores only weights" in error) == (2, True)


@pytest.mark.parametrize("form", ["graph", "proto", "result", "run", "frontend"])
@pytest.mark.parametrize("output", ["m.onnx", "m.arrays"])
def test_verify_takes_whatever_quantize_takes(registry, tmp_path, form, output):
    graph, feeds = two_layers()
    result = qcore.quantize(graph, feeds, "w8", registry=registry)
    result.export(tmp_path / output, "arrays" if output == "m.arrays" else None)
    result.save(tmp_path / "run.qcore")

    @dataclass
    class Named:
        def load(self, source, data):
            return graph.copy()

        def read(self, source, request):
            return feeds

    entries = [qcore.FrontendEntry("named", Named, lambda _: False), qcore.ReaderEntry("named", Named, lambda _: False)]
    models = {"graph": graph, "proto": to_onnx(graph), "result": result, "run": tmp_path / "run.qcore"}
    settings = {"data": feeds} if form in models else {"data": "any", "frontend": "named", "reader": "named"}
    registry = qcore.Registry([*ENTRIES, *entries], discover=False)
    report = qcore.verify(models.get(form, "any"), tmp_path / output, registry=registry, **settings)
    (name,) = graph.outputs
    expected = sqnr(*([run(feed)[name] for feed in feeds] for run in (qcore.Executor(graph).run, result.run)))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(expected, abs=0.5)
    assert ("speedup" in report) == (output == "m.onnx")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, 'a method "write"'),
        ({"write": lambda *_: [], "target": lambda self: None}, "is a qcore.Target"),
        ({"write": lambda *_: []}, "wrote nothing"),
        ({"write": lambda self, graph, config, path, registry: path.touch()}, "must return a list of notes"),
        ({"write": lambda self, graph, config, path, registry: path.touch() or [], "open": lambda *_: None}, "Runner"),
    ],
)
def test_a_backend_that_breaks_its_protocol_is_told_how(members, message):
    backend = type("Faulty", (), {"target": qcore.Target("faulty", weight_only=True)} | members)
    registry = qcore.Registry([qcore.BackendEntry("faulty", backend, endings=".faulty", recipe="w8")])
    with pytest.raises(qcore.InputError, match=message):
        check_backend("faulty", registry)


@pytest.mark.parametrize(
    ("output", "backend", "words"),
    [("m.mlpackage", None, "coremltools"), ("m", "CoreML", "coremltools"), ("m.pte", None, "ExecuTorch")],
)
def test_a_runtime_that_no_file_leads_to_says_what_to_do(output, backend, words):
    with pytest.raises(qcore.InputError, match=rf"{words} reads no ONNX file, so .*\.tflite"):
        qcore.start("unread.onnx", backend=backend, plan=qcore.FilePlan(output))
