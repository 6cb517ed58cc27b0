"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qcore
from qcore.cli import main
from qcore.testing import GraphBuilder, run_in_runtime, runtime_kernels

ROOT = Path(__file__).parent.parent
needs_plugins = pytest.mark.skipif(
    not all(find_spec(folder.name) for folder in (ROOT / "plugins").iterdir()), reason="not every plugin is installed"
)


def classifier():
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()]
    loader = [(torch.randn(8, 32, 8, 8), torch.randint(4, [8])) for _ in range(4)]
    return nn.Sequential(*layers, nn.Linear(32 * 6 * 6, 4)).eval(), loader


def evaluate(module, loader):
    return sum(int((module(images).argmax(1) == labels).sum()) for images, labels in loader)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = GraphBuilder()
    graph = net.build(net.conv(net.conv(net.input("batch", 32, 8, 8), 32), 32, name="head.0"))
    qcore.write_onnx(graph, tmp_path / "model.onnx")
    np.savez("calibration.npz", x=net.random(16, 32, 8, 8).clamp(-1, 1))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/files.md"])
def test_the_python_examples_write_an_integer_model(files, page):
    exec("\n".join(blocks(page, "python")), {})
    assert runtime_kernels("int8.onnx")["QLinearConv"] == 2


def test_the_example_recipe_does_what_it_says(files):
    Path("mine.toml").write_text(blocks("docs/recipes.md", "toml")[0])
    result = qcore.quantize("model.onnx", "calibration.npz", "mine.toml")
    assert [layer["mode"] for layer in result.report["layers"]] == ["integer", "float"]


@needs_plugins
def test_the_pytorch_examples_calibrate_train_and_export(files):
    module, loader = classifier()
    given = {"module": module, "loader": loader, "example": loader[0][0], "evaluate": evaluate}
    exec("\n".join(blocks("docs/pytorch.md", "python")), given)
    assert Path("generated", "Sequential.py").exists()
    assert runtime_kernels("trained.onnx")["QLinearConv"] == 2
    assert Path("trained.onnx").read_bytes() != Path("int8.onnx").read_bytes()


@needs_plugins
def test_the_phone_examples_write_a_file_for_each_device(files):
    module, loader = classifier()
    exec("\n".join(blocks("docs/phones.md", "python")), {"module": module, "loader": loader})
    for name in ("android.tflite", "micro.tflite"):
        report = qcore.verify(module, name, loader)
        assert report["passed"]
        assert "Layers: 3 on integer kernels; no Transpose" in report["notes"]


@needs_plugins
def test_the_saturation_example_reports_each_layer(files, capsys):
    pytest.importorskip("tensorboard")
    module, loader = classifier()
    given = {"train": lambda m: evaluate(m.train(), loader), "evaluate": lambda m: evaluate(m.eval(), loader)}
    exec(blocks("docs/analyze.md", "python")[0], given | {"module": module})
    assert len(capsys.readouterr().out.splitlines()) == 3 * 2


@needs_plugins
def test_the_search_example_meets_its_bound(files):
    module, loader = classifier()
    images = torch.cat([images for images, _ in loader])
    graph = qcore.load(module, example_inputs=images)
    names = dict(zip([*graph.inputs, *graph.outputs], ["pixels", "logits"], strict=True))
    for operation in graph.operations:
        graph.rewire(operation, *([names.get(n, n) for n in side] for side in (operation.inputs, operation.outputs)))
    graph.inputs, graph.outputs = ({names[n]: kind for n, kind in s.items()} for s in (graph.inputs, graph.outputs))
    qcore.write_onnx(graph, Path("model.onnx"))
    np.savez("data.npz", pixels=images)
    given = {"images": images, "labels": module(images).argmax(1)}
    exec(blocks("docs/search.md", "python")[0], given)
    assert run_in_runtime("mixed.onnx", {"pixels": images})["logits"].argmax(1).equal(given["labels"])
    assert qcore.load_recipe("mixed.toml").quantizes


@needs_plugins
def test_the_block_and_chip_examples_run(files, capsys):
    net = GraphBuilder()
    result = qcore.quantize(net.build(net.linear(net.input("batch", 64), 64, name="encoder.0")), recipe="w8")
    exec(blocks("docs/blocktune.md", "python")[0], {"result": result})
    assert capsys.readouterr().out.startswith("encoder.0")
    Path("my-npu.toml").write_text(blocks("docs/targets.md", "toml")[0])
    exec(blocks("docs/targets.md", "python")[0] + "test_my_chip()", {})


@needs_plugins
@pytest.mark.parametrize("page", ["README.md", "docs/accuracy.md"])
def test_the_commands_run(files, page):
    shutil.copy("calibration.npz", "held-out.npz")
    commands = re.findall(r"^qcore (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert {main(shlex.split(command, comments=True)) for command in commands} == {0}


@needs_plugins
def test_the_reference_is_that_of_the_code():
    reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["render"](), "run: python docs/reference.py"


def test_every_public_name_is_in_the_reference():
    rows = re.findall(r"^\| `(\w+)[`(].*\| (.+) \|$", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE)
    # A dataclass without a docstring is given its signature as one.
    described = {name for name, meaning in rows if not meaning.startswith(f"{name}(")}
    assert set(qcore.__all__) - described == set()


def test_every_link_between_pages_leads_to_a_file():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
