import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import qcore
from qcore.builtin.onnxruntime.verify import inspection
from qcore.builtin.onnxruntime.verify.steps import compare_layers
from qcore.builtin.verify.report import verify
from qcore.cli import main
from qcore.onnx import from_onnx, to_onnx
from qcore.pipeline import Findings, timing
from qcore.testing import GraphBuilder, run_in_runtime


@dataclass
class Files:
    model: Path
    quantized: Path
    data: Path

    def write(self, original, quantized, feeds):
        onnx.save(to_onnx(original), self.model)
        if isinstance(quantized, qcore.Result):
            quantized.export(self.quantized)
        else:
            onnx.save(to_onnx(quantized), self.quantized)
        np.savez(self.data, **{name: torch.cat([feed[name] for feed in feeds]).numpy() for name in feeds[0]})
        return self

    def report(self, **settings):
        return verify(self.model, self.quantized, self.data, **settings)

    def command(self, *flags):
        return main(["verify", str(self.model), str(self.quantized), "--data", str(self.data), *flags])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PAIRS", 2)
    return Files(tmp_path / "model.onnx", tmp_path / "quantized.onnx", tmp_path / "data.npz")


def grid(scale, zero_point=0, dtype=torch.uint8):
    scale = torch.as_tensor(scale, dtype=torch.float32)
    return scale, torch.full(scale.shape, zero_point, dtype=dtype)


def qdq(net, value, scale=0.03, zero_point=128):
    codes = net.op("QuantizeLinear", value, *grid(scale, zero_point))
    return net.op("DequantizeLinear", codes, *grid(scale, zero_point))


def decoded(net, codes, scale=0.01, **attributes):
    return net.op("DequantizeLinear", codes, *grid(scale, dtype=codes.dtype), **attributes)


def codes_of(*shape):
    return torch.randint(-60, 60, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8)


def model(shape, body):
    """A graph whose output is `body(net, input)`, and feeds for it."""
    net = GraphBuilder()
    result = body(net, net.input("batch", *shape))
    net.graph.add("Identity", [result], ["y"])
    return net.build("y"), net.samples(4)


def classifier():
    def body(net, x):
        x = net.op("Relu", net.conv(x, 32, name="stem"))
        x = net.op("Relu", net.op("Add", x, net.conv(x, 32, name="block")))
        x = net.op("Flatten", net.op("GlobalAveragePool", x))
        return net.op("Gemm", x, net.random(32, 10), net.random(10), name="head")

    return model((16, 16, 16), body)


def convolutions():
    """The float form of two layers, and a Q/DQ form whose second lacks the output Q that a Conv needs to fuse."""
    w = codes_of(4, 4, 1, 1)
    original, feeds = model((4, 4, 4), lambda net, x: net.op("Conv", net.op("Conv", x, w * 0.01), w * 0.01))

    def body(net, x):
        hidden = qdq(net, net.op("Conv", qdq(net, x), decoded(net, w), name="fused"))
        return net.op("Conv", hidden, decoded(net, w), name="unfused")

    return original, model((4, 4, 4), body)[0], feeds


def modes(report):
    return {layer["name"]: layer["mode"] for layer in report["layers"]}


def test_our_file_passes_with_the_figures_of_a_plain_run(files, capsys):
    graph, feeds = classifier()
    files.write(graph, qcore.quantize(graph, feeds), feeds)
    assert files.command("--json") == 0
    report = json.loads(capsys.readouterr().out)
    feed = dict(np.load(files.data))
    expected, found = (run_in_runtime(path, feed)["y"] for path in (files.model, files.quantized))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(qcore.testing.sqnr(expected, found), abs=0.1)
    assert (report["bytes_before"], report["bytes_after"]) == (
        files.model.stat().st_size,
        files.quantized.stat().st_size,
    )
    assert modes(report)["stem"] == modes(report)["block"] == "integer"
    assert (report["saturating"], report["mistakes"], report["exactness"]["first_mismatch"]) == ([], [], None)
    assert report["exactness"]["checked"] >= 4


def test_below_the_floor_it_exits_1_and_names_the_output(files, capsys):
    files.write(*convolutions())
    assert files.command() == 0
    assert files.command("--min-sqnr", "90") == 1
    assert re.search(r'Failed on .*\n  "y" has [\d.]+ dB, below the floor of 90 dB', capsys.readouterr().out)


def test_top_1_agreement_counts_samples(files):
    original, _ = model((3,), lambda net, x: x)
    biased, _ = model((3,), lambda net, x: net.op("Add", x, torch.tensor([0.5, 0, 0])))
    scores = torch.tensor([[9.0, 0, 0], [0, 9, 0], [0, 0, 9], [8.9, 9, 0]])
    assert files.write(original, biased, [{"x": scores}]).report()["outputs"][0]["top1_agreement"] == 0.75


def test_scores_drowned_beside_boxes_fail_though_the_whole_is_close(files):
    original, _ = model((6,), lambda net, x: x)
    coarse, _ = model((6,), lambda net, x: qdq(net, x, 640 / 255, 0))
    rows = torch.rand(32, 6, generator=torch.Generator().manual_seed(0)) * torch.tensor([640.0] * 4 + [1] * 2)
    report = files.write(original, coarse, [{"x": rows}]).report()
    assert report["outputs"][0]["sqnr_db"] > 40
    assert "small-valued part" in report["failures"][0]


def test_a_fallback_is_named_and_explains_a_slow_file(files, monkeypatch, capsys):
    monkeypatch.setattr(inspection, "measure", lambda _: {"float_ms": 2.0, "quantized_ms": 4.0, "speedup": 0.5})
    assert files.write(*convolutions()).command() == 0
    text = capsys.readouterr().out
    assert "1 on integer kernels, 1 fell back to float kernels" in text
    assert "unfused (its output must feed one QuantizeLinear" in text
    assert "2.00x slower" in text
    assert "slower than float: 1 of its layers fell back" in text


def test_the_speed_up_is_the_median_of_paired_ratios(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PAIRS", 3)
    before, after = iter([0, 4, 40, 6]), iter([0, 2, 20, 60])
    assert timing.measure([(before.__next__, after.__next__)]) == {"float_ms": 6, "quantized_ms": 3, "speedup": 2}


@pytest.mark.parametrize("storage", ["cast", "dequantize", "four bits"])
def test_weight_only_storage_is_no_fallback(files, storage):
    w = codes_of(32, 32) // 8

    def body(net, x):
        if storage == "cast":  # even behind a quantized activation
            x, weight = qdq(net, x), net.op("Mul", net.op("Cast", w, to=1), torch.tensor(0.01))
        else:
            weight = decoded(net, w)
        return net.op("MatMul", net.op("MatMul", x, weight, name="stored"), w * 0.01, name="kept")

    original, feeds = model((32,), lambda net, x: net.op("MatMul", net.op("MatMul", x, w * 0.01), w * 0.01))
    files.write(original, model((32,), body)[0], feeds)
    if storage == "four bits":
        proto = onnx.load(files.quantized)
        proto.opset_import[0].version, proto.ir_version = 21, 10
        for tensor in (tensor for tensor in proto.graph.initializer if tensor.data_type == onnx.TensorProto.INT8):
            nibbles = onnx.numpy_helper.to_array(tensor).astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.INT4))
            tensor.CopyFrom(onnx.numpy_helper.from_array(nibbles, tensor.name))
        onnx.save(proto, files.quantized, save_as_external_data=True, location="weights", size_threshold=100)
    report = files.report()
    assert modes(report) == {"stored": "weight-only", "kept": "float"}
    assert report["exactness"] == {"checked": 1 + (storage == "cast"), "first_mismatch": None}
    assert report["bytes_after"] == sum(f.stat().st_size for f in files.data.parent.glob("[qw]*"))


def test_layers_inside_branches_are_found(files):
    def branched(graph):
        inner = to_onnx(graph)
        del inner.graph.input[:]
        branch = onnx.helper.make_node("If", ["wide"], ["out"], then_branch=inner.graph, else_branch=inner.graph)
        outer = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 18]>
            outer (float[batch, 4, 4, 4] x) => (float[batch, 4, 4, 4] out) {
                peak = ReduceMax<keepdims = 0>(x)
                wide = Cast<to = 9>(peak)
            }""")
        outer.graph.node.append(branch)
        return from_onnx(outer)

    original, quantized, feeds = convolutions()
    report = files.write(branched(original), branched(quantized), feeds).report()
    assert report["kernels"] == {"integer": 2, "fallback": 2, "weight-only": 0, "float": 0}
    assert "skipped" not in report["exactness"]


def product(form, w):
    """One layer named "layer" with the weight `w` of [outputs, inputs, …], on activations in 0..1."""
    x_grid, w_grid, y_grid = grid(1 / 255), grid(0.01, dtype=torch.int8), grid(0.1, 128)
    matrix = w.t().contiguous() if w.ndim == 2 else w

    def body(net, x):
        codes = net.op("QuantizeLinear", x, *x_grid)
        if form == "MatMulInteger":
            sums = net.op("Cast", net.op(form, codes, matrix, name="layer"), to=1)
            return net.op("Mul", sums, torch.tensor(0.01 / 255))
        if form.startswith("QLinear"):
            result = net.op(form, codes, *x_grid, matrix, *w_grid, *y_grid, name="layer")
            return net.op("DequantizeLinear", result, *y_grid)
        weight, attributes = (w, {"transB": 1}) if form == "Gemm" else (matrix, {})
        data = net.op("DequantizeLinear", codes, *x_grid)
        return qdq(net, net.op(form, data, decoded(net, weight), name="layer", **attributes), 0.1)

    original, _ = model(w.shape[1:], lambda net, x: net.op("Conv" if w.ndim > 2 else "MatMul", x, matrix * 0.01))
    return original, model(w.shape[1:], body)[0], [{"x": torch.ones(1, *w.shape[1:])}]


FORMS = ["MatMul", "Gemm", "QLinearMatMul", "MatMulInteger", "Conv", "QLinearConv"]


def weight_with(form, first, second):
    """Two large codes among zeros. For a Conv the kernel sums over channels first, and then over positions."""
    rows = torch.zeros(4, 8, dtype=torch.int8)
    rows[:2, first], rows[:2, second] = 127, 127
    return rows.reshape(4, 1, 2, 4).permute(0, 3, 1, 2).contiguous() if "Conv" in form else rows


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("pair", "named"), [((2, 3), ["layer"]), ((1, 2), []), ((0, 4), [])])
def test_only_neighbours_that_can_saturate_are_named(files, form, pair, named):
    original, quantized, feeds = product(form, weight_with(form, *pair))
    report = files.write(original, quantized, feeds).report()
    assert report["saturating"] == named
    # Whether the layer really goes wrong depends on the CPU; the comparison of layers must say so exactly then.
    wrong = report["outputs"][0]["sqnr_db"] < 20
    assert named or not wrong
    assert (report["exactness"]["first_mismatch"] or {}).get("layers", []) == ["layer"] * wrong


def test_depthwise_layers_cannot_saturate(files):
    w = torch.full((4, 1, 2, 2), 127, dtype=torch.int8)
    original, feeds = model((4, 4, 4), lambda net, x: net.op("Conv", x, w * 0.01, group=4))
    quantized, _ = model((4, 4, 4), lambda net, x: qdq(net, net.op("Conv", qdq(net, x), decoded(net, w), group=4), 0.1))
    report = files.write(original, quantized, feeds).report()
    assert (report["kernels"]["integer"], report["saturating"]) == (1, [])


def two_gemms(bias_scale=0.03 * 0.01, axis=1):
    w, bias, scales = codes_of(8, 8), codes_of(8).int() * 50, torch.linspace(0.002, 0.02, 8)

    def body(net, x):
        x = qdq(net, net.op("Gemm", qdq(net, x), decoded(net, w), name="right"))
        inputs = [decoded(net, w), decoded(net, bias, bias_scale)] if axis else [decoded(net, w, scales, axis=0)]
        x = qdq(net, net.op("Gemm", x, *inputs, name="suspect"))
        return qdq(net, net.op("Gemm", x, decoded(net, w), name="later"))

    original, feeds = model((8,), lambda net, x: x)
    return original, model((8,), body)[0], feeds


@pytest.mark.parametrize(
    ("mistake", "words"),
    [({"bias_scale": 0.001}, 'bias of "suspect"'), ({"axis": 0}, 'weight of "suspect" has scales')],
)
def test_a_silent_mistake_is_named_and_only_its_layer_is_off(files, mistake, words):
    original, quantized, feeds = two_gemms(**mistake)
    report = files.write(original, quantized, feeds).report()
    assert modes(report)["suspect"] == "integer"
    assert len(report["mistakes"]) == 1
    assert words in report["mistakes"][0]
    assert report["exactness"]["first_mismatch"]["layers"] == ["suspect"]
    assert [gap.layers for gap in compare_layers(files.quantized, feeds[0]) if gap.steps > 1] == [("suspect",)]


def test_a_right_bias_is_no_mistake(files):
    report = files.write(*two_gemms()).report()
    assert (report["kernels"]["integer"], report["mistakes"], report["exactness"]["first_mismatch"]) == (3, [], None)


def test_layers_on_rounding_ties_stay_within_one_step(files):
    def body(net, x):
        x = qdq(net, x, 0.25)
        y = qdq(net, net.op("Relu", net.op("Conv", x, decoded(net, codes_of(4, 4, 1, 1) // 16, 0.25))), 0.125, 0)
        y = qdq(net, net.op("Add", x, y, name="add"), 0.25)
        pooled = qdq(net, net.op("AveragePool", y, kernel_shape=[1, 2], strides=[1, 2], name="pool"), 0.25)
        return qdq(net, net.op("Concat", y, pooled, axis=3, name="join"), 0.5)

    graph, feeds = model((4, 8, 8), body)
    gaps = compare_layers(files.write(graph, graph, feeds).quantized, feeds[0])
    assert [gap.layers for gap in gaps[2:]] == [("add",), ("pool",), ("join",)]
    assert max(gap.steps for gap in gaps) <= 1


def test_integer_inputs_and_outputs_go_by_the_metadata(files, capsys):
    graph, feeds = model((8, 8, 8), lambda net, x: net.conv(x, 8))
    files.write(graph, qcore.quantize(graph, feeds, backend="onnxruntime:integer_io=true"), feeds)
    proto = onnx.load(files.quantized)
    assert {v.type.tensor_type.elem_type for v in (*proto.graph.input, *proto.graph.output)} == {onnx.TensorProto.UINT8}
    assert files.command("--min-sqnr", "25") == 0
    del proto.metadata_props[:]
    onnx.save(proto, files.quantized)
    assert files.command() == 2
    assert '"qcore.input.x"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("missing", "does not exist"),
        ("pointer", "Git LFS pointer"),
        ("swapped", "already quantized"),
        ("unrelated", "has the inputs other, but the original has x"),
        ("backend", 'did you mean "onnxruntime"'),
        ("library", "custom-op library"),
        ("no samples", "does not exist"),
    ],
)
def test_wrong_input_exits_2_with_one_sentence(files, capsys, case, words):
    files.write(*convolutions())
    flags = {"backend": ["--backend", "onnxruntim"], "library": ["--custom-ops", str(files.data)]}.get(case, [])
    if case in ("missing", "no samples"):
        (files.quantized if case == "missing" else files.data).unlink()
    elif case == "pointer":
        files.quantized.write_text("version https://git-lfs")
    elif case == "swapped":
        files.model, files.quantized = files.quantized, files.model
    elif case == "unrelated":
        net = GraphBuilder()
        onnx.save(to_onnx(net.build(net.op("Relu", net.input(2, name="other")))), files.quantized)
    assert files.command(*flags) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    assert words in error


@dataclass(frozen=True)
class Chip:
    gain: float = 1.0
    broken: bool = False

    def check(self, file):
        return Findings(broken_rules=["a bias is int32"] * self.broken)

    def open(self, file):
        return OnChip(file.graph, self.gain)


@dataclass
class OnChip(qcore.Runner):
    graph: qcore.Graph
    gain: float
    runtime: str = "the chip"

    def run(self, feed):
        return {"y": run_in_runtime(self.graph, feed)["y"] * self.gain}

    def inspect(self, feed):
        return Findings(notes=["On the chip."])


@pytest.mark.parametrize("is_onnx", [True, False])
def test_a_backend_adds_its_rules_and_its_own_outputs(files, is_onnx):
    registry = qcore.Registry([qcore.BackendEntry("chip", Chip)], discover=False)
    files.write(*convolutions())
    if not is_onnx:
        files.quantized.write_text("a vendor's format")
    report = files.report(backend="chip:gain=1.1", registry=registry)
    assert (report["passed"], report["outputs"][0]["sqnr_db"], "layers" in report) == (True, 20, is_onnx)
    assert "On the chip." in report["notes"]
    assert files.report(backend="chip:broken=true", registry=registry)["failures"] == ["a bias is int32"]


def test_kernels_that_round_their_own_input_are_compared_one_by_one(files):
    net = GraphBuilder()
    x = net.input("batch", 320)
    for name in "abc":
        x = net.op("Tanh", net.linear(x, 320, bias=False, name=name))
    recipe = {"extends": "w8", "weights": {"bits": 4, "block": 64}}
    graph, feeds = net.build(x), net.samples(2)
    files.write(graph, qcore.quantize(graph, feeds, recipe), feeds)
    gaps = compare_layers(files.quantized, feeds[0])
    assert [gap.layers for gap in gaps] == [("a",), ("b",), ("c",)]
    assert max(gap.steps for gap in gaps) < 0.1


def test_one_sample_is_too_few_and_a_floor_must_be_finite(files, capsys):
    net = GraphBuilder()
    graph = net.build(net.linear(net.input("batch", 16), 8))
    files.write(graph, graph, net.samples(1, size=1))
    assert files.command() == 0
    assert "Passed on 1 sample in onnxruntime. That is too few to tell; give at least 8." in capsys.readouterr().out
    assert files.command("--min-sqnr", "inf", "--json") == 2


def test_the_default_limits_are_said_to_be_wider_than_those_of_quantize(files, capsys):
    net = GraphBuilder()
    graph = net.build(net.linear(net.input("batch", 16), 8))
    files.write(graph, graph, net.samples(1))
    for flags in ([], ["--min-sqnr", "30"]):
        assert files.command(*flags) == 0
        assert ("wider than those of quantize" in capsys.readouterr().out) == (not flags)


def test_a_saved_run_is_not_taken_for_a_damaged_file(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.linear(net.input("batch", 16), 8))
    qcore.quantize(graph, recipe="w8").save(tmp_path / "saved.run")
    with pytest.raises(qcore.InputError, match="is a saved run"):
        verify(graph, tmp_path / "saved.run", net.samples(1))
