"""The main job of each plugin of 0893d07. `test_plugins.py` runs it with those plugins on today's core."""

import sys
from pathlib import Path

import numpy as np
import torch

import qcore
import qcore_analyze
import qcore_fxfront
import qcore_search
from qcore.cli import main
from qcore.testing import check_backend, run_in_runtime, sqnr

RELEASE, PLUGINS = Path(__file__).with_name("0893d07"), Path(sys.argv[1])
MODEL, DATA = str(RELEASE / "model.onnx"), str(RELEASE / "data.npz")
FEED = dict(np.load(DATA))


def assert_usable(path, least):
    assert sqnr(*run_in_runtime(MODEL, FEED).values(), *run_in_runtime(path, FEED, optimize=False).values()) > least


for recipe, least in {"int8-per-tensor": 20, "int8-best": 20, "w4": 15, "w4a8": 15}.items():
    qcore.quantize(MODEL, DATA, recipe).export("out.onnx")
    assert_usable("out.onnx", least)
passes = ["absorb-bias", "split-channels", "awq", "blocktune:iterations=10,checkpoint=kept"]
qcore.quantize(MODEL, DATA, "w4a4", passes=passes).export("out.onnx")
assert_usable("out.onnx", 10)

qcore_search.search(MODEL, DATA, min_sqnr=55).export("out.onnx")
assert_usable("out.onnx", 54)
assert main(["search", MODEL, "--data", DATA, "-o", "out.onnx", "--min-sqnr", "20", "--minimize", "size"]) == 0
assert main(["analyze", MODEL, "--data", DATA, "-o", "out.html", "--dump", "dump", "--min-sqnr", "60"]) == 0
assert qcore_analyze.analyze(MODEL, DATA).report["verdict"]["passed"]

for backend in ("dpu", "tensorrt", "qnn", str(RELEASE / "chip.toml")):
    assert main(["quantize", MODEL, "--data", DATA, "-o", "out.onnx", "--backend", backend]) == 0
    assert main(["verify", MODEL, "out.onnx", "--data", DATA, "--backend", backend]) == 0
check_backend("dpu")

torch.manual_seed(0)
module, x = torch.nn.Sequential(torch.nn.Conv2d(4, 32, 3), torch.nn.ReLU()).eval(), torch.from_numpy(FEED["x"])
trainable = qcore_fxfront.to_module(qcore.quantize(module, x))
assert sqnr(module(x), trainable(x)) > 25
trainable(x).sum().backward()
trainable.load_state_dict(trainable.state_dict())

loaded = [Path(module.__file__) for name, module in sys.modules.items() if name.startswith("qcore_")]
assert all(file.is_relative_to(PLUGINS) for file in loaded if file.parts[-2] in {p.name for p in PLUGINS.iterdir()})
