"""Set QCORE_RKNN_PYTHON to the interpreter of an environment with rknn-toolkit2, to run its simulator."""

import os
import sys

import pytest

import qcore
from qcore.testing import GraphBuilder, check_backend, sqnr

PYTHON = os.environ.get("QCORE_RKNN_PYTHON")


def test_a_compiled_model_without_the_toolkit_is_refused_before_any_work(residual, tmp_path):
    plan = qcore.FilePlan(tmp_path / "out.rknn")
    with pytest.raises(qcore.InputError, match="environment of its own"):
        qcore.start(*residual, plan=plan)


def test_rknn_keeps_the_contract():
    check_backend("rknn")


@pytest.mark.skipif(not PYTHON, reason="QCORE_RKNN_PYTHON is not set")
def test_the_simulator_computes_what_qcore_simulates(tmp_path, verify):
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 16, 16), 16))
    block = net.op("Relu", net.op("Add", net.conv(stem, 16), stem))
    x = net.conv(net.op("Concat", block, stem, axis=1), 16, 1)
    x = net.conv(net.op("Mul", x, net.op("Sigmoid", x)), 16, 1)
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    graph, feeds = net.build(net.op("Gemm", pooled, net.random(16, 10), net.random(10)), x), net.samples(2)
    result = qcore.quantize(graph, feeds, backend=f"rknn:python={PYTHON}", min_sqnr=0)
    export = result.export(path := tmp_path / "out.rknn")
    assert path.read_bytes().startswith(b"RKNN")
    assert export.notes[-1].endswith("in int8, and leaves none to the CPU.")
    verdict = verify(result, feeds[:1], name="out.rknn")
    for name, simulated in result.run(feeds[0]).items():
        assert sqnr(simulated, verdict["outputs"][0][name]) > 25


#: It runs the model in ONNX Runtime. Like the real one, it prints its table of layers through C's buffer.
FAKE_TOOLKIT = """
import ctypes, os, onnxruntime

class RKNN:
    def __init__(self, **options): ...
    def config(self, **options): ...
    def init_runtime(self): ...
    def load_onnx(self, model):
        self.session, self.runs = onnxruntime.InferenceSession(model), 0
    def build(self, **options):
        ctypes.CDLL(None).printf(b"[12:00] 1 Conv INT8 NPU \\\\n")
    def inference(self, arrays, **options):
        self.runs += 1
        if str(self.runs) == os.environ.get("FAILING_RUN"):
            raise SystemExit("the simulator gave up")
        return self.session.run(None, {"x": arrays[0]})
"""


@pytest.mark.skipif(os.name != "posix", reason="the fake toolkit calls the C library")
def test_one_process_runs_every_sample_and_its_last_words_explain_a_failure(residual, plain, tmp_path, monkeypatch):
    (tmp_path / "rknn").mkdir()
    (tmp_path / "rknn" / "api.py").write_text(FAKE_TOOLKIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (graph, feeds), backend = residual, f"rknn:python={sys.executable}"
    qcore.quantize(graph, feeds, plain, backend).export(path := tmp_path / "out.onnx")
    report = qcore.verify(graph, path, feeds, backend=backend, min_sqnr=25)
    assert (report["passed"], report["runtime"]) == (True, "rknn-toolkit2's simulator")
    assert any("runs 1 in int8" in note for note in report["notes"])

    monkeypatch.setenv("FAILING_RUN", "8")
    with pytest.raises(qcore.InputError, match=r"rknn-toolkit2 failed: .*the simulator gave up"):
        qcore.verify(graph, path, feeds, backend=backend)
