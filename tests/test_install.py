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
from qcore.testing import GraphBuilder

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
QUANTIZE = ["quantize", "model.onnx", "--data", "data.npy", "-o", "out.onnx", "--json"]


@pytest.fixture
def folder(tmp_path):
    net = GraphBuilder()
    onnx.save(qcore.to_onnx(net.build(net.conv(net.input("batch", 3, 8, 8), 8))), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", net.random(8, 3, 8, 8).numpy())
    return tmp_path


def python(folder, *words):
    """Run Python with `folder/site` ahead of everything that is installed."""
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    run = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def install(folder, source):
    python(folder, "-m", "pip", "install", *OFFLINE, "--target", "site", str(source))


def test_the_tutorial_plugin_installs_and_runs_from_the_command_line(folder):
    install(folder, ROOT / "examples" / "qcore_clip")
    report = json.loads(
        python(folder, "-m", "qcore", *QUANTIZE, "--recipe", "float", "--pass", "clip-weights:limit=0.25")
    )
    before, after = (qcore.load(folder / name) for name in ("model.onnx", "out.onnx"))
    before, after = (graph.constant(graph.operations[0], 1) for graph in (before, after))
    assert after.abs().max() == 0.25
    assert report["details"]["clip-weights"] == {"clipped": int((before.abs() > 0.25).sum())}


def test_the_example_format_installs_and_is_exported_from_the_command_line(folder):
    install(folder, ROOT / "examples" / "qcore_nf4")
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
