from contextlib import closing
from importlib.util import find_spec

import pytest

import qcore
from qcore.pipeline import Checking, Findings, WrittenFile
from qcore.testing import GraphBuilder


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*modules): skip unless these vendors' packages are installed")
    config.addinivalue_line("filterwarnings", "ignore:check_backend.*not run in the runtime")  # no chip is at hand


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
    """Export a result, and give a backend's findings on the file with its runner's outputs."""

    def run(result, feeds, backend=None, name="out.onnx"):
        file = WrittenFile(result.export(tmp_path / name).path, result.graph, registry)
        checker = registry.build(qcore.BackendEntry, backend or result.backend)
        findings = checker.check(file) if isinstance(checker, Checking) else Findings()
        if findings.broken_rules:
            return vars(findings)
        with closing(checker.open(file)) as runner:
            outputs = [runner.run(feed) for feed in feeds]
            return vars(findings + runner.inspect(feeds[0])) | {"runtime": runner.runtime, "outputs": outputs}

    return run
