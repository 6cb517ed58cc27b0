"""What ONNX Runtime makes of packed matrices, and what qcore makes of a model that the runtime's optimizer saved."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from yard import Yard, parser

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder

WIDTH, LAYERS = 2048, 6
#: A process of its own, with no torch in it. It prints its resident and peak megabytes, on Linux.
MEMORY = f"""
import re, sys, numpy, onnxruntime
def megabytes(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
idle = megabytes("VmRSS")
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, dict(x=numpy.ones((1, {WIDTH}), "float32")))
print("resident", megabytes("VmRSS"), "MB, peak", megabytes("VmHWM"), "MB, before loading", idle, "MB")
"""


def matrices(yard, folder):
    net = GraphBuilder()
    x = net.input("batch", WIDTH)
    for _ in range(LAYERS):
        x = net.op("Gemm", x, net.random(WIDTH, WIDTH, scale=WIDTH**-0.5), net.random(WIDTH), transB=1)
    write_onnx(net.build(x), original := folder / "float.onnx")
    samples = {"x": net.random(64, WIDTH).numpy()}
    for recipe in ("float", "w8", "w4"):
        file = folder / f"{recipe}.onnx"
        if file != original:
            qcore.quantize(original, samples, recipe).export(file)
        speeds = {rows: yard.scoring.speedup(original, file, {"x": samples["x"][:rows]}) for rows in (1, 64)}
        memory = subprocess.run([sys.executable, "-c", MEMORY, file], capture_output=True, text=True, check=True)
        print(recipe, *(f"{speed:.2f}x at {rows} rows," for rows, speed in speeds.items()), memory.stdout, end="")


def optimized(yard, folder):
    from onnxruntime.transformers.optimizer import optimize_model

    source, fused = yard.folder("minilm"), folder / "fused.onnx"
    optimize_model(str(source / "model.onnx"), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(fused))
    print(Counter(node.op_type for node in onnx.load(fused).graph.node if node.domain))
    files = []
    for model in (source / "model.onnx", fused):
        files.append(file := folder / f"{model.stem}.int8.onnx")
        qcore.quantize(model, source / "calibration.npz").export(file)
        smaller = round(model.stat().st_size / file.stat().st_size, 2)
        print(model.name, json.dumps(yard.score("minilm", file) | {"size_ratio": smaller}))
    print("speed against the unoptimized model's file:", yard.speed("minilm", files[1], files[0]))


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (matrices, optimized):
            measure(Yard(arguments), Path(scratch))
