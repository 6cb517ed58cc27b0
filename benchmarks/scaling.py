"""Time against the number of nodes, as a ratio within one run:  python benchmarks/scaling.py"""

import tempfile
import time
from pathlib import Path

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder

#: Integer kernels are asked for, so that every stage has work to do on layers this small.
RECIPE = {"extends": "int8", "activations": {"bits": 8}}


def seconds(nodes: int, folder: Path) -> float:
    """CPU time to load, quantize and export a chain of residual blocks."""
    net = GraphBuilder()
    x = net.input("batch", 8, 4, 4)
    for _ in range(nodes // 4):
        branch = net.op("Relu", net.op("Conv", x, net.random(8, 8, 1, 1, scale=0.3), net.random(8)))
        x = net.op("Sigmoid", net.op("Add", x, branch))
    write_onnx(net.build(x), folder / "model.onnx")
    start = time.process_time()
    qcore.quantize(folder / "model.onnx", net.samples(2, size=8), RECIPE).export(folder / "int8.onnx")
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _, small, large = (seconds(nodes, Path(scratch)) for nodes in (40, 2_000, 20_000))
    print(f"2,000 nodes: {small:.1f} s; 20,000 nodes: {large:.1f} s; ratio {large / small:.1f}")
