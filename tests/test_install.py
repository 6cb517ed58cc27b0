"""Packages built and installed by pip, without the network, and run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import qcore
from qcore.onnx import to_onnx
from qcore.testing import GraphBuilder

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(file.parent for file in ROOT.glob("examples/*/pyproject.toml"))
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
QUANTIZE = ["quantize", "model.onnx", "--data", "data.npy", "-o", "out.onnx", "--json"]


@pytest.fixture
def folder(tmp_path):
    net = GraphBuilder()
    onnx.save(to_onnx(net.build(net.conv(net.input("batch", 3, 8, 8), 8))), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", net.random(8, 3, 8, 8).numpy())
    return tmp_path


def python(folder, *words):
    """Run Python with `folder/site` ahead of everything that is installed."""
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    run = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def install(folder, *sources):
    python(folder, "-m", "pip", "install", *OFFLINE, "--target", "site", *map(str, sources))


@pytest.fixture(scope="module")
def installed_examples(tmp_path_factory):
    install(folder := tmp_path_factory.mktemp("examples"), *EXAMPLES)
    return folder / "site"


@pytest.fixture
def with_examples(folder, installed_examples):
    shutil.copytree(installed_examples, folder / "site")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_is_short_and_is_found_once_installed(folder, with_examples, example):
    sources = (example / example.name).rglob("*.py")
    assert 0 < sum(len(file.read_text(encoding="utf-8").splitlines()) for file in sources) < 80
    plugins = json.loads(python(folder, "-m", "qcore", "plugins", "--json"))["plugins"]
    (plugin,) = (plugin for plugin in plugins if plugin["package"] == example.name.replace("_", "-"))
    assert plugin["offers"]
    assert plugin["problems"] == []


def test_every_example_passes_its_own_tests_once_installed(folder, with_examples):
    copies = [str(shutil.copytree(example / "tests", folder / "tests" / example.name)) for example in EXAMPLES]
    printed = python(folder, "-m", "pytest", "--verbose", "--import-mode=importlib", *copies)
    assert [example.name for example in EXAMPLES if f"{example.name}/test_" not in printed.replace(os.sep, "/")] == []


def test_the_example_reader_runs_from_the_command_line(folder, with_examples):
    np.load(folder / "data.npy").astype("float16").tofile(folder / "dump.raw")
    words = ["quantize", "model.onnx", "--data", "dump.raw", "--reader", "raw:dtype=float16", "-o", "out.onnx"]
    report = json.loads(python(folder, "-m", "qcore", *words, "--json"))
    assert report["samples"] == 8
    assert report["outputs"][0]["sqnr_db"] > 20


def test_the_tutorial_plugin_runs_from_the_command_line(folder, with_examples):
    report = json.loads(
        python(folder, "-m", "qcore", *QUANTIZE, "--recipe", "float", "--pass", "clip-weights:limit=0.25")
    )
    before, after = (qcore.load(folder / name) for name in ("model.onnx", "out.onnx"))
    before, after = (graph.constant(graph.operations[0], 1) for graph in (before, after))
    assert after.abs().max() == 0.25
    assert report["details"]["clip-weights"] == {"clipped": int((before.abs() > 0.25).sum())}


def test_the_example_format_is_exported_from_the_command_line(folder, with_examples):
    (folder / "nf4.toml").write_text('[weights]\nkind = "nf4"\n')
    assert "nf4 per channel" in python(folder, "-m", "qcore", *QUANTIZE, "--recipe", "nf4.toml")
    assert onnx.TensorProto.UINT4 in [tensor.data_type for tensor in onnx.load(folder / "out.onnx").graph.initializer]


def test_the_tutorial_shows_the_files_of_its_package():
    tutorial = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    for name in ("pyproject.toml", "qcore_clip/__init__.py", "qcore_clip/clip.py"):
        assert (ROOT / "examples" / "qcore_clip" / name).read_text(encoding="utf-8") in tutorial


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_installs_and_runs_outside_the_checkout(folder, source):
    if source == "wheel":
        python(folder, "-m", "pip", "wheel", *OFFLINE, str(ROOT))
        install(folder, next(folder.glob("*.whl")))
    elif shutil.which("git") and (ROOT / ".git").exists():
        install(folder, f"git+{ROOT.as_uri()}")
    else:
        pytest.skip("this is not a git checkout")
    assert Path(python(folder, "-c", "import qcore; print(qcore.__file__)").strip()).is_relative_to(folder.resolve())
    assert (folder / "site" / "qcore" / "py.typed").exists()
    script = folder / "site" / "bin" / "qcore"
    report = json.loads(python(folder, *([str(script)] if script.exists() else ["-m", "qcore"]), *QUANTIZE))
    assert report["outputs"][0]["sqnr_db"] > 20
