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

    def verify(self, graph, quantized, feeds):
        graph, (stored, scales) = graph.copy(), map(torch.load, self.files(quantized))
        for name, (codes, is_squares) in stored.items():
            graph.set_constant(graph[name], 1, codes * scales[name] * (codes.abs() if is_squares else 1))
        return {"outputs": map(qcore.Executor(graph).run, feeds), "files": self.files(quantized)}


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


@pytest.mark.parametrize("name", ["arrays", "folder", "plain"])
def test_the_contract_asks_only_what_a_backend_claims(name, registry):
    check_backend(name, registry)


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
    assert (status, checked["runtime"], checked["bytes_after"]) == (0, backend, made["bytes_after"])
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
