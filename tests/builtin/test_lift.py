"""Q/DQ models as the source. The expected outputs are those of the source in ONNX Runtime."""

import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

import qcore
from qcore.onnx import QdqReader, to_onnx
from qcore.testing import GraphBuilder, run_in_runtime, runtime_kernels, sqnr

Type = quantization.QuantType
#: The same codes, but for a value on a rounding tie.
SAME_DB = 55


@pytest.fixture(scope="module")
def network():
    net = GraphBuilder()
    x = net.op("MaxPool", net.op("Relu", net.conv(net.input("n", 3, 8, 8), 8, name="stem")), kernel_shape=[2, 2])
    x = net.op("Relu", net.op("Add", x, net.conv(x, 8, name="branch")))
    x = net.op("Clip", net.conv(x, 8, name="clipped"), torch.tensor(0.0), torch.tensor(6.0))
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.build(net.op("Gemm", x, net.random(5, 8), net.random(5), transB=1, name="head")), net.samples(8)


@pytest.fixture
def by_onnxruntime(network, tmp_path):
    graph, feeds = network

    def quantize(**options):
        arrays = ({"x": feed["x"].numpy()} for feed in feeds)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(arrays, None)})()
        quantization.quantize_static(to_onnx(graph), tmp_path / "source.onnx", reader, **options)
        return tmp_path / "source.onnx"

    return quantize


def agreement(source, run, feeds):
    expected = [next(iter(run_in_runtime(source, feed, optimize=False).values())) for feed in feeds]
    return sqnr(expected, [next(iter(run(feed).values())) for feed in feeds])


def written(result, path):
    result.export(path, measure=False)
    return lambda feed: run_in_runtime(path, feed, optimize=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": Type.QUInt8},
        {"activation_type": Type.QUInt8, "weight_type": Type.QUInt8},
        {"per_channel": True, "weight_type": Type.QInt4},
        {"activation_type": Type.QUInt16},
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True, "ActivationSymmetric": True}},
    ],
)
def test_onnxruntimes_files_are_written_again_as_they_compute(by_onnxruntime, network, tmp_path, options):
    source = by_onnxruntime(**options)
    result = qcore.quantize(source)
    assert [layer["mode"] for layer in result.report["layers"]] == ["integer"] * 4
    louder = [{"x": 3 * feed["x"]} for feed in network[1]]  # so that the ranges clip
    assert agreement(source, written(result, tmp_path / "again.onnx"), louder) > SAME_DB
    assert not any(found["refitted"] or found["new"] for found in result.report["details"]["compare-scales"].values())


def test_the_float_form_has_the_relus_that_the_ranges_stood_in_for(by_onnxruntime, network):
    source = by_onnxruntime(activation_type=Type.QUInt8)
    assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(source).graph.node}
    assert agreement(to_onnx(network[0]), qcore.quantize(source, recipe="float").run, network[1]) > 30


def test_samples_only_measure_and_against_the_source(by_onnxruntime, network):
    result = qcore.quantize(by_onnxruntime(weight_type=Type.QInt4), [{"x": 3 * feed["x"]} for feed in network[1]])
    assert result.report["verdict"] == "passed"
    assert result.report["outputs"][0]["sqnr_db"] > SAME_DB


@pytest.mark.parametrize("recipe", [{"extends": "int8", "activations": {"bits": 8}}, "w8"])
@pytest.mark.parametrize("backend", ["onnxruntime", "onnxruntime:integer_io=true"])
def test_qcores_own_files_are_read_back(network, tmp_path, recipe, backend):
    graph, feeds = network
    first = qcore.quantize(graph, feeds, recipe, backend, passes=[("step-back", None)])
    second = qcore.quantize(first.export(tmp_path / "first.onnx", measure=False).path)
    outputs = [[next(iter(result.run(feed).values())) for feed in feeds] for result in (first, second)]
    assert sqnr(*outputs) > (SAME_DB if backend == "onnxruntime" else 30)  # a float output is not rounded again
    assert [row["mode"] for row in second.report["layers"]] == [row["mode"] for row in first.report["layers"]]


def test_codes_that_are_moved_before_they_are_decoded_become_floats():
    """As tf2onnx writes an int8 .tflite file."""
    net, step, zero = GraphBuilder(), torch.tensor(0.1), torch.tensor(-3, dtype=torch.int8)
    x = net.op("Transpose", net.input(1, 4, 4, 3, dtype=torch.int8), perm=[0, 3, 1, 2])
    weight = net.op("DequantizeLinear", net.random(2, 3, 4, 4, scale=20).to(torch.int8), torch.tensor(0.001))
    y = net.op("QuantizeLinear", net.op("Conv", net.op("DequantizeLinear", x, step, zero), weight), step, zero)
    graph, codes = net.build(net.op("Flatten", y)), net.random(1, 4, 4, 3, scale=30).to(torch.int8)
    (expected,) = run_in_runtime(graph, {"x": codes}, optimize=False).values()
    (found,) = qcore.quantize(graph).run({"x": (codes + 3.0) * step}).values()
    torch.testing.assert_close(found, (expected + 3.0) * step)


class Trained(nn.Module):
    """As quantization-aware training leaves it: 7-bit activations, a weight of -128, and a BatchNorm of its own."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
        nn.init.uniform_(self.norm.weight, 0.5, 2)
        self.enter, self.leave = (FakeQuantize(quant_min=0, quant_max=127) for _ in range(2))
        signed = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8, "qscheme": torch.per_channel_symmetric}
        self.round = FakeQuantize(MovingAveragePerChannelMinMaxObserver, **signed)

    def forward(self, x):
        return self.leave(self.norm(nn.functional.conv2d(self.enter(x), self.round(self.conv.weight))).relu())


@pytest.mark.filterwarnings("ignore")
def test_a_pytorch_export_keeps_its_codes_through_a_batchnorm(network, tmp_path):
    torch.manual_seed(0)
    module, x, source = Trained(), network[1][0]["x"], tmp_path / "trained.onnx"
    module(x)
    module.eval().apply(torch.ao.quantization.disable_observer)
    torch.onnx.export(module, (x,), source, input_names=["x"], opset_version=13, dynamo=False)
    result = qcore.quantize(source)
    assert agreement(source, written(result, tmp_path / "out.onnx"), network[1]) > 50  # the bias becomes int32
    assert runtime_kernels(tmp_path / "out.onnx")["QLinearConv"] == 1
    (layer,) = qcore.Executor(result.graph, result.config).layers()
    codes = (module.conv.weight / module.round.scale.reshape(-1, 1, 1, 1)).round().clamp(-128, 127)
    assert codes.min() == -128
    assert layer.quantizer.encode(layer.weight).float().equal(codes)


def test_values_without_a_scale_need_samples_or_stay_float(by_onnxruntime, network):
    source = by_onnxruntime(
        extra_options={"OpTypesToExcludeOutputQuantization": ["Conv"]}, op_types_to_quantize=["Conv"]
    )
    blind, sighted = qcore.quantize(source).report, qcore.quantize(source, network[1]).report
    assert [row["mode"] for row in blind["layers"]] == ["integer", "weight-only", "weight-only", "float"]
    assert "--data" in blind["warnings"][0]
    assert [row["mode"] for row in sighted["layers"]] == ["integer", "integer", "integer", "float"]
    assert sighted["details"]["compare-scales"]["activations"]["new"]


def test_a_saved_run_keeps_the_scales_for_another_backend(by_onnxruntime, network, tmp_path):
    source = by_onnxruntime()
    qcore.quantize(source, keep_float=["branch"]).save(tmp_path / "run.qcore")
    result = qcore.quantize(tmp_path / "run.qcore", backend="onnxruntime:xnnpack=true")
    assert [row["mode"] for row in result.report["layers"]] == ["integer", "float", "integer", "integer"]
    result.export(tmp_path / "out.onnx", measure=False)
    theirs, ours = (QdqReader(file).lift().config.input("head").scale for file in (source, tmp_path / "out.onnx"))
    assert ours == theirs


def stored(body):
    head = '<ir_version: 8, opset_import: ["": 13]> g (float[1, 2] x) => (float[1, 2] y)'
    constants = "<int8[2, 2] q = {3, -1, 0, 2}, float s = {2}, float zero = {0}, float[3] three = {1, 2, 3}>"
    return onnx.parser.parse_model(f"{head} {constants} {{ {body} y = MatMul(x, w) }}")


@pytest.mark.parametrize("body", ["w = Mul(c, s)", "w = Mul(s, c)", "m = Mul(c, s) t = Transpose(m) w = Transpose(t)"])
def test_codes_behind_cast_and_mul_are_decoded(body):
    result = qcore.quantize(stored(f"c = Cast<to = 1>(q) {body}"))
    assert result.run({"x": torch.ones(1, 2)})["y"].tolist() == [[6, 2]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("w = DequantizeLinear(q, three)", "do not fit its codes"),
        ("w = DequantizeLinear(q, zero)", "not positive"),
        ("c = Cast<to = 1>(q) m = Mul(c, s) w = Add(m, s)", "cannot be decoded"),
    ],
)
def test_a_weight_that_cannot_be_decoded_is_refused(body, message):
    with pytest.raises(qcore.InputError, match=message):
        qcore.quantize(stored(body))


def test_the_operator_form_is_refused_with_the_way_out(by_onnxruntime):
    with pytest.raises(qcore.InputError, match=r"QLinearConv.*quant_format=QuantFormat\.QDQ"):
        qcore.quantize(by_onnxruntime(quant_format=quantization.QuantFormat.QOperator, activation_type=Type.QUInt8))


def test_a_float_model_has_no_scales_to_keep(network):
    with pytest.raises(qcore.InputError, match="this one has none"):
        qcore.quantize(network[0], recipe="as-quantized")
