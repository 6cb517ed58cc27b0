import json
import os
import subprocess
import sys

import numpy as np
import pytest

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

COMMAND = ["quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx"]


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = GraphBuilder()
    graph = net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 32, 8, 8), 32, name="stem")), 32))
    write_onnx(graph, tmp_path / "model.onnx")
    np.savez("data.npz", x=net.random(16, 32, 8, 8))
    return net


def test_the_summary_gives_size_accuracy_and_what_stayed_float(capsys):
    assert main([*COMMAND, "--keep-float", "st*", "-v"]) == 0
    summary = capsys.readouterr().out
    for part in ("x smaller", "SQNR", "1 integer, 1 float", "stem: kept float on request"):
        assert part in summary


def test_the_json_report_tells_the_truth(capsys, tmp_path):
    assert main([*COMMAND, "--json"]) == 0
    report, feed = json.loads(capsys.readouterr().out), dict(np.load("data.npz"))
    measured = sqnr(*(list(run_in_runtime(file, feed).values()) for file in ("model.onnx", "out.onnx")))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(measured, abs=1)
    assert report["bytes_after"] == (tmp_path / "out.onnx").stat().st_size


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--recipe", "int-8"], 'did you mean "int8"'),
        (["--pass", "bias-corection"], 'did you mean "bias-correction"'),
        (["--pass", "bias-correction:sample=3"], 'did you mean "samples"'),
        (["--pass", "bias-correction:samples=0"], "at least 1"),
        (["--backend", "onnxruntime:asume_vnni=1"], 'did you mean "assume_vnni"'),
        (["--keep-float", "stme"], 'did you mean "stem"'),
        (["--recepie", "int8"], 'did you mean "--recipe"'),
        (["--device", "gpu"], 'the device "gpu"'),
        (["--device", "meta"], 'the device "meta"'),
        (["--skip", "place"], "cannot be left out"),
        (["--min-sqnr", "nan"], "finite"),
        (["--custom-ops", "none.so"], "none.so"),
        (["--data", "dta.npz"], "data.npz"),
        (["-o", "model.onnx"], "is an input"),
        (["-o", "data.npz"], "is an input"),
        (["--save", "model.onnx"], "is an input"),
        (["-o", "nowhere/out.onnx"], "does not exist"),
    ],
)
def test_wrong_input_exits_with_one_sentence_before_any_pass(words, message, capsys, monkeypatch, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(qcore.Job, "run_pass", lambda *_: pytest.fail("a pass ran"))
    usual = {flag: value for flag, value in (COMMAND[2:4], COMMAND[4:]) if flag not in words}
    assert main([*COMMAND[:2], *(word for pair in usual.items() for word in pair), *words]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_interrupted_export_leaves_the_earlier_output_and_nothing_else(monkeypatch, tmp_path):
    def interrupted(graph, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    (tmp_path / "out.onnx").write_bytes(b"earlier")
    monkeypatch.setattr("qcore.builtin.onnxruntime.backend.write_onnx", interrupted)
    assert main([*COMMAND, "--force"]) == 130
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data.npz", "model.onnx", "out.onnx"]
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


def test_its_own_output_is_rounded_again_only_with_a_warning(capsys):
    assert main([*COMMAND, "--recipe", "w8"]) == 0
    assert main(["quantize", "out.onnx", "--recipe", "w8", "-o", "again.onnx"]) == 0
    assert "Warning: the model is already quantized" in capsys.readouterr().out


def test_a_large_output_keeps_its_weights_beside_it_and_can_be_moved(net, monkeypatch, tmp_path):
    monkeypatch.setattr("qcore.graph.writing.INLINE_BYTES", 0)
    (tmp_path / "first").mkdir()
    assert main([*COMMAND[:-1], "first/out.onnx"]) == 0
    (tmp_path / "first").rename("second")
    assert (tmp_path / "second/out.onnx.data").stat().st_size > 2 * 32 * 32 * 9
    (feed,) = net.samples(1)
    assert sqnr(*(list(run_in_runtime(file, feed).values()) for file in ("model.onnx", "second/out.onnx"))) > 28


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")
def test_memory_does_not_grow_with_the_samples(tmp_path):
    net = GraphBuilder()
    write_onnx(net.build(net.conv(net.input("batch", 16, 64, 64), 16, 1)), tmp_path / "model.onnx")
    script = "import sys, qcore.cli; assert not qcore.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    (tmp_path / "static.toml").write_text('extends = "int8"\nactivations = { bits = 8, observer = "percentile" }')
    peaks = []
    for count in (256, 1024):  # 67 and 268 MB; fewer would leave the bounded buffers part empty
        np.savez("data.npz", x=net.random(count, 16, 64, 64))
        command = [sys.executable, "-c", script, *COMMAND, "--recipe", "static.toml"]
        status = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ).stdout
        peaks.append(int(status.split("VmHWM:")[1].split()[0]))
    assert peaks[1] < 1.1 * peaks[0]


def test_what_a_loader_prints_stays_out_of_the_json(tmp_path, capsys):
    (tmp_path / "loud.py").write_text(
        "import numpy\ndef load():\n    print('hello')\n    return dict(numpy.load('data.npz'))"
    )
    for command in (["quantize", "model.onnx", "-o", "out.onnx"], ["verify", "model.onnx", "out.onnx"]):
        assert main([*command, "--data", "loud.py:load", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["samples"] == 16


def test_the_summary_gives_the_speed_beside_float(capsys):
    assert main([*COMMAND, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert min(report["float_ms"], report["quantized_ms"], report["speedup"]) > 0
    assert main(COMMAND) == 0
    assert "Speed: " in capsys.readouterr().out
