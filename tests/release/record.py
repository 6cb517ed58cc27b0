"""Store what a release offers and writes. With that release installed:  python tests/release/record.py FOLDER"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

import qcore
from qcore.testing import GraphBuilder

#: Every key of a recipe, typed as people do.
RECIPE = """\
# Größe zuerst
extends = "int8"
description = "Every key, café"
min_sqnr = 15

[weights]
quantize = true
observer = "minmax"

[activations]
observer = "percentile:percentile=99.9"

[[rules]]
name = ["head"]
type = ["MatMul", "Gemm"]
position = "last"
reason = "the head is coarse"
optional = true
activations = "float"

[rules.weights]
bits = 4
kind = "int"
signed = true
symmetric = true
narrow = false
granularity = "block"
block = 16
power_of_two = false
rounding = "half_away"

[[rules]]
name = "stem"
activations = { dynamic = false, input_range = [-4, 4], output_range = [0, 6] }

[passes]
bias-correction = { samples = 8 }
step-back = false
"""
TABLE = """\
name = "my-npu"
bias = "int32"
max_opset = 21

[weights]
narrow = true
granularity = "channel"

[weight_only]
bits = [8, 4]

[activations]
bits = [8, 16]
symmetric = false
rounding = "half_away"

[operators]
whole_graph = true
layers = ["Conv", "Gemm", "MatMul"]
per_tensor = ["MatMul"]
requantizing = ["Add", "GlobalAveragePool", "Tanh"]
same_grid = ["MaxPool", "Concat", "Flatten"]
refused = ["Loop"]

[fusions]
Conv = ["Relu", "Clip"]

[limits]
Conv = { kernel_shape = [1, 7], grouping = ["none", "depthwise"] }

[grids]
Tanh = { bits = 8, scale = 0.0078125, zero_point = 0 }
"""


def record(folder):
    surface = runpy.run_path(str(Path(__file__).with_name("surface.py")))["describe"]()
    parts = (
        f'"{part}": {{\n' + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in items.items()) + "}"
        for part, items in surface.items()
    )
    (folder / "surface.json").write_text("{" + ",\n".join(parts) + "}\n")

    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 4, 6, 6), 16, name="stem"))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", net.conv(stem, 16, 1, name="middle"))))
    graph = net.build(net.linear(net.op("Relu", net.linear(pooled, 32, name="hidden")), 8, name="head"))
    qcore.write_onnx(graph, model := folder / "model.onnx")
    np.savez(data := folder / "data.npz", x=(x := net.random(32, 4, 6, 6)))
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / f"recipe-{encoding}.toml").write_text(RECIPE, encoding, newline="\r\n")
    (folder / "chip.toml").write_text(TABLE)

    settings = {name: {"recipe": name} for name in qcore.Registry().names(qcore.RecipeEntry)}
    settings["recipe-file"] = {"recipe": folder / "recipe-utf-16.toml"}
    settings["stepped-back"] = {"min_sqnr": 60}
    settings["dpu"] = {"backend": "dpu"}
    (folder / "runs").mkdir(exist_ok=True)
    outputs = {}
    for name, chosen in settings.items():
        result = qcore.quantize(model, data, **chosen)
        result.save(folder / "runs" / f"{name}.qcore")
        (outputs[name],) = result.run({"x": x}).values()
    np.savez(folder / "outputs.npz", **outputs)
    kept = {"checkpoint": folder / "checkpoint"}
    qcore.quantize(model, data, "w4a8", passes=[("gptq", kept), ("blocktune", kept | {"iterations": 20})])
    record_scaled(folder / "scaled")


def record_scaled(folder):
    """A checkpoint of a model with padding, whose outlying channels the recipe scales."""
    folder.mkdir()
    net = GraphBuilder()
    x, mask = net.input("batch", 8, 32), net.input("batch", 8, name="attention_mask")
    y = net.linear(net.op("Mul", x, (2 * net.random(32)).exp()), 32)
    qcore.write_onnx(net.build(net.op("MatMul", mask, y)), folder / "model.onnx")
    real = np.tile(np.float32([1, 1, 1, 0, 0, 0, 0, 0]), (8, 1))
    np.savez(folder / "data.npz", x=net.random(8, 8, 32), attention_mask=real)
    passes = [("gptq", {"checkpoint": folder / "checkpoint"})]
    (folder / "recipe.toml").write_text('extends = "int8-best"\nactivations = { dynamic = true }\n')
    qcore.quantize(folder / "model.onnx", folder / "data.npz", folder / "recipe.toml", passes=passes)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
