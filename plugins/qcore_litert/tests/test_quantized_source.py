import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, run_in_runtime


def quantized(tmp_path, **formats):
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input(1, 3, 8, 8), 8, name="first"))
    graph, feeds = net.build(net.op("Add", x, net.conv(x, 8, name="second"))), net.samples(8)
    recipe = {"extends": "float", "weights": {"bits": 8}, "activations": {"bits": 8}} | formats
    return qcore.quantize(graph, feeds, recipe).export(tmp_path / "source.onnx", measure=False).path, feeds


def test_unsigned_codes_become_signed_ones_with_the_same_scales(write, tmp_path):
    source, feeds = quantized(tmp_path)
    written = write(source, recipe=None)
    assert written.operators["CONV_2D"] == 2
    assert written.agreement(lambda feed: run_in_runtime(source, feed, optimize=False), feeds) > 50
    assert not any("cannot hold" in note for note in written.result.report["notes"])


def test_weights_with_zero_points_are_refitted_and_named(write, tmp_path):
    source, feeds = quantized(tmp_path, weights={"signed": False, "symmetric": False})
    written = write(source, recipe=None)
    assert written.agreement(lambda feed: run_in_runtime(source, feed, optimize=False), feeds) > 30
    assert any("cannot hold" in note and "first, second" in note for note in written.result.report["notes"])


def test_a_code_of_minus_128_is_clipped_and_the_others_stay(write, tmp_path):
    net = GraphBuilder()
    codes = torch.randint(-100, 100, (4, 16, 3, 3), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    codes[:, 0, 0, 0] = -128
    graph = net.build(net.op("Conv", net.input(1, 16, 4, 4), net.op("DequantizeLinear", codes, torch.tensor(0.01))))
    result = write(graph, recipe=None).result
    (layer,) = qcore.Executor(result.graph, result.config).layers()
    assert layer.quantizer.encode(layer.weight).equal(codes.clamp(min=-127))


def test_an_integer_output_without_a_scale_asks_for_samples(write, tmp_path):
    source, _ = quantized(tmp_path)
    with pytest.raises(qcore.InputError, match="give samples with --data"):
        write(source, recipe=None, options="integer_io=true")
