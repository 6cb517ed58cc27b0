import struct

import onnx
import pytest
import torch

import qcore
from qcore.onnx import from_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def exported(result, path):
    result.export(path)
    return from_onnx(onnx.load(path))


def test_a_convolution_is_symmetric_int8_with_a_float_bias(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 3, 8, 8), 8, name="conv"))
    file = exported(qcore.quantize(graph, net.samples(), backend="tensorrt"), tmp_path / "out.onnx")
    data, weight = (file.producer(name) for name in file["conv"].inputs[:2])
    for decoder in (data, weight):
        assert decoder.type == "DequantizeLinear"
        assert file.constant(decoder, 2).dtype == torch.int8
        assert not file.constant(decoder, 2).any()
    assert (file.constant(data, 1).shape, file.constant(weight, 1).shape) == ((), (8,))
    assert file.constant(file["conv"], 2).dtype == torch.float32
    assert file.is_output(file["conv"].outputs[0])


def test_a_file_for_another_runtime_gets_each_broken_rule_named(residual, verify):
    result = qcore.quantize(*residual, {"weights": {"bits": 8}, "activations": {"bits": 8}})
    broken = "\n".join(verify(result, residual[1], "tensorrt")["broken_rules"])
    assert "tensorrt takes activations with signed = true, not false" in broken
    assert 'tensorrt takes a bias in float, not in int32 (at "stem", "first", "second" and 1 more)' in broken


def test_only_the_residual_input_of_a_sum_is_quantized(residual, plain, tmp_path):
    file = exported(qcore.quantize(*residual, plain, "tensorrt"), tmp_path / "out.onnx")
    assert [file.producer(name).type for name in file["sum"].inputs] == ["Conv", "DequantizeLinear"]
    assert [reader.type for reader in file.consumers(file["sum"].outputs[0])] == ["Relu"]


def test_a_residual_from_a_float_operator_is_quantized_too(plain, verify):
    net = GraphBuilder()
    x = net.input("batch", 8, 4, 4)
    graph = net.build(net.conv(net.op("Add", net.op("Erf", x), net.conv(x, 8), name="sum"), 8))
    result = qcore.quantize(graph, feeds := net.samples(), plain, "tensorrt")
    assert (bool(result.config.input("sum", 0)), bool(result.config.input("sum", 1))) == (True, False)
    result.config.set_input("sum", 0, None)
    assert any("residual input is float" in note for note in verify(result, feeds)["notes"])


def test_fp8_runs_as_simulated_and_has_no_cache(residual, verify, tmp_path):
    graph, feeds = residual
    result = qcore.quantize(graph, feeds, "fp8", "tensorrt")
    verdict = verify(result, feeds[:1])
    assert verdict["broken_rules"] == []
    assert "onnxruntime" in verdict["runtime"]
    assert sqnr(list(result.run(feeds[0]).values()), list(verdict["outputs"][0].values())) > 35
    assert not (tmp_path / "out.cache").exists()


def test_the_cache_has_the_scales_of_the_float_models_tensors(residual, plain, tmp_path):
    graph, feeds = residual
    file = exported(qcore.quantize(graph, feeds, plain, "tensorrt:cache-version=100300"), tmp_path / "out.onnx")
    header, *lines = (tmp_path / "out.cache").read_text().splitlines()
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in (x.split(": ") for x in lines)}
    assert header == "TRT-100300-EntropyCalibration2"
    assert set(scales.values()) == {float(file.constant(op, 1)) for op in file.walk() if op.type == "QuantizeLinear"}
    model = from_onnx(onnx.load(tmp_path / "out.float.onnx"))
    for name, scale in scales.items():
        peak = max(qcore.Executor(graph).run(feed, [name])[name].abs().max() for feed in feeds)
        assert name in model.inputs or model.producer(name)
        assert scale * 127.5 == pytest.approx(float(peak), rel=0.01)


def test_the_float_model_keeps_the_chosen_codes_and_corrections(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.linear(net.conv(net.input("batch", 3, 8, 8), 8, bias=False), 8, bias=False))
    result = qcore.quantize(graph, feeds := net.samples(), backend="tensorrt")
    assert len(result.config.corrections) == 2
    result.config.corrections = {name: shift + 1 for name, shift in result.config.corrections.items()}
    result.export(tmp_path / "out.onnx")
    for port, _ in result.config.items():
        if port.value(result.graph) not in result.graph.constants:
            result.config.set(port, None)
    found = run_in_runtime(tmp_path / "out.float.onnx", feeds[0])
    assert sqnr(list(result.run(feeds[0]).values()), list(found.values())) > 100
