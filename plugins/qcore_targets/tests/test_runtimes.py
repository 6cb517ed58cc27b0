"""A file is one that its runtime takes, and gives there what the summary says."""

import logging

import onnx
import pytest
import torch

import qcore
from qcore.onnx import QdqReader, Shapes
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def layers(result):
    return {layer["name"]: layer for layer in result.report["layers"]}


def products(*widths):
    """A chain of layers, each named by its number of inputs."""
    net = GraphBuilder()
    x = net.input("batch", widths[0])
    for inputs, outputs in zip(widths, [*widths[1:], 64], strict=True):
        x = net.linear(x, outputs, bias=False, name=str(inputs))
    return net.build(x), net.samples(4, 8)


def four_bits(block):
    return {"extends": "float", "weights": {"bits": 4, "block": block}}


@pytest.mark.needs("openvino")
def test_openvino_gets_whole_blocks_and_whole_bytes(verify):
    graph, feeds = products(128, 32, 96, 134, 67, 66, 99)
    result = qcore.quantize(graph, feeds, four_bits(64), "openvino")
    assert [layer["weights"] for layer in layers(result).values()] == [
        *(f"int4 in blocks of {size}" for size in (64, 32, 48)),
        *("int4 per channel", "int8 per channel", "int4 in blocks of 22", "int8 per channel"),
    ]
    verdict, (name,) = verify(result, feeds), graph.outputs
    assert (verdict["runtime"], verdict["broken_rules"]) == ("openvino", [])
    assert sqnr([result.run(feed)[name] for feed in feeds], [found[name] for found in verdict["outputs"]]) > 30


@pytest.mark.parametrize(("block", "blocks"), [(64, [64, 64]), (128, [128, 64]), (32, [64, 64])])
def test_tensorrt_gets_the_blocks_that_it_has_or_float(verify, block, blocks):
    graph, feeds = products(128, 192, 96)
    result = qcore.quantize(graph, feeds, four_bits(block), "tensorrt")
    assert [layer["weights"] for layer in layers(result).values()] == [
        *(f"int4 in blocks of {n}" for n in blocks),
        "float",
    ]
    assert layers(result)["96"]["reason"] == f"tensorrt takes no blocks of {block} in a weight of [96, 64]"
    assert verify(result, feeds)["broken_rules"] == []


def test_a_block_that_was_placed_for_another_runtime_is_named(tmp_path):
    export = qcore.quantize(*products(96), four_bits(64)).export(tmp_path / "out.onnx", "tensorrt")
    assert "takes no blocks of 64 in a weight of [96, 64]" in export.notes[0]


@pytest.mark.needs("openvino")
def test_the_summary_counts_what_openvino_rounds_by_default(verify):
    net, gain = GraphBuilder(), torch.tensor([60.0, *[1.0] * 31]).repeat(4)
    x = net.op("Mul", net.op("Tanh", net.input("batch", 128)), gain)
    graph, feeds = net.build(y := net.op("MatMul", x, net.random(128, 128) / gain[:, None])), net.samples(4, 8)
    result = qcore.quantize(graph, feeds, "w8", "openvino")
    found = sqnr(
        [run_in_runtime(graph, feed)[y] for feed in feeds], [out[y] for out in verify(result, feeds)["outputs"]]
    )
    assert found > result.report["outputs"][0]["sqnr_db"] - 1  # a CPU without those kernels does better


@pytest.mark.parametrize("backend", ["qnn", "dpu"])
@pytest.mark.parametrize(
    ("recipe", "passes"),
    [("int8", []), ("int8-best", []), ("int8-per-tensor", []), ("int8", ["blocktune:iterations=8"])],
)
def test_the_rules_hold_under_every_recipe(verify, backend, recipe, passes):
    for plugin in ("qcore_blocktune", "qcore_equalize"):
        pytest.importorskip(plugin)
    net = GraphBuilder()
    x = net.input("batch", 6, 32)
    hidden = net.op("LayerNormalization", x, net.random(32).exp())
    query, key, value = (net.linear(hidden, 32) for _ in range(3))
    weights = net.op("Softmax", net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1])))
    x = net.op("Add", x, net.linear(net.op("MatMul", weights, value), 32))
    graph, feeds = net.build(net.linear(net.op("Relu", net.linear(x, 64)), 8)), net.samples(8)
    result = qcore.quantize(graph, feeds, recipe, backend, passes, min_sqnr=-100)
    assert {layer["mode"] for layer in layers(result).values()} == {"integer"}
    assert verify(result, feeds[:1])["broken_rules"] == []


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (lambda net, x: net.op("LeakyRelu", x, alpha=0.2, name="odd"), "LeakyRelu with alpha 0.101562, not 0.2"),
        (lambda net, x: net.conv(x, 4, pads=[3] * 4, name="odd"), "Conv with excess_padding 0, not 1"),
        (lambda net, x: net.conv(x, 5000, 1, name="odd"), "Conv with channels from 1 to 4096, not 5000"),
        (lambda net, x: net.op("LeakyRelu", x, alpha=26 / 256, name="odd"), None),
        (lambda net, x: net.conv(x, 4, pads=[4] * 4, dilations=[2, 2], name="odd"), None),
    ],
)
def test_the_dpu_names_what_is_beyond_its_limits(plain, verify, caplog, tmp_path, step, rule):
    net = GraphBuilder()
    graph, feeds = net.build(step(net, net.conv(net.input("batch", 4, 4, 4), 4))), net.samples(2)
    with caplog.at_level(logging.WARNING):
        qcore.quantize(graph, feeds, plain, "dpu")
    assert caplog.messages == [f'dpu cannot run "odd" in integers: dpu takes {rule}'] * bool(rule)
    lax = tmp_path / "lax.toml"
    lax.write_text('extends = "dpu"\nlimits = { Conv = {}, LeakyRelu = {} }')
    broken = verify(qcore.quantize(graph, feeds, plain, str(lax)), feeds, "dpu")["broken_rules"]
    assert broken == [f'dpu takes {rule} (at "odd")'] * bool(rule)


def test_tensorrt_is_advised_by_release(residual, plain, tmp_path):
    result = qcore.quantize(*residual, plain, "tensorrt")
    advice = [note for note in result.export(tmp_path / "old.onnx").notes if "old.cache" in note]
    assert advice[0].startswith("Only TensorRT 10 and older")
    assert result.export(tmp_path / "new.onnx", "tensorrt:cache_version=110000").files == (tmp_path / "new.onnx",)


@pytest.mark.parametrize("edges", [torch.float16, torch.float32])
def test_a_float16_model_stays_float16_for_tensorrt(plain, verify, tmp_path, edges):
    net, half, single = GraphBuilder(opset=17), onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    x = net.op("Cast", net.input("batch", 4, 4, 4, dtype=edges), to=half)
    weight = net.random(8, 4, 3, 3, scale=0.2) * torch.tensor([1e-6, *[1.0] * 7]).reshape(8, 1, 1, 1)
    x = net.op("Resize", net.op("Conv", x, weight.half(), net.random(8).half()), "", torch.tensor([1.0, 1, 2, 2]))
    squares = net.op("Pow", net.op("Cast", x, to=single), torch.tensor(2.0), name="wide")
    x = net.op("Conv", net.op("Cast", net.op("Sqrt", squares), to=half), net.random(8, 8, 1, 1).half(), name="last")
    y = net.op("Cast", x, to=half if edges == torch.float16 else single)
    graph, feeds = net.build(y), net.samples(4)
    result = qcore.quantize(graph, feeds, plain, "tensorrt")
    verdict = verify(result, feeds)
    assert verdict["broken_rules"] == []
    assert sqnr([run_in_runtime(graph, feed)[y] for feed in feeds], [out[y] for out in verdict["outputs"]]) > 25
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    file = QdqReader(tmp_path / "out.onnx").graph
    shapes = Shapes(file)
    types = {op.kind: shapes.dtype(op.outputs[0]) for op in file.walk() if op.kind not in ("Cast", "QuantizeLinear")}
    assert types == dict.fromkeys(["DequantizeLinear", "Conv", "Resize"], torch.float16) | dict.fromkeys(
        ["Pow", "Sqrt"], torch.float32
    )
    assert shapes.dtype(y) == edges
