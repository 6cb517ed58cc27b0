import json

import onnx
import pytest
import torch

import qcore
from qcore.onnx import from_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


@pytest.mark.parametrize("recipe", ["int8", "w8a16"])
def test_the_encodings_on_the_float_model_give_the_simulated_outputs(residual, tmp_path, recipe):
    graph, feeds = residual
    result = qcore.quantize(graph, feeds, recipe, "qnn")
    result.export(tmp_path / "out.onnx")
    model, table = (
        from_onnx(onnx.load(tmp_path / "out.float.onnx")),
        json.loads((tmp_path / "out.encodings").read_text()),
    )

    def snap(value, entries, axis=0):
        """QNN's arithmetic: unsigned codes, and a value of (code + offset) × scale."""
        shape = [-1 if index == axis else 1 for index in range(value.ndim)]
        scale, offset = (torch.tensor([entry[key] for entry in entries]).reshape(shape) for key in ("scale", "offset"))
        assert entries[0]["min"] == pytest.approx(entries[0]["offset"] * entries[0]["scale"])
        return (((value / scale).round() - offset).clamp(0, 2 ** entries[0]["bitwidth"] - 1) + offset) * scale

    values, executor = {"x": snap(feeds[0]["x"], table["activation_encodings"]["x"])}, qcore.Executor(model)
    for name, constant in model.constants.items():
        entries = table["param_encodings"].get(name)
        values[name] = snap(constant, entries, int(constant.ndim == 2)) if entries else constant
    for operation in model.operations:
        (value,), name = executor.apply(operation, [values[name] for name in operation.inputs]), operation.outputs[0]
        values[name] = snap(value, entries) if (entries := table["activation_encodings"].get(name)) else value
    assert len(table["param_encodings"]) == 4
    assert sqnr(list(result.run(feeds[0]).values()), [values[name] for name in model.outputs]) > 45


def test_sixteen_bits_get_the_fixed_grids_and_an_int32_bias_that_fits(verify, tmp_path):
    net = GraphBuilder()
    x = net.op(
        "Conv", net.input("batch", 4, 4, 4), net.random(4, 4, 1, 1, scale=1e-5), torch.full([4], 3.0), name="conv"
    )
    graph = net.build(net.op("Sigmoid", x, name="sigmoid"), net.op("Tanh", x, name="tanh"))
    result = qcore.quantize(graph, feeds := net.samples(2), "w8a16", "qnn")
    grids = [(float(q.scale), int(q.zero_point)) for q in map(result.config.output, ("sigmoid", "tanh"))]
    assert grids == [(1 / 65536, 0), (1 / 32768, 32768)]
    assert verify(result, feeds)["broken_rules"] == []
    file = from_onnx(onnx.load(tmp_path / "out.onnx"))
    assert file.constant(file.producer(file["conv"].inputs[2]), 0).dtype == torch.int32
    expected, found = (run_in_runtime(model, feeds[0], optimize=False) for model in (graph, tmp_path / "out.onnx"))
    assert sqnr(list(expected.values()), list(found.values())) > 70
    result.config.output("tanh").set_range(0, 1)
    assert "a 16-bit Tanh must give the scale" in verify(result, feeds)["broken_rules"][0]


@pytest.mark.needs("onnxruntime_qnn")
@pytest.mark.parametrize("recipe", ["int8", "w8a16"])
def test_the_htp_takes_every_operator_of_the_table(verify, recipe):
    net = GraphBuilder()
    ints = torch.tensor
    x = net.op("Relu", net.conv(net.input("batch", 4, 8, 8), 8))
    x = net.op("Clip", net.op("ConvTranspose", x, net.random(8, 8, 1, 1, scale=0.3)), ints(-1.0), ints(2.0))
    ends = [net.op(kind, x) for kind in ("Relu", "LeakyRelu", "HardSwish", "HardSigmoid", "Sigmoid", "Tanh", "Softmax")]
    ends += [net.op(kind, x, ends[-2]) for kind in ("Add", "Sub", "Mul")]
    ends += [net.op(kind, x, kernel_shape=[2, 2]) for kind in ("MaxPool", "AveragePool")]
    ends += [net.op(kind, x, blocksize=2) for kind in ("DepthToSpace", "SpaceToDepth")]
    ends += [
        net.op("Flatten", net.op("GlobalAveragePool", net.op("Concat", x, ends[0], axis=1))),
        net.op("Div", x, ints(2.0)),
        net.op("ReduceMean", x, ints([1])),
        net.op("Transpose", net.op("Slice", x, ints([1]), ints([5]), ints([2])), perm=[0, 2, 1, 3]),
        net.op("Resize", x, "", ints([1, 1, 2.0, 2]), mode="linear"),
        net.op("Pad", x, ints([0, 0, 1, 1, 0, 0, 1, 1])),
        net.linear(net.op("Reshape", x, ints([0, 8, 64])), 16),
    ]
    result = qcore.quantize(net.build(*ends), feeds := net.samples(2), recipe, "qnn", min_sqnr=0)
    verdict = verify(result, feeds[:1])
    assert verdict["broken_rules"] == []
    assert verdict["notes"][-1].endswith("left none to the CPU.")
    for name, simulated in result.run(feeds[0]).items():
        assert sqnr(simulated, verdict["outputs"][0][name]) > 25, name


@pytest.mark.needs("onnxruntime_qnn")
def test_the_htp_runs_an_input_that_is_read_both_in_float_and_in_integers(verify):
    net = GraphBuilder()
    x = net.input("batch", 32)
    y = net.op("Add", x, net.linear(net.op("LayerNormalization", x, net.random(32).exp()), 32))
    result = qcore.quantize(net.build(y), feeds := net.samples(4), backend="qnn", min_sqnr=0)
    verdict = verify(result, feeds[:1])
    assert verdict["notes"][-1].endswith("left none to the CPU.")
    assert sqnr(result.run(feeds[0])[y], verdict["outputs"][0][y]) > 25


def test_the_size_is_that_of_the_deployed_file_alone(residual, tmp_path):
    export = qcore.quantize(*residual, backend="qnn").export(path := tmp_path / "out.onnx")
    assert (export.files[0], len(export.files), export.size) == (path, 3, path.stat().st_size)
