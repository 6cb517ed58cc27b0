import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from qcore.cli import main
from qcore.onnx import write_onnx


@pytest.fixture
def files(deep, tmp_path, monkeypatch):
    graph, feeds = deep(1, depth=4)
    monkeypatch.chdir(tmp_path)
    write_onnx(graph, tmp_path / "model.onnx")
    np.savez("data.npz", x=torch.cat([feed["x"] for feed in feeds]).numpy())
    return ["model.onnx", "--data", "data.npz"]


def test_quantize_reproduces_the_file_from_the_recipe_beside_it(files, tmp_path, capsys):
    assert main(["search", *files, "-o", "mixed.onnx", "--min-sqnr", "25", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert min(report["outputs"][0]["sqnr_db"], report["figure"]) >= 25
    assert (report["verdict"], report["measured_on"]) == ("passed", "file")
    assert "layer1" in report["changed"]
    assert main(["quantize", *files, "-o", "again.onnx", "--recipe", report["recipe_file"]]) == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "mixed.onnx").read_bytes()


def test_a_metric_is_loaded_from_a_file(files, tmp_path, capsys):
    (tmp_path / "task.py").write_text(
        "import numpy\n"
        "def score(model):\n"
        "    (output,) = model(dict(numpy.load('data.npz'))).values()\n"
        "    score.labels = getattr(score, 'labels', output.argmax(1))\n"
        "    return (output.argmax(1) == score.labels).float().mean()\n"
    )
    assert main(["search", *files, "-o", "mixed.onnx", "--metric", "task.py:score", "--max-drop", "0.05"]) == 0
    text = capsys.readouterr().out
    assert "for a bound of 0.95" in text
    assert "layer1" in text


def test_a_bound_out_of_reach_exits_with_1_and_writes_nothing(files, tmp_path, capsys):
    assert main(["search", *files, "-o", "mixed.onnx", "--min-sqnr", "500"]) == 1
    assert "the best SQNR reached is 200 dB" in capsys.readouterr().err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data.npz", "model.onnx"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "model.onnx"], "is an input"),
        (["-o", "missing/out.onnx"], "does not exist"),
        (["-o", "out.onnx", "--save-recipe", "out.txt"], "ends in .toml"),
        (["-o", "out.onnx", "--metric", "no_such_module:score"], "no_such_module"),
    ],
)
def test_wrong_flags_exit_with_2(files, flags, message, capsys):
    assert main(["search", *files, "--min-sqnr", "25", *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_command_is_loaded_without_torch():
    code = "import sys, qcore_search.command; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
