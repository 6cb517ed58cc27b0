"""Each rule is broken in a file that was right, and must then be named."""

import numpy as np
import onnx
import pytest
import torch

import qcore
from qcore.cli import main
from qcore.onnx import from_onnx, write_onnx
from qcore_targets.checker import check_file
from qcore_targets.table import built_in


def decoder(file, layer, index):
    return file.producer(file[layer].inputs[index])


def rescale(layer, index, factor):
    def edit(file):
        node = decoder(file, layer, index)
        file.set_constant(node, 1, file.constant(node, 1) * factor)

    return edit


def shift_zero_point(file):
    file.set_constant(decoder(file, "stem", 0), 2, torch.tensor(3, dtype=torch.int8))


def scale_along_inputs(file):
    decoder(file, "first", 1).attributes["axis"] = 1


def scale_each_channel(file):
    node = decoder(file, "first", 1)
    file.set_constant(node, 1, file.constant(node, 1).repeat(16))
    node.attributes["axis"] = 0


def float_bias(file):
    file.set_constant(file["first"], 2, torch.zeros(16))


def float_output(file):
    file.set_input(file["sum"], 0, file["second"].outputs[0])


def float_input(file):
    file.set_input(file["stem"], 0, "x")


def wide_stride(file):
    file["stem"].attributes["strides"] = [9, 9]


def computed_scale(file):
    node = decoder(file, "stem", 0)
    file.set_input(node, 1, file.add("ReduceMax", ["x"], before=node).outputs[0])


def regrid_flatten(file):
    rescale("head", 0, 2)(file)


def lowest_code(file):
    node = decoder(file, "first", 1)
    file.set_constant(node, 0, torch.full_like(file.constant(node, 0), -128))


def integer_operator(file):
    file["first"].type = "ConvInteger"


@pytest.mark.parametrize(
    ("backend", "edit", "rule"),
    [
        ("tensorrt", shift_zero_point, 'activations with symmetric = true, not false (at "stem")'),
        ("tensorrt", scale_along_inputs, 'scales must lie along its output channels (at "first")'),
        ("tensorrt", rescale("first", 1, -1), "scales must be positive and finite"),
        ("tensorrt", computed_scale, "scales and zero points must be constants"),
        ("tensorrt", integer_operator, 'does not read ConvInteger (at "first")'),
        ("qnn", lowest_code, "weights with codes from -127 to 127"),
        ("qnn", rescale("first", 2, 1.5), "an int32 bias must have the scale input scale × weight scale"),
        ("qnn", float_bias, 'a bias in int32, not in float (at "first")'),
        ("qnn", float_output, "the output of a Conv must be quantized"),
        ("qnn", float_input, 'the weights of a layer with float activations in float (at "stem")'),
        ("qnn", regrid_flatten, "the inputs and output of a Flatten must share one scale"),
        ("dpu", rescale("first", 1, 1.5), 'power_of_two = true, not false (at "first")'),
        ("dpu", rescale("first", 2, 1.5), "× a power of two"),
        ("dpu", rescale("first", 2, 2.0**17), "a bias shift (input + weight - bias) from 0 to 16"),
        ("dpu", rescale("first", 1, 2.0**-17), "a cut shift (input + weight - output) from 0 to 16"),
        ("dpu", rescale("sum", 0, 2.0**-20), "a read shift"),
        ("dpu", scale_each_channel, 'granularity = "tensor", not "channel"'),
        ("dpu", wide_stride, 'Conv with strides from 1 to 8, not 9 (at "stem")'),
    ],
)
def test_a_broken_rule_is_named(residual, plain, tmp_path, backend, edit, rule):
    qcore.quantize(*residual, plain, backend).export(tmp_path / "out.onnx")
    file = from_onnx(onnx.load(tmp_path / "out.onnx"))
    assert check_file(built_in(backend), file).broken_rules == []
    edit(file)
    assert rule in "\n".join(check_file(built_in(backend), file).broken_rules)


def test_an_export_for_another_chip_says_what_it_breaks(residual, plain, tmp_path):
    result = qcore.quantize(*residual, plain, "tensorrt")
    result.config.integer_bias = True
    assert any("a bias in float, not in int32" in note for note in result.export(tmp_path / "out.onnx").notes)


def test_the_command_exits_by_the_rules(residual, tmp_path, capsys):
    graph, feeds = residual
    write_onnx(graph, model := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", x=torch.cat([feed["x"] for feed in feeds]))
    out = tmp_path / "out.onnx"
    assert main(["quantize", str(model), "--data", str(data), "-o", str(out), "--backend", "tensorrt"]) == 0
    assert main(["verify", str(model), str(out), "--data", str(data), "--backend", "dpu"]) == 1
    assert "dpu takes a bias in int8, not in float" in capsys.readouterr().out
    out.write_bytes(b"not a model")
    assert main(["verify", str(model), str(out), "--data", str(data), "--backend", "dpu"]) == 2
