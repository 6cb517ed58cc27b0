"""Weight-only matrices in ONNX Runtime, and what a default session makes of every recipe's file."""

import onnx
import pytest
import torch

import qcore
from qcore.builtin.onnxruntime import packing
from qcore.onnx import QdqReader, Session, from_onnx
from qcore.pipeline import load_recipe
from qcore.testing import GraphBuilder, assert_matches_runtime, run_in_runtime, runtime_kernels, sqnr


@pytest.fixture
def any_size(monkeypatch):
    for threshold in ("_LARGE", "_LARGE_IN_BLOCKS"):
        monkeypatch.setattr(packing, threshold, 0)


def recipe(packs=True, **weights):
    return {"extends": "float", "weights": weights, "passes": {"pack-matrices": packs}}


def levels(model):
    nodes = (node for node in model.graph.node if node.op_type == "MatMulNBits")
    return [item.i for node in nodes for item in node.attribute if item.name == "accuracy_level"]


def assert_runs_packed(result, feeds):
    """Without its optimizer the runtime may leave the input unrounded, and with it, it must round as simulated."""
    model, (name,) = assert_matches_runtime(result, feeds), result.graph.outputs
    assert levels(model) == [4]
    assert sqnr(result.run(feeds[0])[name], run_in_runtime(model, feeds[0])[name]) > 60


def layer(net, form, x, weight):
    if form == "MatMul":
        return net.op("MatMul", x, weight)
    addend = net.random(weight.shape[1]) if form == "Gemm" else net.input("batch", weight.shape[1], name="addend")
    return net.op("Gemm", x, weight.t().contiguous(), addend, transB=1)


@pytest.mark.parametrize("form", ["MatMul", "Gemm", "Gemm with an addend"])
@pytest.mark.parametrize(
    "weights",
    [
        {"bits": 4, "block": 32},
        {"bits": 4, "block": 32, "signed": False, "symmetric": False},
        {"bits": 3, "block": 16, "symmetric": False},
        {"bits": 4},
        {"bits": 8},
        {"bits": 8, "block": 64, "symmetric": False},
        {"bits": 6, "granularity": "tensor"},
    ],
    ids=str,
)
def test_a_packed_matrix_computes_what_was_simulated(any_size, form, weights):
    if weights["bits"] > 4:
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones have no packed 8-bit weights
    net = GraphBuilder()  # 80 inputs make an odd number of blocks, the last of them short
    graph = net.build(layer(net, form, net.input("batch", 80), net.random(80, 23)))
    result = qcore.quantize(graph, net.samples(2), recipe(**weights))
    assert_runs_packed(result, net.samples(2))


@pytest.mark.parametrize(("block", "kernel"), [(32, "MatMulNBits"), (24, "Gemm")])
def test_blocks_are_never_decoded_on_each_call(block, kernel):
    if kernel == "Gemm":
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    net = GraphBuilder()
    graph = net.build(layer(net, "Gemm", net.input("batch", 96), net.random(96, 32)))
    result = qcore.quantize(graph, None, recipe(False, bits=4, block=block, symmetric=False))
    assert set(runtime_kernels(assert_matches_runtime(result, net.samples(2), min_sqnr=90))) - {"Add"} == {kernel}


def test_w8_packs_large_matrices_and_says_where_only_the_file_shrinks(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.linear(net.linear(net.input("batch", 1024), 512, name="large"), 128, name="small"))
    result = qcore.quantize(graph, recipe="w8")
    result.save(tmp_path / "run.qcore")
    export = qcore.load_result(tmp_path / "run.qcore").export(tmp_path / "out.onnx")
    assert levels(onnx.load(tmp_path / "out.onnx")) == [4]
    assert export.size < 1.03 * (1024 * 512 + 512 * 128)
    assert "11% of the quantized weights are smaller on disk only" in export.notes[0]
    assert export.notes[0].endswith(": small.")


def test_a_table_and_its_packed_head_are_stored_once(any_size, tmp_path):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot load its codes
    net = GraphBuilder()
    table = net.random(500, 64)
    rows = net.op("Gather", table, net.input("batch", 4, dtype=torch.int64))
    result = qcore.quantize(net.build(net.op("MatMul", rows, table.t())), recipe="w8")
    assert_runs_packed(result, net.samples(2))
    assert result.export(tmp_path / "out.onnx").size < 1.2 * table.numel()


def with_outliers(form):
    net, gain = GraphBuilder(), torch.tensor([200.0, *[1.0] * 31]).repeat(4)
    x = net.op("Mul", net.op("Tanh", net.input("batch", 128)), gain)
    weight = net.random(128, 128, scale=0.1) * (gain == 1)[:, None]
    hidden = net.op("Relu", layer(net, form, x, weight))
    return net.build(net.linear(net.linear(hidden, 128), 64, bias=False)), net.samples(4, 8)


def test_a_layer_that_rounding_would_harm_stays_exact(any_size):
    graph, feeds = with_outliers("MatMul")
    result = qcore.quantize(graph, feeds, recipe(bits=4, block=32))
    assert levels(assert_matches_runtime(result, feeds)) == [1, 4, 4]


@pytest.mark.parametrize("form", ["MatMul", "Gemm"])
@pytest.mark.parametrize(
    "name",
    [name for name in qcore.Registry().names(qcore.RecipeEntry) if name not in ("none", "float", "as-quantized")],
)
def test_the_summary_gives_the_figure_of_a_default_session(any_size, tmp_path, form, name):
    if name in ("w4a4", "w4a8"):
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    graph, feeds = with_outliers(form)
    unfit = "blocktune", "distil", "self-calibrate"  # slow, or for language models only
    left_out = [(step, None) for step in load_recipe(name).passes if step in unfit]
    job, (y,) = qcore.start(graph, feeds, recipe=name, backend="onnxruntime", passes=left_out), graph.outputs
    result = qcore.finish(job)
    result.export(path := tmp_path / "out.onnx")
    found = sqnr(*([run_in_runtime(model, feed)[y] for feed in job.untouched] for model in (graph, path)))
    assert found == pytest.approx(result.report["outputs"][0]["sqnr_db"], abs=0.5)


@pytest.mark.parametrize(
    ("opset", "formats", "release"),
    [
        (18, {"weights": {"bits": 8}, "activations": {"bits": 8}}, None),
        (18, {"weights": {"bits": 4, "block": 32}}, None),
        (18, {"weights": {"bits": 4}, "activations": {"bits": 8}}, "1.23"),
        (18, {"weights": {"kind": "e4m3"}, "activations": {"kind": "e4m3"}}, "1.32"),
        (24, {"weights": {"bits": 8}}, "1.24"),
    ],
)
def test_the_summary_names_the_release_that_a_file_needs(tmp_path, opset, formats, release):
    net = GraphBuilder(opset=opset)
    graph = net.build(net.linear(net.input("batch", 64), 64))
    notes = qcore.quantize(graph, net.samples(2), {"extends": "float", **formats}).export(tmp_path / "out.onnx").notes
    assert [note.split()[5] for note in notes if "needs ONNX Runtime" in note] == [release] * bool(release)


def test_the_xnnpack_layout_is_signed_and_gets_integer_kernels_where_int8_is_allowed(tmp_path):
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 16, 16, 16), 32))
    graph, feeds = net.build(net.conv(net.op("Relu", net.op("Add", x, net.conv(x, 32))), 32)), net.samples(4)
    file = QdqReader(
        from_onnx(assert_matches_runtime(qcore.quantize(graph, feeds, backend="onnxruntime:xnnpack=true"), feeds))
    )
    assert {quantizer.spec.dtype for quantizer in file.lift().config.quantizers()} == {torch.int8}

    def save(options):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")

    Session(file.graph, settings={"session.qdqisint8allowed": "1"}, configure=save)  # as it is on Arm
    assert [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node].count("QLinearConv") == 3


@pytest.mark.parametrize(
    "weights", [{"bits": 4, "block": 16}, {"bits": 16}, {"bits": 16, "signed": False, "symmetric": False}], ids=str
)
def test_a_file_for_the_web_has_its_codes_in_bytes(weights):
    net = GraphBuilder()
    rows = net.op("Gather", net.random(4096, 32), net.input("batch", 32, dtype=torch.int64))
    graph, feeds = net.build(net.linear(net.conv(rows, 32), 32)), net.samples(2)
    result = qcore.quantize(graph, feeds, {"extends": "float", "weights": weights}, "onnxruntime:web=true")
    assert len(result.config.quantizers()) == 3
    stored = {tensor.data_type for tensor in assert_matches_runtime(result, feeds).graph.initializer}
    assert stored <= {getattr(onnx.TensorProto, name) for name in ("INT8", "UINT8", "INT64", "FLOAT")}
