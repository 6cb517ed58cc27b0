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
#: Its files are of the same model and data.
LATER = RELEASE.with_name("90d58c5")


def manifest(name, release=RELEASE):
    with zipfile.ZipFile(release / "runs" / f"{name}.qcore") as archive:
        return json.loads(archive.read("run.json"))


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASE.glob("runs/*.qcore")))
def test_a_saved_run_computes_reports_and_exports_what_it_did(name, tmp_path):
    if name.startswith("w4"):
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    if name == "dpu":
        pytest.importorskip("qcore_targets")
    stored, feed = manifest(name), dict(np.load(DATA))
    expected = torch.from_numpy(np.load(RELEASE / "outputs.npz")[name])
    result = qcore.load_result(RELEASE / "runs" / f"{name}.qcore")
    assert sqnr(expected, *result.run(feed).values()) > 45
    assert result.report.items() >= stored["report"].items()
    assert all(output["name"] in str(result) for output in stored["report"]["outputs"])
    assert len(result.recipe.rules) == len(stored["recipe"]["rules"])
    assert result.recipe.passes == stored["recipe"]["passes"]
    result.save(tmp_path / "again.qcore")
    qcore.quantize(tmp_path / "again.qcore").export(tmp_path / "model.onnx")
    assert sqnr(expected, *run_in_runtime(tmp_path / "model.onnx", feed, optimize=False).values()) > 30


def reopened(name, feed):
    """A run of 90d58c5, checked to compute and report what it did."""
    stored, expected = manifest(name, LATER), torch.from_numpy(np.load(LATER / "outputs.npz")[name])
    result = qcore.load_result(LATER / "runs" / f"{name}.qcore")
    (found,) = result.run(feed).values()
    assert found.dtype == expected.dtype
    assert sqnr(expected.float(), found.float()) > 45
    assert result.report.items() >= stored["report"].items()
    assert all(output["name"] in str(result) for output in stored["report"]["outputs"])
    assert result.recipe.passes == stored["recipe"]["passes"]
    return result


@pytest.mark.parametrize(("name", "dtype"), [("outputs", np.float32), ("w4", np.float32), ("float16", np.float16)])
def test_a_run_of_90d58c5_exports_the_onnx_model_that_it_did(name, dtype, tmp_path):
    if name == "w4":
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    feed = {"x": np.load(DATA)["x"].astype(dtype)}
    reopened(name, feed).save(tmp_path / "again.qcore")
    qcore.quantize(tmp_path / "again.qcore").export(tmp_path / "model.onnx")
    expected = run_in_runtime(LATER / "files" / f"{name}.onnx", feed, optimize=False)
    torch.testing.assert_close(run_in_runtime(tmp_path / "model.onnx", feed, optimize=False), expected)


def test_a_run_of_90d58c5_exports_the_tflite_model_that_it_did(tmp_path):
    pytest.importorskip("qcore_litert")
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    reopened("litert", dict(np.load(DATA))).save(tmp_path / "again.qcore")
    qcore.quantize(tmp_path / "again.qcore").export(tmp_path / "model.tflite")
    codes = np.random.default_rng(0).integers(-64, 64, (1, 6, 6, 4), np.int8)

    def behaviour(path):
        runner = litert.Interpreter(str(path)).get_signature_runner()
        ports = runner.get_input_details() | runner.get_output_details()
        grids = {name: (port["dtype"], port["quantization"]) for name, port in ports.items()}
        return grids, {name: value.tolist() for name, value in runner(x=codes).items()}

    assert behaviour(tmp_path / "model.tflite") == behaviour(LATER / "files" / "litert.tflite")


def test_a_run_with_retired_passes_opens_and_goes_on(tmp_path):
    feed, run = dict(np.load(DATA)), LATER / "runs" / "retired.qcore"
    (expected,) = reopened("retired", feed).run(feed).values()
    for settings in ({}, {"data": DATA, "min_sqnr": 45}, {"data": DATA, "passes": ["step-back"]}):
        qcore.quantize(run, **settings).export(tmp_path / "model.onnx")
        assert sqnr(expected, *run_in_runtime(tmp_path / "model.onnx", feed, optimize=False).values()) > 25


def test_a_recipe_runs_without_its_retired_passes_and_says_so():
    assert load_recipe(LATER / "retired.toml").passes == manifest("retired", LATER)["recipe"]["passes"]
    result = qcore.quantize(MODEL, DATA, LATER / "retired.toml")
    assert result.report["outputs"] == qcore.quantize(MODEL, DATA, "int8").report["outputs"]
    assert "without what was removed from qcore: absorb-bias, awq, rotate." in str(result)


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


@pytest.mark.parametrize("release", [RELEASE, LATER], ids=lambda release: release.name)
def test_a_checkpoint_resumes(release, tmp_path):
    pytest.importorskip("qcore_blocktune")
    folder = shutil.copytree(release / "checkpoint", tmp_path / "checkpoint")
    max(folder.glob("blocktune-*")).unlink()
    stored = {file: json.loads(np.load(file)["header"].item())["record"] for file in sorted(folder.iterdir())}
    passes = [("gptq", {"checkpoint": folder}), ("blocktune", {"checkpoint": folder, "iterations": 20})]
    written = {file: file.stat().st_mtime_ns for file in stored}
    report = qcore.quantize(MODEL, DATA, "w4a8", passes=passes).report
    details = report["details"]
    assert not report["untouched"]
    assert {file: file.stat().st_mtime_ns for file in stored} == written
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
