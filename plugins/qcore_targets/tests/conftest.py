from importlib.util import find_spec

import pytest
import torch

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*modules): skip unless these vendors' packages are installed")


@pytest.fixture(autouse=True)
def skip_without_runtimes(request):
    for marker in request.node.iter_markers("needs"):
        for module in marker.args:
            if find_spec(module) is None:  # importing it here would let it report its use
                pytest.skip(f"{module} is not installed")


@pytest.fixture(scope="session")
def registry():
    return qcore.Registry()


@pytest.fixture
def residual():
    """A stem, a residual block and a head, with its feeds."""
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 16, name="stem"))
    inner = net.op("Relu", net.conv(stem, 16, name="first"))
    block = net.op("Relu", net.op("Add", net.conv(inner, 16, name="second"), stem, name="sum"))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", block))
    return net.build(net.op("Gemm", pooled, net.random(16, 10), net.random(10), name="head")), net.samples(4)


@pytest.fixture
def plain():
    """A recipe with no pass that would move a layer to float, or change a weight's codes."""
    return {"extends": "float", "weights": {"quantize": True}, "activations": {"quantize": True}}


@pytest.fixture
def verify(tmp_path, registry):
    """Export a result, and give the verdict of a backend on the file."""

    def run(result, feeds, backend=None, name="out.onnx"):
        write_onnx(result.graph, original := tmp_path / "original.onnx")
        result.export(tmp_path / name)
        checker = registry.get(qcore.BackendEntry, backend or result.backend).load()()
        with torch.no_grad():
            return checker.verify(original, tmp_path / name, feeds)

    return run
