import pytest

import qcore
import qcore_peak
from qcore.testing import GraphBuilder, run_in_runtime


@pytest.mark.parametrize("tolerance", [0.5, 0.02])
def test_the_guard_holds_the_model_to_the_metric(tolerance, tmp_path):
    net = GraphBuilder()
    graph = net.build(y := net.conv(net.op("Relu", net.conv(net.input("batch", 32, 8, 8), 32)), 32))
    asked = {"judge": f"*=peak:tolerance={tolerance}", "registry": qcore.Registry([qcore_peak])}
    result = qcore.quantize(graph, net.samples(16), **asked)
    assert "(peak): peak error" in str(result)
    assert ("step-back" in result.report["details"]) == (tolerance < 0.1)

    result.export(path := tmp_path / "model.onnx")
    (feed,) = net.samples(1, 16)
    errors = (run_in_runtime(path, feed)[y] - run_in_runtime(graph, feed)[y]).abs().amax((1, 2, 3))
    assert errors.mean() < tolerance
