"""The caller's autocast and TF32 change no result, and are as they were afterwards."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import qcore
from qcore.testing import GraphBuilder


@pytest.fixture
def net():
    net = GraphBuilder()
    hidden = net.op("Relu", net.conv(net.input("batch", 32, 8, 8), 32))
    return net.build(net.linear(net.op("Flatten", net.conv(hidden, 32)), 64)), net.samples(4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", ["int8", "w8"])
def test_autocast_changes_neither_the_file_nor_a_figure(net, tmp_path, dtype, recipe):
    def run(name):
        result = qcore.quantize(*net, recipe)
        result.export(tmp_path / name)
        verdict = qcore.verify(net[0], tmp_path / name, net[1])["outputs"]
        (output,) = result.run(net[1][0]).values()
        return (tmp_path / name).read_bytes(), result.report["outputs"], verdict, output.tolist()

    plain = run("plain.onnx")
    with torch.autocast("cpu", dtype):
        assert run("cast.onnx") == plain
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype


def test_a_module_is_captured_alike_under_autocast(tmp_path):
    pytest.importorskip("qcore_fxfront")
    torch.manual_seed(0)
    module, data = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval(), torch.randn(32, 64)
    qcore.quantize(module, data).export(tmp_path / "plain.onnx")
    with torch.autocast("cpu"):
        qcore.quantize(module, data).export(tmp_path / "cast.onnx")
    assert (tmp_path / "cast.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()


@pytest.mark.parametrize(("package", "settings"), [("qcore_analyze", {}), ("qcore_search", {"min_sqnr": 20})])
def test_autocast_changes_no_analysis_or_search(net, package, settings):
    function = getattr(pytest.importorskip(package), package.removeprefix("qcore_"))
    plain = function(*net, **settings).report
    with torch.autocast("cpu"):
        cast = function(*net, **settings).report
    assert (cast["outputs"], cast["layers"]) == (plain["outputs"], plain["layers"])


def test_passes_run_without_tf32_or_bfloat16_products(net):
    seen = []

    class Look:
        def run(self, job):
            seen.append((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))

    plain = qcore.quantize(*net).report["outputs"]
    torch.set_float32_matmul_precision("medium")
    try:
        result = qcore.quantize(*net, passes=[qcore.PassEntry("look", Look)])
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (seen, result.report["outputs"]) == ([("highest", False)], plain)


NEWER_SWITCHES = """
import torch
from qcore.execute import full_precision
kernels = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul]
for owner in (torch.backends.cuda.matmul, torch.backends):
    owner.fp32_precision = "tf32"
    before = [kernel.fp32_precision for kernel in kernels]
    with full_precision():
        assert [kernel.fp32_precision for kernel in kernels] == ["ieee"] * 3
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert [kernel.fp32_precision for kernel in kernels] == before
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older switches")
def test_the_newer_switches_are_turned_off_and_back_on():
    run = subprocess.run([sys.executable, "-c", NEWER_SWITCHES], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
