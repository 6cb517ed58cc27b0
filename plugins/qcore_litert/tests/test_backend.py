import json

import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from torch import tensor

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, check_backend, run_in_runtime, sqnr


def classifier():
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 16, 16, name="pixels"), 8, strides=[2, 2]))
    inner = net.op("Clip", net.conv(stem, 8, group=8), tensor(0.0), tensor(6.0))
    block = net.op("Relu", net.op("Add", net.conv(inner, 8, 1), stem))
    return net.build(net.linear(net.op("Flatten", block), 10)), net.samples(4)


def detector():
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input(1, 3, 8, 8), 8))
    boxes, scores = (net.op("Reshape", net.conv(features, n, 1), tensor([1, n, 64])) for n in (4, 3))
    parts = net.op("Mul", boxes, tensor(100.0)), net.op("Sigmoid", scores)
    return net.build(net.graph.add("Concat", parts, ["found"], axis=1).outputs[0]), net.samples(4)


def encoder(width=64):
    net = GraphBuilder()
    ids = net.input("batch", "tokens", name="ids", dtype=torch.int64)
    rows = net.op("Gather", net.random(50, width), ids)
    normal = net.op("LayerNormalization", rows, net.random(width), net.random(width))
    hidden = net.linear(normal, 96, name="up")
    gate = net.op("Add", net.op("Erf", net.op("Div", hidden, tensor(2**0.5))), tensor(1.0))
    hidden = net.op("Mul", net.op("Mul", tensor(0.5), hidden), gate)
    feeds = [{"ids": torch.arange(start, start + 12).reshape(2, 6)} for start in (0, 12, 24, 36)]
    return net.build(net.op("Add", net.linear(hidden, width, name="down"), rows)), feeds


def singles(feeds):
    return [{name: value[:1] for name, value in feed.items()} for feed in feeds]


def grid(details):
    return details["quantization"]


@pytest.mark.parametrize("name", ["litert", "litert:integer_io=true"])
def test_it_keeps_the_contract_of_a_backend(name):
    check_backend(name)


def test_a_classifier_is_fused_and_has_no_transpose(write):
    file = write(*classifier())
    layers = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 1, "ADD": 1, "FULLY_CONNECTED": 1}
    assert file.operators == layers | {"QUANTIZE": 1, "PAD": 1, "RESHAPE": 1, "DEQUANTIZE": 1}
    assert 'Input "pixels" is float32[1, 16, 16, 3], channels-last (NHWC).' in file.notes


def test_weights_and_biases_follow_the_specification(write):
    file = write(*classifier())
    for code, axis in (("CONV_2D", 0), ("DEPTHWISE_CONV_2D", 3), ("FULLY_CONNECTED", 0)):
        for data, weight, bias, output in file.operands(code):
            assert [item["dtype"] for item in (data, weight, bias, output)] == [np.int8, np.int8, np.int32, np.int8]
            of_weight, of_bias = weight["quantization_parameters"], bias["quantization_parameters"]
            assert (of_weight["quantized_dimension"], len(of_weight["scales"])) == (axis, weight["shape"][axis])
            assert not of_weight["zero_points"].any()
            assert file.interpreter.get_tensor(weight["index"]).min() >= -127
            np.testing.assert_allclose(of_bias["scales"], grid(data)[0] * of_weight["scales"], rtol=1e-6)


def test_grids_are_fixed_and_shared_where_the_specification_says(write):
    net = GraphBuilder()
    x = net.conv(net.input(1, 3, 8, 8), 4)
    joined = net.op("Concat", *(net.op(kind, x) for kind in ("Sigmoid", "Tanh", "Softmax")), x, axis=1)
    file = write(net.build(net.conv(net.op("AveragePool", joined, kernel_shape=[2, 2]), 4)), net.samples(4))
    fixed = {code: grid(file.operands(code)[0][-1]) for code in ("LOGISTIC", "TANH", "SOFTMAX")}
    assert fixed == {"LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0), "SOFTMAX": (1 / 256, -128)}
    assert len({grid(item) for code in ("CONCATENATION", "AVERAGE_POOL_2D") for item in file.operands(code)[0]}) == 1
    assert file.result.report["outputs"][0]["sqnr_db"] > 25


def test_weights_lie_aligned_in_the_file(write):
    content = write(*classifier()).path.read_bytes()
    model, start = schema.Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = [model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - start) % 16 for buffer in buffers} == {0}


def test_operators_have_the_versions_that_their_types_need(write):
    def versions(file):
        codes = schema.ModelT.InitFromPackedBuf(file.path.read_bytes(), 0).operatorCodes
        found = {code.builtinCode: code.version for code in codes}
        return [found[getattr(schema.BuiltinOperator, name)] for name in ("CONV_2D", "FULLY_CONNECTED")]

    graph, feeds = classifier()
    assert versions(write(graph, None, "float")) == [1, 1]
    assert versions(write(graph, feeds)) == [3, 4]
    assert versions(write(graph, None, "dynamic")) == [5, 12]


@pytest.mark.parametrize(("recipe", "dtype"), [("int8", np.int8), ("w8a16", np.int16)])
def test_integer_inputs_and_outputs_keep_their_names(write, recipe, dtype):
    graph, feeds = classifier()
    file = write(graph, feeds, recipe, "integer_io")
    signature = {"inputs": ["pixels"], "outputs": list(graph.outputs)}
    assert file.interpreter.get_signature_list() == {"serving_default": signature}
    (given,), (taken,) = file.interpreter.get_input_details(), file.interpreter.get_output_details()
    assert given["dtype"] == taken["dtype"] == dtype
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(file.operators)
    assert f"scale {grid(given)[0]:.9g} and zero point {grid(given)[1]}" in file.notes[0]
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), singles(feeds)) > 25


def test_a_widened_layer_leaves_the_inputs_and_outputs_at_int8(write):
    graph, feeds = classifier()
    rules = [{"position": position, "activations": {"bits": 16}} for position in ("first", "last")]
    file = write(graph, feeds, {"extends": "int8", "rules": rules}, "integer_io")
    ports = [*file.interpreter.get_input_details(), *file.interpreter.get_output_details()]
    assert [port["dtype"] for port in ports] == [np.int8, np.int8]
    assert file.operands("FULLY_CONNECTED")[0][0]["dtype"] == np.int16
    assert file.agreement(file.result.run, singles(feeds)) > 30


def test_the_guard_keeps_integers_throughout_and_int8_at_the_borders(write):
    file = write(*classifier(), "int8", "integer_io", min_sqnr=60)
    ports = [*file.interpreter.get_input_details(), *file.interpreter.get_output_details()]
    assert [port["dtype"] for port in ports] == [np.int8, np.int8]
    types = {item["dtype"] for item in file.tensors.values()}
    assert np.int16 in types
    assert np.float32 not in types


def test_on_a_phone_the_guard_steps_back_to_fast_kernels(write):
    graph, feeds = classifier()
    file = write(graph, feeds, "int8", min_sqnr=45)
    assert file.result.report["details"]["step-back"]
    assert np.int16 not in {item["dtype"] for item in file.tensors.values()}
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), singles(feeds)) > 44


def test_boxes_and_scores_get_a_scale_each_when_split(write):
    graph, feeds = detector()
    joined = write(graph, feeds, options="integer_io")
    assert any("split_outputs=true" in warning for warning in joined.result.report["warnings"])
    split = write(graph, feeds, options="integer_io=true,split_outputs=true")
    assert not split.result.report["warnings"]
    assert [port["dtype"] for port in split.interpreter.get_output_details()] == [np.int8, np.int8]
    boxes, scores = run_in_runtime(graph, feeds[0])["found"].split([4, 3], 1)
    assert sqnr(scores, joined.run(feeds[0])["found"][:, 4:]) < 10
    parts = split.run(feeds[0])
    assert min(sqnr(boxes, parts["found_0"]), sqnr(scores, parts["found_1"])) > 30
    assert qcore.verify(graph, split.path, feeds)["outputs"][0]["worst_part_db"] > 30


def test_keypoints_and_their_confidences_get_a_scale_each_when_split(write):
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 8))

    def part(*shape):
        return net.op("Reshape", net.conv(features, torch.Size(shape).numel(), 1), tensor([0, *shape, 64]))

    boxes, places = (net.op("Mul", part(*shape), tensor(100.0)) for shape in ([4], [3, 2]))
    points = net.op("Reshape", net.op("Concat", places, net.op("Sigmoid", part(3, 1)), axis=2), tensor([0, 9, -1]))
    head = net.op("Concat", boxes, net.op("Sigmoid", part(2)), axis=1)
    graph = net.build(net.graph.add("Concat", [head, points], ["found"], axis=1).outputs[0])
    feeds = singles(net.samples(8))
    file = write(graph, feeds, options="integer_io=true,split_outputs=true")
    assert "GATHER" not in file.operators
    expected, parts = run_in_runtime(graph, feeds[0])["found"], file.run(feeds[0])
    assert sqnr(expected[:, [6, 7, 9, 10, 12, 13]], parts["found_2"]) > 25
    assert sqnr(expected[:, 8::3], parts["found_3"]) > 25
    assert qcore.verify(graph, file.path, feeds)["outputs"][0]["worst_part_db"] > 25


def test_with_float_outputs_the_decoding_stays_in_float(write):
    file = write(*detector())
    assert {item["dtype"] for item in file.operands("CONCATENATION")[0]} == {np.float32}
    assert {operands[0]["dtype"] for operands in file.operands("CONV_2D")} == {np.int8}


@pytest.mark.parametrize("options", ["", "integer_io"])
def test_a_head_that_picks_its_best_rows_is_written(write, options):
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input(1, 3, 8, 8), 8))
    boxes, logits = (net.op("Reshape", net.conv(features, n, 1), tensor([1, n, 64])) for n in (4, 3))
    scores, places = net.graph.add("TopK", [net.op("Flatten", logits), tensor([5])], 2).outputs
    anchors = net.op("Expand", net.op("Mod", places, tensor(64)), tensor([1, 4, 5]))
    graph = net.build(net.op("GatherElements", boxes, anchors, axis=2), scores, net.op("Div", places, tensor(64)))
    file = write(graph, feeds := net.samples(4), options=options)
    assert {operands[0]["dtype"] for operands in file.operands("CONV_2D")} == {np.int8}
    assert file.agreement(file.result.run, feeds, OpResolverType.BUILTIN_REF) > 30


def test_splitting_needs_a_concat():
    with pytest.raises(qcore.InputError, match="needs an output that a Concat makes"):
        qcore.quantize(*classifier(), backend="litert:split_outputs")


@pytest.mark.parametrize(("recipe", "least"), [("int8", 28), ("dynamic", 28), ("dynamic-w4", 14)])
def test_a_transformer_gets_ranges_taken_at_run_time(write, recipe, least):
    graph, feeds = encoder()
    file = write(graph, feeds, recipe)
    assert [layer["mode"] for layer in file.result.report["layers"]] == ["weight-only", "dynamic", "dynamic"]
    assert [file.operators[code] for code in ("EMBEDDING_LOOKUP", "FULLY_CONNECTED", "GELU")] == [1, 2, 1]
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), singles(feeds)) > least
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert file.agreement(file.result.run, singles(feeds), resolver) > 28


def test_blocks_take_four_bits_and_a_short_row_one_scale(write):
    file = write(*encoder(width=40), "dynamic-w4")
    weights = [layer["weights"] for layer in file.result.report["layers"][1:]]
    assert weights == ["int4 per channel", "int4 in blocks of 32"]
    assert write(*encoder(width=40), "dynamic").path.stat().st_size - file.path.stat().st_size > 0.4 * 2 * 40 * 96


def test_what_has_no_integer_kernel_is_named_for_an_npu(write):
    graph, feeds = encoder()
    file = write(graph, feeds, options="integer_io")
    assert "RSQRT" in file.notes[-1]
    assert {operands[0]["dtype"] for operands in file.operands("CONV_2D")} == {np.int8}
    assert file.agreement(file.result.run, singles(feeds)) > 30


def test_the_input_shape_sets_the_length_whatever_the_samples_have(write):
    graph, feeds = encoder()
    file = write(graph, feeds, "int8", images=qcore.ImageOptions(input_shape=(3, 9)))
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), [{"ids": torch.arange(27).reshape(3, 9)}]) > 28


def test_a_model_that_is_channels_last_already_gets_no_transpose(write):
    net = GraphBuilder()
    inner = net.conv(net.op("Transpose", net.input(1, 6, 7, 3), perm=[0, 3, 1, 2]), 4)
    file = write(net.build(net.op("Transpose", inner, perm=[0, 2, 3, 1])), None, "float")
    assert file.operators == {"CONV_2D": 1}
    assert not any("channels-last" in note for note in file.notes)


def test_a_spelled_out_hard_swish_is_one_operator(write):
    net = GraphBuilder(opset=11)
    x = net.conv(net.input(1, 3, 6, 6), 4)
    gate = net.op("Clip", net.op("Add", x, tensor(3.0)), tensor(0.0), tensor(6.0))
    other = net.op("Mul", x, net.op("HardSigmoid", x, alpha=0.2))
    graph = net.build(net.op("Div", net.op("Mul", x, gate), tensor(6.0)), other)
    file = write(graph, None, "float")
    assert file.operators["HARD_SWISH"] == 1
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), net.samples(1)) > 80


@pytest.mark.parametrize(
    ("recipe", "options", "count"), [("int8", "", 0), ("int8", "integer_io", 1), ("w8a16", "integer_io", 0)]
)
def test_hard_swish_takes_the_integer_kernels_that_the_device_has(write, recipe, options, count):
    net = GraphBuilder()
    graph = net.build(net.conv(net.op("HardSwish", net.conv(net.input(1, 3, 6, 6), 4)), 4))
    file = write(graph, feeds := net.samples(4), recipe, options)
    assert file.operators["HARD_SWISH"] == count
    assert file.operators["DEQUANTIZE"] == (not options)
    assert file.agreement(lambda feed: run_in_runtime(graph, feed), feeds) > 28


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model


def test_a_branch_is_chosen_at_run_time(write):
    model = parsed(
        """g (float[1, 16] x, bool pick) => (float[1, 16] y) {
        h = MatMul(x, w)
        y = If(pick) <then_branch = a () => (float[1, 16] p) { p = MatMul(h, w) },
                      else_branch = b () => (float[1, 16] q) { q = Sub(h, x) }> }""",
        w=GraphBuilder().random(16, 16).numpy(),
    )
    feeds = [{"x": GraphBuilder(seed=seed).random(1, 16), "pick": tensor(seed % 2 == 0)} for seed in range(8)]
    for recipe, least in (("float", 80), ("int8", 25)):
        file = write(model, feeds, recipe)
        assert file.operators["IF"] == 1
        assert file.agreement(lambda feed: run_in_runtime(model, feed), feeds[:2]) > least


def test_what_follows_from_shapes_is_computed_as_the_file_is_written(write):
    model = parsed(
        """g (float[n, 2, h, w] x) => (float[n, 2, h, w] y) {
        a = Conv(x, k) size = Shape<start = 3>(a) width = Cast<to = 1>(size)
        steps = Mul(width, half) y = Add(a, steps) }""",
        k=np.float32([[1, 2], [3, -1]]).reshape(2, 2, 1, 1),
        half=np.float32(0.5),
    )
    feeds = [{"x": GraphBuilder().random(1, 2, 5, 6)}]
    file = write(model, feeds, options="integer_io")
    assert file.operators == {"CONV_2D": 1, "ADD": 1}
    assert file.agreement(lambda feed: run_in_runtime(model, feed), feeds) > 30


def test_an_output_may_be_an_input_a_constant_or_another_output(write):
    model = parsed(
        """g (float[1, 4] x, float[2] unused) => (float[1, 4] a, float[1, 4] b, float[1, 4] c, int64[2] d) {
        a = Identity(x) b = Relu(x) c = Identity(b) d = Shape(x) }"""
    )
    feeds = [{"x": GraphBuilder().random(1, 4), "unused": torch.zeros(2)}]
    assert write(model, None, "float").agreement(lambda feed: run_in_runtime(model, feed), feeds) > 80
    assert write(model, feeds, options="integer_io").agreement(lambda feed: run_in_runtime(model, feed), feeds) > 30


def test_a_layer_whose_output_never_changes_still_loads(write):
    net = GraphBuilder()
    dead = net.op(
        "Relu", net.op("Conv", net.input(1, 3, 4, 4), net.random(4, 3, 1, 1, scale=500), torch.full([4], -1e5))
    )
    file = write(net.build(net.conv(dead, 4)), feeds := net.samples(2))
    assert file.agreement(file.result.run, feeds) > 30


def test_all_that_cannot_be_written_is_listed_at_once_before_any_work(tmp_path):
    net = GraphBuilder()
    volume = net.conv(net.input(1, 2, 4, 4, 4), 2, name="cube")
    found = net.op("Cast", net.op("NonZero", net.op("Acos", net.op("Tanh", volume), name="angle")), to=1)
    job = qcore.start(net.build(net.op("Atan", found)), net.samples(2), backend="litert")
    with pytest.raises(qcore.InputError) as caught:
        qcore.finish(job)
    for words in ('Acos ("angle")', "Atan (", "NonZero (", 'Conv ("cube"): it must slide over one or two axes'):
        assert words in str(caught.value)
    assert "place" not in job.history


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"weights": {"symmetric": False}}, "", "signed and symmetric"),
        ({"weights": {"bits": 16}}, "", "-127 to 127"),
        ({"weights": {"bits": 4, "block": 48}}, "", "a multiple of 32"),
        ({"weights": {"kind": "e4m3"}}, "", "e4m3"),
        ({"activations": {"signed": False}}, "", "int8 or int16"),
        ({"activations": {"bits": 16, "symmetric": False}}, "", "only symmetric"),
        ({"activations": {"dynamic": True}}, "integer_io", "static integers"),
    ],
)
def test_a_format_that_litert_lacks_is_refused(write, change, options, words):
    with pytest.raises(qcore.InputError, match=words):
        write(*classifier(), {"extends": "int8"} | change, options)


def test_a_conv_with_weights_in_blocks_is_refused(write):
    net = GraphBuilder()
    with pytest.raises(qcore.InputError, match='in blocks only for a matrix on float activations, not for "wide"'):
        write(net.build(net.conv(net.input(1, 32, 4, 4), 4, name="wide")), None, {"weights": {"bits": 4, "block": 32}})


def test_a_run_for_another_backend_is_written_if_its_formats_fit(tmp_path):
    graph, feeds = classifier()
    qcore.quantize(graph, recipe="w8").export(tmp_path / "w8.tflite", "litert")
    assert qcore.verify(graph, tmp_path / "w8.tflite", feeds)["outputs"][0]["sqnr_db"] > 35
    with pytest.raises(qcore.InputError, match="integer inputs and outputs need ranges"):
        qcore.quantize(graph, recipe="w8").export(tmp_path / "w8.tflite", "litert:integer_io")


def test_the_ending_chooses_the_backend_for_both_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graph, feeds = classifier()
    write_onnx(graph, tmp_path / "model.onnx")
    np.save("data.npy", torch.cat([feed["pixels"] for feed in feeds]))
    assert main(["quantize", "model.onnx", "--data", "data.npy", "-o", "model.tflite"]) == 0
    assert "channels-last" in capsys.readouterr().out
    assert main(["verify", "model.onnx", "model.tflite", "--data", "data.npy", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["runtime"], report["warnings"]) == ("LiteRT", [])
    assert report["outputs"][0]["sqnr_db"] > 25
