"""An export is measured in its runtime, or says what that would need."""

import sys

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder


@pytest.fixture
def varied():
    """A model that leaves its sizes open, and images of several."""
    net = GraphBuilder()
    hidden = net.op("Relu", net.conv(net.input("batch", 8, "height", "width"), 16))
    graph = net.build(net.conv(hidden, 8))
    noise = torch.Generator().manual_seed(0)
    return graph, [{"x": torch.randn(3, 8, 6 + index % 3, 8, generator=noise)} for index in range(8)]


@pytest.mark.parametrize(
    ("backend", "name", "runtime"),
    [
        pytest.param("openvino", "m.onnx", "openvino", marks=pytest.mark.needs("openvino")),
        pytest.param("ncnn", "m.param", "ncnn", marks=pytest.mark.needs("ncnn", "pnnx")),
        pytest.param("mnn", "m.mnn", "MNN", marks=pytest.mark.needs("MNN")),
    ],
)
def test_a_file_is_measured_and_timed_in_its_runtime(varied, plain, tmp_path, backend, name, runtime):
    report = qcore.quantize(*varied, plain, backend).export(tmp_path / name).report
    assert (report["verdict"], report["measured_on"], report["runtime"]) == ("passed", "file", runtime)
    assert report["speedup"] == pytest.approx(report["float_ms"] / report["quantized_ms"], rel=1e-4)


@pytest.mark.parametrize("backend", [pytest.param("openvino", marks=pytest.mark.needs("openvino")), "dpu"])
def test_a_file_of_one_size_is_measured_on_samples_of_others(varied, plain, tmp_path, backend):
    result = qcore.quantize(*varied, plain, backend, [("fix-shapes", {"input_shape": [2, 8, 7, 10]})])
    report = result.export(tmp_path / "m.onnx").report
    assert report["measured_on"] == "file"
    assert report["outputs"][0]["sqnr_db"] > 20
    assert ("speedup" in report) == (backend == "openvino")  # a stand-in's speed would say nothing of the chip


@pytest.mark.parametrize("backend", ["openvino", "ncnn"])
def test_without_its_runtime_a_file_is_simulated(varied, plain, tmp_path, monkeypatch, backend):
    monkeypatch.setitem(sys.modules, backend, None)
    export = qcore.quantize(*varied, plain, backend).export(tmp_path / "m.onnx")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "simulation")
    assert f"pip install {backend}" in str(export)
    assert "speedup" not in export.report
