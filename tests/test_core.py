"""The core stands without the built-in plugins."""

import ast
import subprocess
import sys
from pathlib import Path

import qcore

ROOT = Path(qcore.__file__).parent
OUTSIDE = ("builtin", "cli", "arguments.py", "__main__.py", "testing", "onnx", "accuracy", "calibration", "data")
CORE = [file for file in ROOT.rglob("*.py") if file.relative_to(ROOT).parts[0] not in OUTSIDE]

STRANGER = """
import json, sys
from dataclasses import dataclass
from pathlib import Path

sys.modules["qcore.builtin"] = sys.modules["onnxruntime"] = None
import torch
import qcore

@dataclass
class Matrices:
    def load(self, source, data):
        graph, value = qcore.Graph({"x": qcore.ValueType(torch.float32, ("batch", 16))}), "x"
        for weight in source:
            (value,) = graph.add("Dense", [value, weight], domain="mine").outputs
        graph.outputs[value] = qcore.ValueType(torch.float32)
        return graph

@dataclass
class RoundWeights:
    def run(self, job):
        for layer in job.layers():
            job.config.set_input(layer, 1, qcore.Quantizer(job.target.weights).fit(job.graph.constant(layer, 1)))

@dataclass
class Listing:
    target = qcore.Target("listing", weight_only=True)

    def write(self, graph, config, path, registry):
        layers = [(config.input(layer, 1), graph.constant(layer, 1)) for layer in graph.operations]
        path.write_text(json.dumps([[q.encode(weight).tolist(), q.scale.tolist()] for q, weight in layers]))
        return []

registry = qcore.Registry([
    qcore.FrontendEntry("matrices", Matrices, lambda source: isinstance(source, tuple)),
    qcore.OperatorEntry("Dense", lambda x, w: (x @ w.T).tanh(), domain="mine", weights=[qcore.WeightInput(1, 0)]),
    qcore.PassEntry("round-weights", RoundWeights, "calibrate"),
    qcore.BackendEntry("listing", Listing),
], discover=False)
torch.manual_seed(0)
weights, x = tuple(torch.randn(2, 16, 16) / 4), torch.randn(8, 16)
recipe = {"extends": "none", "weights": {"bits": 8}, "passes": ["round-weights"]}
result = qcore.quantize(weights, [{"x": x}], recipe, "listing", registry=registry)
result.save("run.qcore")
qcore.load_result("run.qcore", registry=registry).export("model.json")

expected = found = x
for weight, (codes, scale) in zip(weights, json.loads(Path("model.json").read_text()), strict=True):
    expected = (expected @ weight.T).tanh()
    found = (found @ (torch.tensor(codes) * torch.tensor(scale)[:, None]).T).tanh()
assert 0 < (found - expected).abs().max() < 0.03
assert torch.allclose(found, *result.run({"x": x}).values(), atol=1e-6)
assert "2 weight-only" in str(result)
"""


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_imports_neither_the_built_in_plugins_nor_onnx_runtime():
    found = [(file.name, name) for file in CORE for name in imports(file)]
    assert [pair for pair in found if pair[1].startswith((*(f"qcore.{name}" for name in OUTSIDE), "onnxruntime"))] == []


def test_a_strangers_frontend_kernel_pass_and_backend_need_nothing_built_in(tmp_path):
    done = subprocess.run([sys.executable, "-c", STRANGER], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
