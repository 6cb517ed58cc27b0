"""Peak memory on a decoder of 2.5 GB with external weights, as a ratio to its size.

    python benchmarks/large.py [RECIPE…]

The weights are random. Every other norm has outlying channels, as in trained models, so passes rewrite those layers.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, HIDDEN, LAYERS, WORDS = 1024, 2816, 44, 32000


def build(folder):
    import numpy as np
    import torch

    from qcore.onnx import write_onnx
    from qcore.testing import GraphBuilder

    net = GraphBuilder()

    def project(x, inputs, outputs, gain=1.0):
        return net.op("MatMul", x, net.random(inputs, outputs, scale=gain / inputs**0.5))

    def norm(x, outlier=1.0):
        gains = torch.ones(WIDTH).index_fill(0, torch.arange(0, WIDTH, 256), outlier)
        return net.op("LayerNormalization", x, gains / gains.square().mean().sqrt())

    x = net.op("Gather", net.random(WORDS, WIDTH), net.input("batch", "tokens", dtype=torch.int64))
    for layer in range(LAYERS):
        normed = norm(x, 20.0 if layer % 2 else 1.0)
        q, k, v = (project(normed, WIDTH, WIDTH, gain) for gain in (WIDTH**-0.5, 1, 1))
        scores = net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1])))
        x = net.op("Add", x, project(net.op("MatMul", scores, v), WIDTH, WIDTH, 0.2))
        normed = norm(x, 1.0 if layer % 2 else 20.0)
        gate, up = (project(normed, WIDTH, HIDDEN) for _ in range(2))
        gated = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
        x = net.op("Add", x, project(gated, HIDDEN, WIDTH, 0.2))
    write_onnx(net.build(project(norm(x), WIDTH, WORDS)), folder / "model.onnx")
    np.save(folder / "data.npy", np.random.default_rng(0).integers(WORDS, size=(16, 64)))


def measure(folder, recipe):
    words = ["quantize", "model.onnx", "--data", "data.npy", "-o", "out.onnx", "--recipe", recipe, "--json"]
    start = time.perf_counter()
    with (folder / "report.json").open("w") as report:
        _, status, usage = os.wait4(
            subprocess.Popen([sys.executable, "-m", "qcore", *words], cwd=folder, stdout=report).pid, 0
        )
    if status:
        sys.exit(f"{recipe} failed")
    report = json.loads((folder / "report.json").read_text())
    size, peak = report["bytes_before"], usage.ru_maxrss * 1024
    print(
        f"{recipe}: {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, ratio {peak / size:.2f}; "
        f"{time.perf_counter() - start:.0f} s, {report['outputs'][0]['sqnr_db']} dB, "
        f"{size / report['bytes_after']:.2f}x smaller",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # A child inherits its parent's peak, so this process stays small.
        builder = multiprocessing.Process(target=build, args=[Path(scratch)])
        builder.start()
        builder.join()
        for name in sys.argv[1:] or ["int8", "w4"]:
            measure(Path(scratch), name)
