"""The default recipe on ONNX Runtime, from the graph to the kernels that run."""

import onnx
import onnxruntime
import pytest
import torch

import qcore
from qcore import InputError, ValueType
from qcore.builtin.onnxruntime.verify.steps import compare_layers
from qcore.graph import Body
from qcore.onnx import to_onnx
from qcore.testing import GraphBuilder, assert_matches_runtime, run_in_runtime, runtime_kernels, sqnr

#: Pinning the activations' format asks for integer kernels however small the model is.
PINNED = {"extends": "int8", "activations": {"bits": 8}}


def fidelity(graph, model, feeds, name):
    return sqnr(*([run_in_runtime(source, feed)[name] for feed in feeds] for source in (graph, model)))


def stored(model, dtype=onnx.TensorProto.INT8):
    return [onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == dtype and len(t.dims) > 1]


def convs(channels, size, count=4):
    net = GraphBuilder()
    x = net.input("batch", channels, size, size)
    for _ in range(count):
        x = net.op("Relu", net.conv(x, channels))
    return net, net.build(x), x


def test_four_convs_run_on_integer_kernels_with_no_conversion_between_and_the_batch_stays_open():
    net, graph, y = convs(32, 16)
    model = assert_matches_runtime(qcore.quantize(graph, net.samples(size=2)), net.samples(2))
    kernels = runtime_kernels(model)
    assert [kernels[k] for k in ("QLinearConv", "QuantizeLinear", "DequantizeLinear", "Relu")] == [4, 1, 1, 0]
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert fidelity(graph, model, net.samples(1, size=1) + net.samples(1, size=5), y) > 28


def test_a_network_too_small_to_gain_keeps_float_kernels_and_says_why():
    net, graph, _ = convs(4, 6)
    result = qcore.quantize(graph, net.samples())
    model = assert_matches_runtime(result, net.samples(2), min_sqnr=80)
    assert len(stored(model)) == 4
    assert not runtime_kernels(model).keys() & {"QLinearConv", "Cast", "Mul", "DequantizeLinear"}
    assert all("would be slower" in layer["reason"] for layer in result.report["layers"])


def test_a_linear_layer_and_a_table_take_a_quarter_of_the_size():
    net = GraphBuilder()
    rows = net.op("Gather", net.random(1000, 512), net.input("batch", 7, name="ids", dtype=torch.int64))
    graph = net.build(net.linear(rows, 512))
    model = assert_matches_runtime(qcore.quantize(graph, net.samples()), net.samples(2))
    assert to_onnx(graph).ByteSize() / model.ByteSize() > 3.9
    assert runtime_kernels(model)["DynamicQuantizeMatMul"] == 1


def test_a_table_tied_to_the_output_head_is_stored_once():
    net = GraphBuilder()
    table = net.constant(net.random(300, 128))
    rows = net.op("Gather", table, net.input("batch", 7, name="ids", dtype=torch.int64))
    graph = net.build(net.op("MatMul", net.op("Tanh", rows), net.op("Transpose", table)))
    assert len(stored(assert_matches_runtime(qcore.quantize(graph, net.samples()), net.samples(2)))) == 1
    assert len(stored(assert_matches_runtime(qcore.quantize(graph, recipe="float"), net.samples(1)), 1)) == 1


def test_keeping_one_user_of_a_weight_float_leaves_it_exact():
    net = GraphBuilder()
    x, weight = net.input("batch", 128), net.constant(net.random(128, 128))
    kept, other = net.op("MatMul", x, weight, name="kept"), net.op("MatMul", x, net.op("Identity", weight))
    graph, feeds = net.build(kept, other), net.samples()
    model = assert_matches_runtime(qcore.quantize(graph, feeds, keep_float=["kep*"]), feeds[:2])
    assert fidelity(graph, model, feeds[:2], kept) > 120
    assert 30 < fidelity(graph, model, feeds[:2], other) < 60


@pytest.mark.parametrize("between", ["Identity", "Relu"])
def test_the_runtime_does_not_quantize_a_float_layer_between_integer_ones(between):
    net = GraphBuilder()
    kept = net.op(between, net.conv(net.conv(net.input(1, 16, 8, 8), 16), 16, name="kept"))
    result = qcore.quantize(net.build(net.conv(kept, 16)), net.samples(), PINNED, keep_float=["kept"])
    assert runtime_kernels(assert_matches_runtime(result, net.samples(2)))["QLinearConv"] == 2


def test_a_shared_bias_gets_each_layers_own_scale_and_taken_names_are_avoided():
    net = GraphBuilder()
    x, bias = net.input(1, 8, 6, 6, name="Conv_bias"), net.constant(net.random(8), "Conv_in_codes")
    outputs = [net.op("Conv", x, net.random(8, 8, 1, 1, scale=scale), bias) for scale in (0.01, 1)]
    graph, feeds = net.build(*outputs), net.samples()
    model = assert_matches_runtime(qcore.quantize(graph, feeds, PINNED), feeds)
    assert min(fidelity(graph, model, feeds, name) for name in outputs) > 33


@pytest.mark.parametrize("size", [1e-8, 0])
def test_a_channel_with_tiny_or_no_weights_still_gives_its_bias(size):
    net = GraphBuilder()
    weight, bias = net.random(8, 8, 1, 1), torch.full([8], 3.0)
    weight[0] *= size
    graph, feeds = net.build(y := net.op("Conv", net.input(1, 8, 6, 6), weight, bias)), net.samples()
    model = assert_matches_runtime(qcore.quantize(graph, feeds, PINNED), feeds)
    assert (run_in_runtime(model, feeds[0])[y][:, 0] - 3).abs().max() < 0.1


@pytest.mark.parametrize("kind", ["Conv", "MatMul"])
def test_large_activations_and_weights_keep_the_pair_bound_unless_vnni_is_assumed(kind):
    net = GraphBuilder()
    shapes = {"Conv": [(1, 64, 8, 8), (64, 64, 3, 3)], "MatMul": [(1, 32, 256), (256, 64)]}[kind]
    graph = net.build(y := net.op(kind, net.input(*shapes[0]), 1 - net.random(*shapes[1]).abs() / 100))
    feeds = [{"x": 1 - net.random(*shapes[0]).abs() / 100} for _ in range(4)]
    as_placed = {"step-back": None}  # the output hardly varies
    model = assert_matches_runtime(qcore.quantize(graph, feeds, passes=as_placed), feeds, min_sqnr=45)
    codes = torch.tensor(stored(model)[0]).int().movedim(1 if kind == "Conv" else 0, -1)
    assert (codes[..., ::2] + codes[..., 1::2]).abs().max() <= 128
    assert fidelity(graph, model, feeds, y) > 40
    lifted = qcore.quantize(graph, feeds, backend="onnxruntime:assume_vnni=true", passes=as_placed)
    assert lifted.config.input(kind, 1).encode(graph.constant(graph[kind], 1)).min() > 110


def test_each_layer_is_within_a_step_of_the_runtime_on_rounding_ties(tmp_path):
    net = GraphBuilder()
    x = net.input(1, 16, 8, 8)
    joined = net.op("Add", x, net.op("Relu", net.conv(x, 16)))
    pooled = [net.op(kind, joined, kernel_shape=[2, 2], strides=[2, 2]) for kind in ("AveragePool", "MaxPool")]
    graph = net.build(net.conv(net.op("Concat", *pooled, axis=1), 16))
    rule = {"name": "Conv", "activations": {"input_range": [0, 255]}}
    feeds = [{"x": (net.random(1, 16, 8, 8).abs() * 60).round() + 0.5} for _ in range(4)]
    result = qcore.quantize(graph, feeds, PINNED | {"rules": [rule]})
    assert result.config.input("Conv").scale == 1
    model = assert_matches_runtime(result, feeds)
    assert {"QLinearAdd", "QLinearAveragePool", "QLinearConcat"} <= runtime_kernels(model).keys()
    result.export(tmp_path / "model.onnx")
    gaps = compare_layers(tmp_path / "model.onnx", feeds[0])
    assert len(gaps) >= 5
    assert max(gap.steps for gap in gaps) <= 1


@pytest.mark.parametrize("one_head", [False, True])
def test_a_detectors_scores_survive_beside_its_boxes(one_head):
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input(1, 32, 16, 16), 32))
    if one_head:
        sizes = torch.tensor([100.0] * 28 + [0.1] * 4)
        y = net.op("Conv", features, net.random(32, 32, 3, 3, scale=0.06) * sizes[:, None, None, None], sizes * 4)
    else:
        boxes, scores = (net.op("Sigmoid", net.conv(features, channels)) for channels in (28, 4))
        y = net.op("Concat", net.op("Mul", boxes, torch.tensor(640.0)), scores, axis=1)
    graph, feeds = net.build(y), net.samples(16)
    model = assert_matches_runtime(qcore.quantize(graph, feeds), feeds[:2])
    error = run_in_runtime(model, feeds[0])[y] - run_in_runtime(graph, feeds[0])[y]
    assert error[:, 28:].abs().max() < 0.02


@pytest.mark.parametrize("recipe", ["int8", PINNED], ids=["int8", "static"])
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, -10000])
def test_masked_attention_weights_stay_zero_and_the_rest_track_float(mask, recipe):
    net = GraphBuilder()
    scores = net.linear(net.input(1, 16, 64), 64)
    weights = net.op("Softmax", net.op("Add", scores, net.input(1, 1, 64, name="mask")), axis=-1)
    graph = net.build(weights, net.linear(weights, 64))
    feeds = [feed | {"mask": torch.where(torch.arange(64) < 40, 0.0, mask)[None, None]} for feed in net.samples()]
    model = assert_matches_runtime(qcore.quantize(graph, feeds, recipe), feeds[:2], min_sqnr=30)
    assert not run_in_runtime(model, feeds[0])[weights][..., 40:].any()
    assert fidelity(graph, model, feeds, weights) > 28


def test_a_nan_that_the_model_computes_is_reported_with_its_sample_and_tensor():
    net = GraphBuilder()
    graph = net.build(net.conv(net.op("Sqrt", net.input("batch", 4, 4, 4), name="root"), 4))
    data = net.random(20, 4, 4, 4).abs()
    data[13, 1, 1, 1] = -1
    with pytest.raises(InputError, match=r'sample 13 .* NaN in "root_out"'):
        qcore.quantize(graph, data, PINNED)


def test_float_and_integer_inputs_come_as_tuples_or_dicts_and_integers_stay_as_they_are():
    net = GraphBuilder()
    x, ids = net.input("batch", 128), net.input("batch", name="ids", dtype=torch.int64)
    graph = net.build(y := net.op("Add", net.linear(x, 128), net.op("Gather", net.random(2, 128), ids)))
    feeds = net.samples()
    first = qcore.quantize(graph, [(feed["x"], feed["ids"]) for feed in feeds])
    second = qcore.quantize(graph, [dict(reversed(feed.items())) for feed in feeds])
    assert torch.equal(first.run(feeds[0])[y], second.run(feeds[0])[y])
    assert "ids" not in {port.value(first.graph) for port, _ in first.config.items()}
    with pytest.raises(InputError, match='"ids"'):
        qcore.quantize(graph, [{"x": feed["x"]} for feed in feeds])


def test_a_generator_gives_what_a_list_gives():
    net, graph, y = convs(16, 8)
    feeds = net.samples()
    first, second = (qcore.quantize(graph, data, PINNED) for data in (feeds, iter(feeds)))
    assert torch.equal(first.run(feeds[0])[y], second.run(feeds[0])[y])


def test_a_batch_of_one_baked_into_a_reshape_is_found():
    net = GraphBuilder()
    y = net.op("MatMul", net.op("Reshape", net.input("batch", 4, 8), torch.tensor([1, 32])), net.random(32, 32))
    net.graph.outputs[y] = ValueType(torch.float32, (1, 32))
    assert qcore.quantize(net.graph, net.random(10, 4, 8).split(4), PINNED).report["samples"] == 10


def test_a_rare_operator_runs_in_float_between_two_integer_convs():
    net = GraphBuilder()
    rare = net.op(
        "ReverseSequence", net.conv(net.input(1, 32, 12, 12), 32), torch.tensor([20]), batch_axis=0, time_axis=1
    )
    result = qcore.quantize(net.build(net.conv(rare, 32)), net.samples())
    assert runtime_kernels(assert_matches_runtime(result, net.samples(2)))["QLinearConv"] == 2


def test_both_branches_of_an_if_run_though_samples_take_one():
    net = GraphBuilder()
    x, flag = net.input(1, 32, 12, 12), net.input(name="flag", dtype=torch.bool)
    weight = net.constant(net.random(32, 32, 3, 3))
    bodies = {name: Body({}, {name: ValueType(torch.float32)}) for name in ("then_branch", "else_branch")}
    y = net.op("If", flag, **bodies)
    for name, body in bodies.items():
        net.graph.add("Conv", [x, weight], [name], name=name, into=body)
    graph = net.build(y)
    feeds = {taken: [feed | {"flag": torch.tensor(taken)} for feed in net.samples()] for taken in (True, False)}
    result = qcore.quantize(graph, feeds[True])
    model = assert_matches_runtime(result, feeds[True][:1] + feeds[False][:1])
    assert all(fidelity(graph, model, feeds[taken][:2], y) > 30 for taken in feeds)
    assert runtime_kernels(model)["QLinearConv"] == 1
    assert {layer["name"]: layer["reason"] for layer in result.report["layers"]}["else_branch"].startswith("no sample")


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_a_layer_inside_a_loop_gets_an_integer_kernel(kind):
    net, state = GraphBuilder(), ValueType(torch.float32, (8, 256))
    x, flag = net.input(8, 256), ValueType(torch.bool, ())
    if kind == "Loop":
        body = Body({"i": ValueType(torch.int64, ()), "go": flag, "h": state}, {"again": flag, "next": state})
        y = net.op("Loop", torch.tensor(3), torch.tensor(True), x, body=body)
        net.graph.add("Identity", ["go"], ["again"], into=body)
    else:
        body = Body({"h": state, "item": ValueType(torch.float32, ())}, {"next": state})
        y = net.op("Scan", x, net.input(3, name="items"), body=body, num_scan_inputs=1)
    product = net.graph.add("MatMul", ["h", net.random(256, 256, scale=0.1)], into=body)
    net.graph.add("Tanh", product.outputs, ["next"], into=body)
    model = assert_matches_runtime(qcore.quantize(net.build(y), net.samples()), net.samples(2))
    assert runtime_kernels(model)["DynamicQuantizeMatMul"] == 1


@pytest.mark.parametrize(("kind", "gates", "kernel"), [("LSTM", 4, "DynamicQuantizeLSTM"), ("GRU", 3, "GRU")])
def test_recurrent_weights_are_stored_as_integers(kind, gates, kernel):
    net = GraphBuilder()
    weights = (net.random(2, gates * 64, width, scale=0.1).abs() - 0.06 for width in (96, 64))
    y = net.op(kind, net.input(5, 1, 96), *weights, hidden_size=64, direction="bidirectional")
    graph = net.build(y)
    model = assert_matches_runtime(qcore.quantize(graph, net.samples()), net.samples(2))
    assert [codes.ndim for codes in stored(model)].count(3) == 2
    assert runtime_kernels(model)[kernel] == 1
    assert fidelity(graph, model, net.samples(2), y) > 30


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_a_transposed_conv_has_a_scale_for_each_true_output_channel(groups):
    net = GraphBuilder()
    sizes = (4.0 ** torch.arange(8)).reshape(groups, 1, -1, 1, 1)
    weight = (net.random(groups, 8 // groups, 8 // groups, 3, 3) * sizes).flatten(0, 1)
    graph = net.build(y := net.op("ConvTranspose", net.input(1, 8, 5, 5), weight, group=groups))
    (feed,) = net.samples(1)
    model = assert_matches_runtime(qcore.quantize(graph, recipe="w8"), [feed])
    expected, found = (run_in_runtime(source, feed)[y][0] for source in (graph, model))
    assert 35 < min(map(sqnr, expected, found)) < 70


def test_a_float16_model_keeps_its_types_and_its_tiny_weights():
    net = GraphBuilder()
    weight = net.random(128, 128, scale=0.1)
    weight[:, 0] = 1e-6
    graph = net.build(y := net.op("MatMul", net.input(4, 128, dtype=torch.float16), weight.half()))
    feed = {"x": torch.ones(4, 128).half()}
    found = run_in_runtime(assert_matches_runtime(qcore.quantize(graph, net.samples()), [feed]), feed)[y]
    assert found.dtype == torch.float16
    assert found[0, 0].item() == pytest.approx(128e-6, rel=0.03)


def test_a_decoder_with_an_empty_past_is_quantized():
    net = GraphBuilder()
    x, past = net.input(1, "new", 128), net.input(1, "old", 128, name="past")
    keys = net.op("Concat", past, net.linear(x, 128), axis=1)
    graph = net.build(net.linear(keys, 128), keys)
    feeds = [{"x": net.random(1, 3, 128), "past": net.random(1, old, 128)} for old in (0, 0, 4)]
    for recipe in ("int8", PINNED):
        assert_matches_runtime(qcore.quantize(graph, feeds, recipe), feeds)


@pytest.mark.parametrize("cap", [11, 13])
def test_the_opset_can_be_capped(cap):
    net, graph, _ = convs(32, 12, count=2)
    model = assert_matches_runtime(
        qcore.quantize(graph, net.samples(), backend=f"onnxruntime:opset={cap}"), net.samples(1)
    )
    assert model.opset_import[0].version == cap
    assert runtime_kernels(model)["QLinearConv"] == 2
    with pytest.raises(InputError, match="opset 21"):
        qcore.quantize(graph, net.samples(), "w8a16", f"onnxruntime:opset={cap}")


def test_integer_inputs_and_outputs_carry_their_grids(tmp_path):
    net, graph, y = convs(8, 6, count=2)
    (feed,), result = net.samples(1), qcore.quantize(graph, net.samples(), backend="onnxruntime:integer_io=true")
    result.export(tmp_path / "model.onnx")
    model, first, last = onnx.load(tmp_path / "model.onnx"), result.config.input("Conv"), result.config.output("Relu_1")
    codes = run_in_runtime(model, {"x": first.encode(feed["x"])})[y]
    assert (codes.int() - last.encode(result.run(feed)[y]).int()).abs().max() <= 1
    assert not runtime_kernels(model).keys() & {"QuantizeLinear", "DequantizeLinear"}
    assert {"qcore.input.x", f"qcore.output.{y}"} <= {item.key for item in model.metadata_props}


def test_scales_along_the_inputs_of_a_square_weight_are_refused(tmp_path):
    net = GraphBuilder()
    result = qcore.quantize(net.build(net.linear(net.input(1, 4, 32), 32)), net.samples(), PINNED)
    weight = result.graph.constant(result.graph["MatMul"], 1)
    result.config.set_input("MatMul", 1, qcore.Quantizer(qcore.QuantSpec(granularity="channel", axis=0)).fit(weight))
    with pytest.raises(InputError, match="along the output channels"):
        result.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["int8", PINNED], ids=["int8", "static"])
def test_files_with_equal_and_shared_weights_load_with_exact_arithmetic(recipe):
    net = GraphBuilder()
    x, matrix, kernel = (
        net.input(1, 32, 8, 128),
        net.constant(net.random(128, 128)),
        net.constant(net.random(32, 32, 3, 3)),
    )
    for _ in range(3):
        x = net.op("Tanh", net.op("MatMul", net.op("Conv", x, kernel, pads=[1] * 4), matrix))
    result = qcore.quantize(net.build(x), net.samples(2), recipe, passes=[("step-back", None)])
    model, options = assert_matches_runtime(result, net.samples(1), min_sqnr=0), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert len(stored(model)) == 2


def test_a_pool_whose_integer_kernel_is_wrong_stays_float():
    pytest.importorskip("onnxruntime", minversion="1.30")  # older ones average the last windows wrongly
    net = GraphBuilder()
    pool = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    pooled = net.op("AveragePool", net.op("Relu", net.conv(net.input(1, 16, 8, 8), 16)), **pool)
    result = qcore.quantize(net.build(net.conv(pooled, 16)), net.samples(), PINNED)
    assert not runtime_kernels(assert_matches_runtime(result, net.samples(2)))["QLinearAveragePool"]


def test_an_fp8_table_is_a_valid_file():
    net = GraphBuilder()
    graph = net.build(net.op("Gather", net.random(20, 32), net.input(3, dtype=torch.int64)))
    model = assert_matches_runtime(qcore.quantize(graph, net.samples(), "fp8"), net.samples(1), min_sqnr=90)
    assert len(stored(model, onnx.TensorProto.FLOAT8E4M3FN)) == 1


@pytest.mark.parametrize("shape", [(128, 128), (2, 128, 128)], ids=["dynamic", "weight-only"])
def test_integer_inputs_and_outputs_do_not_depend_on_the_layer_beside_them(shape, tmp_path):
    net = GraphBuilder()
    graph = net.build(y := net.op("MatMul", net.input(2, 4, 128), net.random(*shape)))
    (feed,), result = net.samples(1), qcore.quantize(graph, net.samples(), backend="onnxruntime:integer_io=true")
    result.export(tmp_path / "model.onnx")
    first, last = result.config.input(result.graph.consumers("x")[0]), result.config.source(result.graph, y)
    codes = run_in_runtime(tmp_path / "model.onnx", {"x": first.encode(feed["x"])})[y]
    assert (codes.int() - last.encode(result.run(feed)[y]).int()).abs().max() <= 1


@pytest.mark.parametrize("rule", [{"name": "fc.weight"}, {"type": "MatMul"}])
def test_a_rule_finds_a_layer_by_what_it_was_before_the_rewrites(rule):
    net = GraphBuilder()
    weight = net.op("Transpose", net.constant(net.random(64, 64), "fc.weight"))
    graph = net.build(net.op("Add", net.op("MatMul", net.input("batch", 64), weight), net.random(64)))
    result = qcore.quantize(graph, recipe={"extends": "w8", "rules": [rule | {"weights": "float"}]})
    assert [(layer["type"], layer["mode"]) for layer in result.report["layers"]] == [("Gemm", "float")]


def test_an_export_without_the_pair_bound_says_so(tmp_path):
    net, graph, _ = convs(32, 12, count=1)
    result = qcore.quantize(graph, net.samples(), PINNED, "onnxruntime:assume_vnni=true")
    assert not result.export(tmp_path / "model.onnx").notes
    assert "without VNNI" in result.export(tmp_path / "model.onnx", "onnxruntime").notes[0]


def test_a_float16_model_takes_and_gives_codes(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.op("MatMul", net.input("batch", 32, dtype=torch.float16), net.random(32, 32).half()))
    qcore.quantize(graph, net.samples(), backend="onnxruntime:integer_io").export(tmp_path / "out.onnx")
    file = onnx.load(tmp_path / "out.onnx").graph
    assert [end.type.tensor_type.elem_type for end in (*file.input, *file.output)] == [onnx.TensorProto.UINT8] * 2


def test_an_output_without_a_grid_is_not_left_in_float_in_silence(tmp_path):
    net, _, x = convs(32, 8, 2)
    net.graph.outputs.clear()
    result = qcore.quantize(net.build(net.op("Tanh", x)), net.samples(), PINNED)
    with pytest.raises(InputError, match=r"the output .* has no grid"):
        result.export(tmp_path / "out.onnx", "onnxruntime:integer_io")


@pytest.mark.parametrize(("rows", "kernels"), [(2, 1), (1000, 4)])
def test_a_tiny_table_is_decoded_as_the_file_loads_and_a_large_one_by_rows(tmp_path, rows, kernels):
    net = GraphBuilder()
    graph = net.build(net.op("Gather", net.random(rows, 128), net.input("batch", name="ids", dtype=torch.int64)))
    result = qcore.quantize(graph, net.samples())
    assert_matches_runtime(result, net.samples())
    result.export(tmp_path / "out.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "out.onnx", options)
    assert len(onnx.load(tmp_path / "optimized.onnx").graph.node) == kernels


@pytest.mark.parametrize("kind", ["Conv", "MatMul"])
@pytest.mark.parametrize("rules", [[], [{"name": "else*", "activations": "float"}]], ids=["alike", "two modes"])
def test_weights_that_both_branches_read_are_stored_once(kind, rules):
    net = GraphBuilder()
    shape, weight_shape = {"Conv": [(1, 32, 12, 12), (32, 32, 3, 3)], "MatMul": [(1, 8, 256), (256, 256)]}[kind]
    x, flag = net.input(*shape), net.input(name="flag", dtype=torch.bool)
    weights = [net.constant(net.random(*weight_shape, scale=0.06)) for _ in range(4)]
    bodies = {name: Body({}, {name: ValueType(torch.float32)}) for name in ("then_branch", "else_branch")}
    y = net.op("If", flag, **bodies)
    for (name, body), activation in zip(bodies.items(), ("Relu", "Tanh"), strict=True):
        value = x
        for weight in weights:
            padding = {"pads": [1] * 4} if kind == "Conv" else {}
            value = net.op(activation, net.op(kind, value, weight, name=name, into=body, **padding), into=body)
        net.graph.add("Identity", [value], [name], into=body)
    graph = net.build(y)
    feeds = [feed | {"flag": torch.tensor(index % 2 == 0)} for index, feed in enumerate(net.samples())]
    result = qcore.quantize(graph, feeds, {"extends": "int8", "rules": rules})
    assert len({layer["mode"] for layer in result.report["layers"]}) == 1 + len(rules)
    assert assert_matches_runtime(result, feeds[:2]).ByteSize() < graph.weight_bytes() / 3.5


def test_a_range_that_breaks_the_pair_bound_is_named_at_the_export(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.conv(net.input(1, 32, 8, 8), 32, name="clipped"))
    result = qcore.quantize(graph, net.samples(), PINNED)
    assert not result.export(tmp_path / "q.onnx").notes
    quantizer = result.config.input("clipped", 1)
    quantizer.set_range(*quantizer.spec.extremes(result.graph.constant(result.graph["clipped"], 1)))
    assert "clipped may saturate" in result.export(tmp_path / "q.onnx").notes[0]
