"""Store what a release writes. With that release installed:  python tests/release/record.py tests/release/RELEASE"""

import sys
from pathlib import Path

import numpy as np
import onnx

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
#: The passes that later releases lack.
RETIRED = """\
extends = "int8"

[passes]
absorb-bias = { deviations = 2 }
awq = { strength = 0.5 }
rotate = true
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


def record_0893d07(folder):
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 4, 6, 6), 16, name="stem"))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", net.conv(stem, 16, 1, name="middle"))))
    graph = net.build(net.linear(net.op("Relu", net.linear(pooled, 32, name="hidden")), 8, name="head"))
    qcore.write_onnx(graph, model := folder / "model.onnx")
    np.savez(data := folder / "data.npz", x=(x := net.random(32, 4, 6, 6).numpy()))
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / f"recipe-{encoding}.toml").write_text(RECIPE, encoding, newline="\r\n")
    (folder / "chip.toml").write_text(TABLE)

    settings = {name: {"recipe": name} for name in qcore.Registry().names(qcore.RecipeEntry)}
    settings["recipe-file"] = {"recipe": folder / "recipe-utf-16.toml"}
    settings["stepped-back"] = {"min_sqnr": 60}
    settings["dpu"] = {"backend": "dpu"}
    record_runs(folder, {name: qcore.quantize(model, data, **chosen) for name, chosen in settings.items()}, x)
    record_checkpoint(folder, model, data)
    record_scaled(folder / "scaled")


def record_90d58c5(folder):
    """On the model and the data of 0893d07. The file that each run exported is kept too."""
    model, data = folder.with_name("0893d07") / "model.onnx", folder.with_name("0893d07") / "data.npz"
    (recipe := folder / "retired.toml").write_text(RETIRED, "utf-8")
    proto = onnx.load(model)
    hidden = next(node.output[0] for node in proto.graph.node if node.name == "hidden")
    results = {
        "outputs": qcore.quantize(model, data, "int8", outputs=[hidden]),
        "w4": qcore.quantize(model, data, "w4"),
        "float16": qcore.quantize(in_float16(proto), data, "int8"),
        "litert": qcore.quantize(model, data, backend="litert:integer_io=true"),
        "retired": qcore.quantize(model, data, recipe),
    }
    record_runs(folder, results, np.load(data)["x"])
    (folder / "files").mkdir()
    for name in ("outputs", "w4", "float16", "litert"):
        results[name].export(folder / "files" / f"{name}.{'tflite' if name == 'litert' else 'onnx'}")
    record_checkpoint(folder, model, data)


def in_float16(proto):
    for tensor in proto.graph.initializer:
        halves = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(halves, tensor.name))
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return proto


def record_runs(folder, results, x):
    (folder / "runs").mkdir(parents=True)
    outputs = {}
    for name, result in results.items():
        result.save(folder / "runs" / f"{name}.qcore")
        (outputs[name],) = result.run({"x": x.astype(np.float16) if name == "float16" else x}).values()
    np.savez(folder / "outputs.npz", **outputs)


def record_checkpoint(folder, model, data):
    kept = {"checkpoint": folder / "checkpoint"}
    qcore.quantize(model, data, "w4a8", passes=[("gptq", kept), ("blocktune", kept | {"iterations": 20})])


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
    folder = Path(sys.argv[1])
    {"0893d07": record_0893d07, "90d58c5": record_90d58c5}[folder.name](folder)
