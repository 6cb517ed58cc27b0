import csv
import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from qcore.cli import main
from qcore.onnx import write_onnx

NAME = "-=1+1\x1b[2J"


@pytest.fixture
def files(deep, tmp_path, monkeypatch):
    graph, feeds = deep(1, depth=4, names=["layer0", NAME])
    monkeypatch.chdir(tmp_path)
    write_onnx(graph, tmp_path / "model.onnx")
    np.savez("data.npz", x=torch.cat([feed["x"] for feed in feeds]).numpy())
    return ["model.onnx", "--data", "data.npz", "--skip", "step-back"]


def test_json_is_worst_first_and_its_flag_is_one_that_quantize_takes(files, capsys):
    assert main(["analyze", *files, "-o", "report.html", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    effects = [layer["effect_db"] for layer in report["layers"]]
    assert report["layers"][0]["name"] == NAME
    assert effects == sorted(effects)
    assert main(["quantize", *files, "-o", "better.onnx", "--json", *shlex.split(report["verdict"]["flags"])]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["sqnr_db"] > report["outputs"][0]["sqnr_db"] + 10


def test_a_name_stays_text_in_the_terminal_and_in_csv(files, tmp_path, capsys):
    assert main(["analyze", *files, "--csv", "layers.csv", "--dump", "values"]) == 0
    text = capsys.readouterr().out
    assert "-=1+1\\x1b[2J (Conv, integer)" in text
    assert "\x1b" not in text
    rows = list(csv.DictReader((tmp_path / "layers.csv").read_text().splitlines()))
    assert rows[0]["name"] == f"'{NAME}"
    assert min(float(row["min"]) for row in rows) < 0
    assert len(list((tmp_path / "values").glob("0*.npz"))) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "model.onnx"], "is an input"),
        (["--csv", "missing/layers.csv"], "does not exist"),
        (["-o", "same", "--csv", "same"], "a path of their own"),
        (["--dump", "model.onnx/values"], "a file is in the way"),
    ],
)
def test_a_wrong_path_exits_with_2(files, flags, message, capsys):
    assert main(["analyze", *files, *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_command_is_loaded_without_torch():
    code = "import sys, qcore_analyze.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
