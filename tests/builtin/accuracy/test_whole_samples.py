"""A model without a batch axis has the figures of its twin with a batch of 1."""

import pytest
import torch

import qcore
from qcore.accuracy import output_noise
from qcore.testing import GraphBuilder

FIRST = torch.tensor([0])
SHAPES = {"image": (3, 8, 8), "waveform": (64,), "features": (20, 16)}


def model(kind, batched):
    """Its output is as long as its input along the first axis. One channel of the image's is far smaller."""
    net = GraphBuilder()
    x = net.input(*[1] * batched, *SHAPES[kind])
    if kind == "image":
        y = net.conv(net.op("Relu", net.conv(x if batched else net.op("Unsqueeze", x, FIRST), 32)), 3)
        y = net.op("Mul", y, torch.tensor([1, 1, 0.001]).reshape(3, 1, 1), name="scaled")
        y = y if batched else net.op("Squeeze", y, FIRST)
    else:
        y = net.op("MatMul", x, net.random(SHAPES[kind][-1], 64))
    net.graph.add("Identity", [y], outputs=["logits" if kind == "waveform" else "y"])
    samples = torch.randn(24, *SHAPES[kind], generator=torch.Generator().manual_seed(1))
    return net.build("logits" if kind == "waveform" else "y"), samples


@pytest.mark.parametrize("kind", SHAPES)
def test_the_report_is_that_of_whole_samples(kind, tmp_path):
    reports = []
    for batched in (True, False):
        graph, samples = model(kind, batched)
        samples[17] *= 100
        result = qcore.quantize(graph, samples, "w8")
        (file,) = result.export(tmp_path / f"{batched}.onnx").files
        verified = qcore.verify(graph, file, samples)
        reports.append([result.report["outputs"], result.report["warnings"], verified["outputs"]])
        assert result.report["samples"] == verified["samples"] == 24
        assert "sample 17" in result.report["warnings"][0]
    assert reports[0] == reports[1]


@pytest.mark.parametrize("kind", SHAPES)
def test_the_estimated_noise_is_that_of_whole_samples(kind):
    estimates = []
    for batched in (True, False):
        job = qcore.start(*model(kind, batched), recipe="w8")
        job.run_through("calibrate")
        (noise,) = output_noise(job.executor(quantized=False), [job.config], job.held_out(), job.evaluator.evaluate())
        estimates.append(list(noise.values()))
    assert min(estimates[0]) > 0
    assert estimates[1] == pytest.approx(estimates[0], rel=1e-3)


def test_a_batch_that_repeats_fill_is_no_whole_sample():
    net = GraphBuilder()
    graph = net.build(net.linear(net.input(4, 64), 64))
    job = qcore.start(graph, net.random(1, 64), recipe="w8")
    job.run_through("calibrate")
    assert job.evaluator.evaluate().weakest().sqnr.count == 64
