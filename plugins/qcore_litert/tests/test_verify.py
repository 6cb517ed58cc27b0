import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

import qcore
from qcore.testing import GraphBuilder


@pytest.fixture(scope="module")
def made(write):
    net = GraphBuilder()
    x = net.input("batch", 3, 6, 5)
    for name in ("first", "second", "third"):
        x = net.op("Relu", net.conv(x, 8, name=name))
    graph, feeds = net.build(x), net.samples(3)
    return graph, feeds, write(graph, feeds, options="integer_io").path


@pytest.fixture
def verify_edited(made, tmp_path):
    graph, feeds, path = made

    def verify(edit):
        model = schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()), 0)
        edit(model, model.subgraphs[0])
        flatbuffer_utils.write_model(model, str(tmp_path / "edited.tflite"))
        return qcore.verify(graph, tmp_path / "edited.tflite", feeds)

    return verify


def test_a_sound_file_passes_with_each_operator_checked(made):
    report = qcore.verify(made[0], made[2], made[1])
    assert (report["passed"], report["warnings"], report["samples"]) == (True, [], 6)
    assert "Layers: 3 on integer kernels; no Transpose" in report["notes"]
    assert "Each of its 3 integer operators is within one step of the simulation." in report["notes"]


def test_the_first_layer_that_departs_from_the_simulation_is_named(verify_edited):
    def edit(model, main):  # the kernel takes it for granted that a bias has the scale of input times weight
        for operator in main.operators[1:]:
            main.tensors[operator.inputs[2]].quantization.scale *= 4

    assert verify_edited(edit)["warnings"][0].startswith('"second" (CONV_2D) is the first layer that departs')


def test_the_layer_with_wrong_weights_is_named(verify_edited):
    def edit(model, main):
        buffer = model.buffers[main.tensors[main.operators[1].inputs[1]].buffer]
        buffer.data = np.roll(buffer.data, 1)

    report = verify_edited(edit)
    assert not report["passed"]
    assert report["warnings"][0].startswith('the file loses the float model at "second" (CONV_2D)')


def test_another_tools_file_is_matched_by_position_and_shape(made, verify_edited):
    def edit(model, main):
        model.metadata = model.signatureDefs = None
        for number, tensor in enumerate(main.tensors):
            tensor.name = f"tensor{number}"
        main.tensors[main.inputs[0]].shapeSignature = [-1, 6, 5, 3]

    assert verify_edited(edit)["outputs"] == qcore.verify(made[0], made[2], made[1])["outputs"]


def test_a_file_of_another_model_is_refused(made):
    net = GraphBuilder()
    with pytest.raises(qcore.InputError, match=r'takes "x" as \[1, 6, 5, 3\], but the samples have'):
        qcore.verify(net.build(net.conv(net.input(1, 3, 9, 9), 8)), made[2], net.samples(1))
    net = GraphBuilder()
    with pytest.raises(qcore.InputError, match=r"as \[1, 6, 5, 8\], but the model gives \[1, 2, 6, 5\]"):
        qcore.verify(net.build(net.conv(net.input(1, 3, 6, 5), 2)), made[2], net.samples(1))


@pytest.mark.parametrize(("length", "words"), [(0, "not a .tflite file"), (40, "cut short"), (1500, "cut short")])
def test_a_damaged_file_is_refused(made, tmp_path, length, words):
    (tmp_path / "cut.tflite").write_bytes(made[2].read_bytes()[:length])
    with pytest.raises(qcore.InputError, match=words):
        qcore.verify(made[0], tmp_path / "cut.tflite", made[1])


def test_texts_of_any_length_are_padded_to_the_files_and_timed_beside_float(tmp_path):
    net = GraphBuilder()
    ids, mask = (net.input("batch", "length", name=name, dtype=torch.int64) for name in ("ids", "attention_mask"))
    hidden = net.linear(net.op("Gather", net.random(50, 16), ids), 16)
    shown = net.op("Unsqueeze", net.op("Cast", mask, to=1), torch.tensor([2]))
    graph = net.build(net.op("ReduceSum", net.op("Mul", hidden, shown), torch.tensor([1]), keepdims=0))
    texts = [torch.arange(start, start + 3 + start % 5)[None] for start in range(24)]
    feeds = [{"ids": text, "attention_mask": torch.ones_like(text)} for text in texts]
    export = qcore.quantize(graph, feeds, "w8", "litert").export(tmp_path / "m.tflite")
    assert (export.verdict, export.report["runtime"]) == ("passed", "LiteRT")
    assert export.report["speedup"] == pytest.approx(export.report["float_ms"] / export.report["quantized_ms"], 1e-4)
    report = qcore.verify(graph, export.path, feeds)
    assert (report["passed"], report["samples"]) == (True, 24)
