"""Quantize on the CPU and on the device that is named, and print what the tests compare:  on_device.py DEVICE"""

import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

import qcore
from qcore.testing import GraphBuilder


def convolutions(units=2, width=16):
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 3, 6, 6), width))
    for _ in range(units):
        inner = net.op("Clip", net.conv(x, width), torch.tensor(0.0), torch.tensor(6.0))
        x = net.op("Relu", net.op("Add", net.conv(inner, width), x))
    return net.build(net.linear(net.op("Flatten", net.op("GlobalAveragePool", x)), 10)), net.samples(6, 4)


def attention():
    net = GraphBuilder()
    x = net.op("Gather", net.random(2, 64), net.input("batch", 8, dtype=torch.int64))
    x = net.op("Add", x, net.input("batch", 8, 64, name="positions"))
    normed = net.op("LayerNormalization", x, net.random(64).exp() ** 2)
    q, k, v = (net.linear(normed, 64) for _ in range(3))
    scores = net.op("Mul", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1])), torch.tensor(0.002))
    x = net.op("Add", x, net.linear(net.op("MatMul", net.op("Softmax", scores), v), 64))
    return net.build(net.linear(x, 16)), net.samples(6, 4)


PINNED = {"extends": "int8", "activations": {"bits": 8, "observer": "kl"}}
CASES = {
    "int8": (convolutions, {"recipe": PINNED}),
    "step-back": (attention, {"min_sqnr": 45}),
    "dynamic": (attention, {"recipe": "int8-dynamic"}),
    "fp8": (convolutions, {"recipe": "fp8"}),
    "equalize": (convolutions, {"recipe": PINNED, "passes": ["equalize:include_activations"]}),
    "smooth": (attention, {"recipe": PINNED, "passes": ["smooth"]}),
    "gptq": (attention, {"recipe": "w4"}),
    "blocktune": (convolutions, {"recipe": "w4a4", "passes": ["blocktune:iterations=12,drop=0.5"]}),
    "distil": (attention, {"recipe": "w4", "passes": ["distil:memory=100000"]}),
    "distil-ranges": (attention, {"recipe": PINNED, "passes": ["distil:epochs=1"]}),
    "adaround": (attention, {"recipe": "w4", "passes": ["blocktune:iterations=8,rounding=adaround"]}),
}


def sqnr(build, settings, device):
    result = qcore.quantize(*build(), device=device, **settings)
    with tempfile.TemporaryDirectory() as folder:
        result.export(Path(folder, "model.onnx"))
        result.save(Path(folder, "run.qcore"))
    return result.report["outputs"][0]["sqnr_db"]


def peak(units, device):
    """The most that the device holds while a model is tuned."""
    passes = ["gptq:cache=cpu", f"blocktune:cache=cpu,iterations={2 * units}"]
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        pretend.usage.peak = 0
    qcore.quantize(*convolutions(units, 32), "w4a8", passes=passes, device=device)
    return torch.cuda.max_memory_allocated() if device == "cuda" else pretend.usage.peak


if __name__ == "__main__":
    device = sys.argv[1]
    if device == "pretend":
        import pretend  # before any backward pass, which fixes the devices that autograd knows
    found = {name: [sqnr(*case, "cpu")] for name, case in CASES.items()}
    with pretend.Pretending() if device == "pretend" else nullcontext():
        for name, case in CASES.items():
            found[name].append(sqnr(*case, device))
        peaks = [peak(units, device) for units in (2, 8)]
    json.dump({"sqnr": found, "peaks": peaks}, sys.stdout)
