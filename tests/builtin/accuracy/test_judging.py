"""Models and samples on which one pooled SQNR misleads."""

import pytest
import torch

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

STATIC = {"extends": "int8", "activations": {"bits": 8}}


def named(net, value, name):
    net.graph.add("Identity", [value], outputs=[name])
    return name


def language_model(flattened=False, cache=False):
    """Its logits have a mean of -65. `flattened` replaces each row by its mean."""
    net = GraphBuilder()
    ids = net.input("batch", 16, name="input_ids", dtype=torch.int64)
    hidden = net.linear(net.op("Gather", net.random(200, 64), ids), 64)
    logits = net.op("Add", net.op("Mul", net.linear(hidden, 200), torch.tensor(2.0)), torch.tensor(-65.0))
    if flattened:
        logits = net.op("Add", net.op("ReduceMean", logits, torch.tensor([-1])), torch.zeros(200))
    outputs = [named(net, logits, "logits")]
    for index in range(12 if cache else 0):
        keys = net.op("Sin", net.op("Mul", net.linear(hidden, 64), torch.tensor(500.0)))
        outputs.append(named(net, net.op("Reshape", keys, torch.tensor([0, 4, -1, 16])), f"present.{index}.key"))
    return net.build(*outputs), {"input_ids": torch.randint(200, (32, 16), generator=torch.Generator().manual_seed(0))}


def test_logits_that_are_only_their_offset_fail_at_a_high_sqnr(tmp_path):
    (graph, data), broken = language_model(), language_model(flattened=True)[0]
    write_onnx(broken, tmp_path / "broken.onnx")
    report = qcore.verify(graph, tmp_path / "broken.onnx", [data])
    assert report["outputs"][0]["sqnr_db"] > 25
    assert "KL divergence" in report["failures"][0]


def test_a_decoder_is_judged_by_its_logits_and_not_by_its_cache(tmp_path):
    graph, data = language_model(cache=True)
    result = qcore.quantize(graph, [data])
    result.export(tmp_path / "int8.onnx")
    assert min(row["sqnr_db"] for row in result.report["outputs"]) < 3
    assert "step-back" not in result.report["details"]
    assert str(result).count("Output ") == 1
    assert "top-1 agrees on " in result.report["outputs"][0]["text"]
    assert qcore.verify(graph, tmp_path / "int8.onnx", [data])["passed"]


def convolutions():
    net = GraphBuilder()
    return net, net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 32, 8, 8), 32)), 32))


def against_float(graph, result, feed):
    (name,) = graph.outputs
    return sqnr(run_in_runtime(graph, feed)[name], result.run(feed)[name])


def test_one_loud_sample_cannot_carry_a_file_through_verify(tmp_path):
    net, graph = convolutions()
    images = net.random(48, 32, 8, 8).sigmoid()
    images[17] *= 255
    qcore.quantize(graph, images * images.amax() / images.amax((1, 2, 3), True), STATIC).export(tmp_path / "q.onnx")
    report = qcore.verify(graph, tmp_path / "q.onnx", images)
    assert report["outputs"][0]["sqnr_db"] > 15
    assert "the typical sample" in report["failures"][0]
    assert any("sample 17" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("count", "value", "cause"),
    [(16, 0.0, "all samples are zero"), (16, 0.5, "all samples are the same"), (1, 0.5, "only one sample")],
)
def test_samples_that_show_nothing_are_said_to(count, value, cause):
    result = qcore.quantize(convolutions()[1], torch.full((count, 32, 8, 8), value))
    assert cause in str(result)


@pytest.mark.parametrize("recipe", ["int8", STATIC])
def test_a_state_that_was_always_zero_gets_no_static_range(recipe):
    net = GraphBuilder()
    frame, state = net.input("batch", 32, 8, 8), net.input("batch", 32, 8, 8, name="state")
    seen = net.conv(net.op("Relu", net.conv(frame, 32)), 32, name="encoder")
    graph = net.build(net.conv(net.op("Add", seen, net.conv(state, 32)), 32))
    result = qcore.quantize(graph, [feed | {"state": feed["state"] * 0} for feed in net.samples(16)], recipe)
    assert 'the input "state" is zero in every sample' in str(result)
    assert against_float(graph, result, {"x": net.random(4, 32, 8, 8), "state": net.random(4, 32, 8, 8, scale=5)}) > 30
    assert result.config.mode(result.graph, result.graph["encoder"]) == "integer"


@pytest.mark.parametrize("recipe", [STATIC, {"weights": {"bits": 4}, "passes": {"bias-correction": True}}])
def test_padding_counts_in_no_statistic_and_no_figure(recipe):
    net = GraphBuilder()
    ids = net.input("batch", "length", name="input_ids", dtype=torch.int64)
    net.input("batch", "length", name="attention_mask", dtype=torch.int64)
    table = net.random(200, 64)
    table[0] = 40 + net.random(64, scale=10)
    graph = net.build(net.linear(net.op("Relu", net.linear(net.op("Gather", table, ids), 64)), 64))
    real = torch.randint(1, 200, (64, 8), generator=torch.Generator().manual_seed(0))
    feeds = [{"input_ids": x, "attention_mask": x.sign()} for x in (real, torch.nn.functional.pad(real, (0, 16)))]
    plain, padded = (qcore.quantize(graph, [feed], recipe, batch_size=8) for feed in feeds)
    assert against_float(graph, padded, feeds[0]) == pytest.approx(against_float(graph, plain, feeds[0]), abs=0.2)
    assert padded.report["outputs"][0]["sqnr_db"] == pytest.approx(plain.report["outputs"][0]["sqnr_db"], abs=0.2)


@pytest.mark.parametrize(("length", "real", "checked"), [(32, 32, 32), (256, 256, 8), (256, 16, 32)])
def test_long_texts_are_checked_on_fewer_samples_but_padding_is_no_length(length, real, checked):
    net = GraphBuilder()
    ids = net.input("batch", "length", name="input_ids", dtype=torch.int64)
    net.input("batch", "length", name="attention_mask", dtype=torch.int64)
    graph = net.build(net.linear(net.op("Gather", net.random(200, 16), ids), 16))
    tokens = torch.randint(1, 200, (96, length), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(length) < real).long().expand(96, -1)
    job = qcore.start(graph, [{"input_ids": tokens, "attention_mask": mask}], batch_size=4)
    assert job.held_out().size == checked
