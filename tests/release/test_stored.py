"""What a release wrote opens, whole. `record.py` made the files."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import qcore
from qcore.pipeline import load_recipe
from qcore.testing import run_in_runtime, sqnr

RELEASE = Path(__file__).with_name("0893d07")
MODEL, DATA = RELEASE / "model.onnx", RELEASE / "data.npz"


def manifest(name):
    with zipfile.ZipFile(RELEASE / "runs" / f"{name}.qcore") as archive:
        return json.loads(archive.read("run.json"))


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASE.glob("runs/*.qcore")))
def test_a_saved_run_computes_reports_and_exports_what_it_did(name, tmp_path):
    if name == "dpu":
        pytest.importorskip("qcore_targets")
    stored, feed = manifest(name), dict(np.load(DATA))
    expected = torch.from_numpy(np.load(RELEASE / "outputs.npz")[name])
    result = qcore.load_result(RELEASE / "runs" / f"{name}.qcore")
    assert sqnr(expected, *result.run(feed).values()) > 45
    assert result.report == stored["report"]
    assert all(output["name"] in str(result) for output in stored["report"]["outputs"])
    assert len(result.recipe.rules) == len(stored["recipe"]["rules"])
    assert result.recipe.passes == stored["recipe"]["passes"]
    result.save(tmp_path / "again.qcore")
    qcore.quantize(tmp_path / "again.qcore").export(tmp_path / "model.onnx")
    assert sqnr(expected, *run_in_runtime(tmp_path / "model.onnx", feed, optimize=False).values()) > 30


def test_the_steps_back_of_a_saved_run_are_decided_afresh():
    result = qcore.quantize(RELEASE / "runs" / "stepped-back.qcore", DATA, min_sqnr=5)
    assert any("stepped back" in layer["reason"] for layer in manifest("stepped-back")["report"]["layers"])
    assert not any("stepped back" in layer["reason"] for layer in result.report["layers"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_file_with_every_key_means_what_it_did(encoding):
    recipe, stored = load_recipe(RELEASE / f"recipe-{encoding}.toml"), manifest("recipe-file")
    for key in ("description", "min_sqnr", "weights", "activations", "rules"):
        assert recipe.to_dict()[key] == stored["recipe"][key]
    layers = qcore.quantize(MODEL, DATA, recipe).report["layers"]
    assert [layer["weights"] for layer in layers] == [layer["weights"] for layer in stored["report"]["layers"]]


def test_a_target_table_means_what_it_did():
    pytest.importorskip("qcore_targets")
    result = qcore.quantize(MODEL, DATA, backend=RELEASE / "chip.toml")
    assert {layer["mode"] for layer in result.report["layers"]} == {"integer"}
    assert result.config.input("stem").spec == qcore.QuantSpec(symmetric=False, rounding="half_away")


def test_a_checkpoint_resumes(tmp_path):
    pytest.importorskip("qcore_blocktune")
    folder = shutil.copytree(RELEASE / "checkpoint", tmp_path / "checkpoint")
    max(folder.glob("blocktune-*")).unlink()
    stored = {file: json.loads(np.load(file)["header"].item())["record"] for file in sorted(folder.iterdir())}
    passes = [("gptq", {"checkpoint": folder}), ("blocktune", {"checkpoint": folder, "iterations": 20})]
    details = qcore.quantize(MODEL, DATA, "w4a8", passes=passes).report["details"]
    assert [*details["blocktune"]["blocks"][:-1], *details["gptq"]["blocks"]] == list(stored.values())


def test_a_checkpoint_for_other_channel_factors_is_left_whole_and_the_run_goes_on(tmp_path):
    pytest.importorskip("qcore_blocktune")
    pytest.importorskip("qcore_equalize")
    scaled = shutil.copytree(RELEASE / "scaled", tmp_path / "scaled")
    stored = {file: file.read_bytes() for file in scaled.glob("checkpoint/*")}
    job = scaled / "model.onnx", scaled / "data.npz", scaled / "recipe.toml"
    report = qcore.quantize(*job, passes=[("gptq", {"checkpoint": scaled / "checkpoint"})]).report
    assert any("earlier release" in warning for warning in report["warnings"])
    assert report["outputs"] == qcore.quantize(*job).report["outputs"]
    assert all(file.read_bytes() == content for file, content in stored.items())
    assert {file.name for file in scaled.glob("checkpoint/retuned/*")} == {file.name for file in stored}
