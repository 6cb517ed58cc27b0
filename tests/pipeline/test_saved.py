import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import qcore
from qcore import InputError
from qcore.testing import GraphBuilder, assert_matches_runtime, sqnr

STORED = Path(__file__).with_name("stored")
RECIPE = {"extends": "int8", "activations": {"bits": 8}, "rules": [{"type": "MatMul", "weights": {"bits": 4}}]}


@pytest.fixture
def run(tmp_path):
    net = GraphBuilder()
    hidden = net.op(
        "MaxPool", net.op("Relu", net.conv(net.input("batch", 4, 8, 8), 8, bias=False)), kernel_shape=[1, 1]
    )
    result = qcore.quantize(net.build(net.linear(hidden, 8, bias=False)), net.samples(), RECIPE)
    result.save(tmp_path / "run.qcore")
    return net, result, tmp_path / "run.qcore"


def test_a_new_process_exports_the_same_bytes(run, tmp_path):
    net, result, path = run
    assert result.config.corrections["Conv"].any()
    result.export(tmp_path / "here.onnx", measure=False)
    subprocess.run([sys.executable, "-m", "qcore", "quantize", path, "-o", tmp_path / "there.onnx"], check=True)
    assert (tmp_path / "here.onnx").read_bytes() == (tmp_path / "there.onnx").read_bytes()
    loaded, (feed,) = qcore.load_result(path), net.samples(1)
    assert all(map(torch.equal, loaded.run(feed).values(), result.run(feed).values()))
    assert (loaded.recipe, loaded.report) == (result.recipe, result.report)
    assert loaded.config.output("Relu") is loaded.config.output("MaxPool")


def test_a_run_is_tuned_further_or_started_over(run):
    net, result, path = run
    tuned = qcore.quantize(path, net.samples(), passes=["bias-correction"])
    assert torch.equal(tuned.config.input("Conv").scale, result.config.input("Conv").scale)
    assert tuned.report["passes"] == [*result.report["passes"], "bias-correction"]
    assert qcore.quantize(path).report | {"notes": []} == result.report
    assert not qcore.quantize(path, net.samples(), passes=[("bias-correction", None)]).config.corrections
    assert qcore.quantize(path, recipe="w8").config.input("Conv") is None


def test_a_run_of_format_1_opens_whole():
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    result, expected = qcore.load_result(STORED / "format-1.qcore"), np.load(STORED / "format-1.npz")
    (found,) = result.run({"x": expected["x"]}).values()
    assert sqnr(torch.from_numpy(expected["y"]), found) > 50
    assert [layer["weights"] for layer in result.report["layers"]] == ["int8 per channel", "int4 per channel"]
    assert result.recipe.rules[0].weights.bits == 4
    assert_matches_runtime(result, [{"x": expected["x"]}])


def test_a_damaged_run_is_refused(run):
    content = run[2].read_bytes()
    flipped = content.replace(b"tensors/0", b"tensors/x"), content[:300] + b"?" + content[301:]
    for damaged in (b"", content[: len(content) // 2], *flipped):
        run[2].write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            qcore.load_result(run[2])


def test_a_newer_run_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "new", "w") as archive:
        archive.writestr("run.json", json.dumps({"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        qcore.load(tmp_path / "new")


def test_a_run_is_exported_again_without_its_passes(tmp_path):
    class Idle:
        def run(self, job):
            job.details["idle"] = True

    net = GraphBuilder()
    graph = net.build(net.linear(net.input("batch", 32), 32))
    result = qcore.quantize(graph, net.samples(), passes=qcore.PassEntry("idle", Idle), samples=np.int64(4))
    result.save(tmp_path / "run.qcore")
    again = qcore.quantize(tmp_path / "run.qcore")
    assert again.report["details"]["idle"]
    assert "from when the run was made" in str(again.export(tmp_path / "model.onnx"))
