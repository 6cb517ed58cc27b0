"""Ending a model at named values."""

import json

import numpy as np
import onnx
import pytest
import torch

import qcore
from qcore.cli import main
from qcore.onnx import to_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def detector():
    """A head of boxes and one of scores, decoded to the layout of YOLOv8."""
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 16))
    boxes = net.conv(features, 4, name="boxes")
    logits = net.op("Conv", features, net.random(3, 16, 1, 1, scale=0.3), torch.full((3,), -3.0), name="logits")
    sizes = net.op("Mul", net.op("Sigmoid", boxes), torch.tensor(64.0))
    parts = (net.op("Reshape", part, torch.tensor([0, 0, 64])) for part in (sizes, net.op("Sigmoid", logits)))
    return net.build(net.op("Concat", *parts, axis=1)), net.samples(8), [boxes, logits]


def test_the_file_ends_at_the_named_values(tmp_path):
    graph, feeds, heads = detector()
    qcore.quantize(graph, feeds, outputs=[heads[0], "logits"]).export(path := tmp_path / "out.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert "Sigmoid" not in {node.op_type for node in onnx.load(path).graph.node}
    found, expected = run_in_runtime(path, feeds[0]), qcore.Executor(graph).run(feeds[0], heads)
    assert list(found) == heads
    assert all(sqnr(expected[name], found[name]) > 25 for name in heads)


def test_raw_heads_are_judged_by_the_boxes_that_they_decode_to(tmp_path):
    graph, feeds, heads = detector()
    whole = qcore.quantize(graph, feeds, "w8").report["outputs"][0]
    qcore.quantize(graph, feeds, "w8", outputs=heads).save(tmp_path / "run.qcore")
    first, second = qcore.quantize(tmp_path / "run.qcore", feeds, "w8").report["outputs"]
    assert (whole["metric"], second["metric"]) == ("boxes", "none")
    assert first == whole | {"name": heads[0]}


def test_a_floor_in_decibels_is_on_the_values_themselves():
    graph, feeds, heads = detector()
    outputs = qcore.quantize(graph, feeds, outputs=heads, min_sqnr=20).report["outputs"]
    assert [output["metric"] for output in outputs] == ["sqnr", "sqnr"]


def test_an_unknown_value_is_refused_with_the_nearest_name():
    graph, feeds, _ = detector()
    with pytest.raises(qcore.InputError, match=r'no value "logits_oot".*logits_out'):
        qcore.quantize(graph, feeds, outputs=["logits_oot"])


def test_verify_ends_the_original_at_the_same_values(tmp_path, capsys):
    graph, feeds, heads = detector()
    model, data, output = (str(tmp_path / name) for name in ("model.onnx", "data.npz", "out.onnx"))
    onnx.save(to_onnx(graph), model)
    np.savez(data, x=torch.cat([feed["x"] for feed in feeds]).numpy())
    flags = ["--data", data, "--outputs", ",".join(heads)]
    assert main(["quantize", model, "-o", output, *flags]) == 0
    assert main(["verify", model, output, "--data", data]) == 2
    assert "--outputs" in capsys.readouterr().err
    assert main(["verify", model, output, "--json", *flags]) == 0
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["outputs"]] == heads
