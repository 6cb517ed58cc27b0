import subprocess
import sys
from importlib.util import find_spec

import onnx
import pytest

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, runtime_kernels

needs_equalize = pytest.mark.skipif(not find_spec("qcore_equalize"), reason="the recipe needs qcore-equalize")
PACKED = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)


@pytest.fixture
def wide():
    """Large enough for integer kernels to be the faster ones."""
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 16, 12, 12), 32, name="stem"))
    inner = net.op("Relu", net.conv(x, 32, name="a"))
    x = net.op("Relu", net.op("Add", net.conv(inner, 32, name="b"), x))
    return net.build(net.conv(x, 32, name="head")), net.samples(8)


@pytest.mark.parametrize(("recipe", "bits"), [("w4a8", 8), ("w4a4", 4)])
def test_four_bit_weights_are_packed_and_run_on_integer_kernels(wide, recipe, bits):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    result = qcore.quantize(*wide, recipe, passes=["blocktune:iterations=8"])
    formats = [[result.config.input(name, index).spec.bits for index in (0, 1)] for name in ("stem", "a", "b", "head")]
    assert formats == [[8, 8], [bits, 4], [bits, 4], [8, 8]]
    model = assert_matches_runtime(result, wide[1][:1], min_sqnr=25)
    assert sum(tensor.data_type in PACKED for tensor in model.graph.initializer) == 2
    assert runtime_kernels(model)["QLinearConv"] == 4


def test_w4_runs_on_matmulnbits_and_stores_a_tied_table_once(decoder):
    graph, feeds = decoder()
    result = qcore.quantize(graph, feeds, "w4")
    model = assert_matches_runtime(result, feeds[:1])
    assert runtime_kernels(model)["MatMulNBits"] == 12
    assert [t.data_type for t in model.graph.initializer if sorted(t.dims) == [64, 96]] == [onnx.TensorProto.INT8]
    assert result.report["details"]["gptq"]["after"] < result.report["details"]["gptq"]["before"]


@needs_equalize
def test_int8_best_beats_int8(wide):
    graph, feeds = wide
    feeds = [{"x": feed["x"] + 2 * feed["x"][:, :1]} for feed in feeds]
    plain, best = (qcore.quantize(graph, feeds, recipe) for recipe in ("int8", "int8-best"))
    assert best.report["outputs"][0]["sqnr_db"] > plain.report["outputs"][0]["sqnr_db"]
    assert runtime_kernels(assert_matches_runtime(best, feeds[:1]))["QLinearConv"] == 4


@needs_equalize
def test_int8_best_resumes_a_checkpoint_that_was_made_without_ranges_by_effect(wide, tmp_path):
    gptq = {"gptq": {"checkpoint": tmp_path}}
    first = qcore.quantize(*wide, "int8-best", passes=gptq | {"ranges-by-effect": None})
    resumed = qcore.quantize(*wide, "int8-best", passes=gptq)
    assert resumed.report["details"]["gptq"]["blocks"] == first.report["details"]["gptq"]["blocks"]


def test_both_passes_run_at_their_defaults_on_a_cpu(resnet):
    result = qcore.quantize(*resnet(units=1, side=4, feeds=32), "w4a4", device="cpu")
    assert [result.report["details"][name]["outcome"] for name in ("gptq", "blocktune")] == ["kept", "kept"]


def test_registering_imports_no_torch():
    script = "import sys, qcore_blocktune as p; p.qcore_passes(); p.qcore_recipes(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("recipe", ["w4", "w4a8", "w4a4"])
def test_a_poor_result_is_warned_of_and_keeps_its_format(wide, recipe):
    result = qcore.quantize(
        *wide, {"extends": recipe, "weights": {"bits": 2}}, passes={"gptq": None, "blocktune": None}
    )
    assert "below the floor of 20 dB" in result.report["warnings"][0]
    assert result.config.input("a", 1).spec.bits == 2


@pytest.mark.parametrize(("option", "cause"), [("layers=typo*", "matches no"), (f"checkpoint={__file__}/x", "be made")])
def test_a_mistyped_option_is_refused_before_any_pass(wide, option, cause):
    with pytest.raises(qcore.InputError, match=cause):
        qcore.start(*wide, recipe="w4a8", passes=[f"blocktune:{option}"])


@pytest.mark.parametrize(("bits", "is_tuned"), [(4, True), (8, False)])
def test_a_table_follows_the_coarse_head_that_it_is_tied_to(decoder, bits, is_tuned):
    if bits == 4:
        pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    graph, feeds = decoder()
    recipe = {"extends": "w8", "weights": {"bits": bits}}
    result = qcore.quantize(graph, feeds, recipe, passes=["gptq"])
    table, *_, head = (result.graph[layer["name"]] for layer in result.report["layers"])
    rows, columns = (
        result.config.input(layer, index)(result.graph.constant(layer, index))
        for layer, index in ((table, 0), (head, 1))
    )
    assert rows.equal(columns.T)
    kept = [block["layers"] for block in result.report["details"]["gptq"]["blocks"] if block["outcome"] == "kept"]
    assert ([head.name] in kept) == is_tuned
    assert_matches_runtime(result, feeds[:1])
