"""`verify --dumps`. ONNX Runtime plays the device."""

import numpy as np
import onnx
import pytest

import qcore
from qcore.cli import main
from qcore.onnx import Session, from_onnx, write_onnx
from qcore.pipeline import timing
from qcore.testing import GraphBuilder

LAYERS = ["/block/first", "second", "third"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("dumps"), GraphBuilder()
    x = net.input("batch", 32, 8, 8)
    for name in LAYERS:
        x = net.op("Relu", net.conv(x, 32, name=name), name=f"{name}/relu")
    write_onnx(net.build(x), folder / "model.onnx")
    np.savez(folder / "data.npz", x=net.samples(1, 4)[0]["x"].numpy())
    qcore.quantize(folder / "model.onnx", folder / "data.npz").export(folder / "int8.onnx")
    return folder


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PAIRS", 2)


def on_device(folder, faulty=None):
    """Each layer's codes and floats for the first sample. The `faulty` layer's kernel has half its weights' scale."""
    graph = from_onnx(onnx.load(folder / "int8.onnx"))
    if faulty:
        decoder = graph.producer(graph[faulty].inputs[1])
        graph.set_constant(decoder, 1, graph.constant(decoder, 1) / 2)
    graph.outputs = {}
    for name in LAYERS:
        encoder = graph[name]
        while encoder.type != "QuantizeLinear":
            (encoder,) = graph.consumers(encoder.outputs[0])
        graph.outputs |= {op.outputs[0]: qcore.ValueType() for op in (encoder, *graph.consumers(encoder.outputs[0]))}
    session = Session(graph, optimize=False)
    values = [value.numpy() for value in session.run({"x": np.load(folder / "data.npz")["x"][:1]}).values()]
    return dict(zip(LAYERS, zip(values[::2], values[1::2], strict=True), strict=True))


def compare(folder, dumps):
    return qcore.verify(folder / "model.onnx", folder / "int8.onnx", folder / "data.npz", dumps=dumps)


def test_codes_and_floats_are_read_in_either_layout_and_under_any_of_their_names(folder, tmp_path):
    (first, _), (_, second), (third, _) = on_device(folder).values()
    first.transpose(0, 2, 3, 1).tofile(tmp_path / "_block_first_relu_out.raw")
    second.tofile(tmp_path / "second_relu.bin")
    np.save(tmp_path / "third_relu.npy", (third.astype(int) - 128).astype(np.int8))
    np.save(tmp_path / "other.npy", third)
    report = compare(folder, tmp_path)
    assert [(row["layer"], row["steps"] <= 1) for row in report["dumps"]["layers"]] == [(name, True) for name in LAYERS]
    assert (report["passed"], report["dumps"]["unmatched"]) == (True, ["other.npy"])


def test_only_the_faulty_layer_is_blamed(folder, tmp_path, capsys):
    for name, (codes, _) in on_device(folder, faulty="second").items():
        np.save(tmp_path / f"{name.replace('/', '_')}_relu.npy", codes)
    rows = compare(folder, tmp_path)["dumps"]["layers"]
    assert [row["agrees"] for row in rows] == [True, False, True]
    assert rows[2]["total_db"] < 10
    model, quantized, data = (str(folder / name) for name in ("model.onnx", "int8.onnx", "data.npz"))
    assert main(["verify", model, quantized, "--data", data, "--dumps", str(tmp_path)]) == 1
    assert '  "second" is the first layer that the device gets wrong' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("second_relu.raw", "has 3 bytes"), ("second_relu.npy", "cannot be read"), ("a.raw", "named")]
)
def test_dumps_that_fit_nothing_are_refused(folder, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"abc")
    with pytest.raises(qcore.InputError, match=message):
        compare(folder, tmp_path)
