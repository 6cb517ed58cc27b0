import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, sqnr
from qcore_targets import openvino, running


def agreement(result, verdict, feeds):
    return sqnr(list(result.run(feeds[0]).values()), list(verdict["outputs"][0].values()))


@pytest.mark.needs("openvino")
@pytest.mark.parametrize("name", ["out.onnx", "out.xml"])
def test_every_layer_runs_on_an_int8_kernel(residual, verify, name):
    result = qcore.quantize(*residual, backend="openvino")
    verdict = verify(result, residual[1], name=name)
    assert verdict["runtime"] == "openvino"
    assert verdict["notes"][-1] == "OpenVINO runs 4 of 4 layers on int8 kernels."
    assert agreement(result, verdict, residual[1]) > 35


@pytest.mark.needs("openvino")
def test_a_layer_on_a_float_kernel_is_named(residual, verify):
    verdict = verify(qcore.quantize(*residual, backend="openvino", keep_float=["head"]), residual[1])
    assert "3 of 4 layers on int8 kernels, but not" in verdict["notes"][-1]


@pytest.mark.parametrize("channels", [3, 5, 16])
def test_no_two_neighbouring_channels_can_saturate(plain, channels):
    net = GraphBuilder()
    graph = net.build(net.op("Conv", net.input("batch", channels, 6, 6), net.random(32, channels, 3, 3), name="conv"))

    def largest_pair(backend):
        result = qcore.quantize(graph, net.samples(1), plain, backend, passes=["balance-rounding"])
        codes = result.config.input("conv", 1).codes.int()
        return (codes[:, :-1:2] + codes[:, 1::2]).abs().max()

    assert 120 < largest_pair("openvino") <= 128 < largest_pair("openvino:assume-vnni")


@pytest.mark.needs("openvino")
@pytest.mark.parametrize(("kind", "channels"), [("Conv", 3), ("Conv", 16), ("ConvTranspose", 3), ("MatMul", 33)])
def test_large_inputs_on_large_weights_are_exact_on_any_cpu(plain, verify, kind, channels):
    net = GraphBuilder()
    shape = {"Conv": (16, channels, 3, 3), "ConvTranspose": (channels, 16, 3, 3), "MatMul": (channels, 16)}[kind]
    x = net.input("batch", channels, *[6, 6] * (kind != "MatMul"))
    graph = net.build(net.op(kind, x, net.random(*shape).sign()))
    feeds = [{"x": 1 - feed["x"].abs() / 50} for feed in net.samples(2)]
    result = qcore.quantize(graph, feeds, plain, "openvino")
    assert agreement(result, verify(result, feeds), feeds) > 45


@pytest.mark.needs("openvino")
@pytest.mark.parametrize("weights", [{"bits": 8}, {"bits": 4, "block": 32, "symmetric": False, "signed": False}])
def test_weights_alone_run_as_simulated(verify, weights):
    net = GraphBuilder()
    rows = net.op("Gather", net.random(100, 64), net.input("batch", 5, dtype=torch.int64))
    graph, feeds = net.build(net.linear(rows, 64)), net.samples(2)
    result = qcore.quantize(graph, feeds, {"extends": "float", "weights": weights}, "openvino")
    verdict = verify(result, feeds)
    assert [layer["mode"] for layer in result.report["layers"]] == ["weight-only"] * 2
    assert verdict["broken_rules"] == []
    assert agreement(result, verdict, feeds) > 40  # a CPU may compute in bfloat16, or leave the input unrounded


def test_without_the_runtime_a_file_is_still_written_and_checked(residual, verify, monkeypatch, tmp_path):
    for module in (openvino, running):
        monkeypatch.setattr(module, "is_installed", lambda name: name != "openvino")
    result = qcore.quantize(*residual, backend="openvino")
    assert "it was not run on openvino" in verify(result, residual[1])["notes"][-1]
    with pytest.raises(qcore.InputError, match="pip install openvino"):
        result.export(tmp_path / "out.xml")
