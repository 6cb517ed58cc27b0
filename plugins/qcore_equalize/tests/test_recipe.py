import subprocess
import sys

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, runtime_kernels, sqnr


def test_one_scale_per_weight_needs_equalization_and_keeps_the_integer_kernels():
    pytest.importorskip("onnxruntime", minversion="1.24")  # for a bound for each channel on codes
    net = GraphBuilder()
    x, spread = net.input("batch", 64, 24, 24), net.random(32, scale=1.5).exp()
    x = net.op("Clip", net.conv(x, 32, 1), torch.tensor(0.0), torch.tensor(6.0))
    x = net.op("Conv", x, net.random(32, 1, 3, 3, scale=0.3) * spread.reshape(32, 1, 1, 1), group=32)
    x = net.op("Conv", net.op("Relu", x), net.random(32, 32, 3, 3) / spread.reshape(32, 1, 1))
    graph, feeds = net.build(x), net.samples(9)
    plain, result = (
        qcore.quantize(graph, feeds[1:], recipe="int8-per-tensor", passes=passes)
        for passes in ([("equalize", None)], [])
    )
    expected = qcore.Executor(graph).run(feeds[0])[x]
    assert sqnr(expected, result.run(feeds[0])[x]) > sqnr(expected, plain.run(feeds[0])[x]) + 6
    assert all(quantizer.scale.ndim == 0 for quantizer in result.config.quantizers())
    assert runtime_kernels(assert_matches_runtime(result, feeds[:2]))["QLinearConv"] == 3


def test_registering_imports_no_torch():
    script = "import sys, qcore_equalize as e; e.qcore_passes(); e.qcore_recipes(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
