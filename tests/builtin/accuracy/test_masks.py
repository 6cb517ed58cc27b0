"""The IoU of masks against counts by hand, and the outputs that get it."""

import pytest
import torch
from torch import tensor

import qcore
from qcore.testing import GraphBuilder


def measured(reference, found, options=""):
    metric = qcore.Registry().build(qcore.MetricEntry, f"masks{options}")
    metric.add(0, reference, found)
    return metric


def square(left):
    logits = torch.full((1, 1, 32, 32), -9.0)
    logits[..., :20, left : left + 20] = 9
    return logits


@pytest.mark.parametrize(
    "form",
    [
        torch.clone,
        torch.sigmoid,
        lambda logits: logits[:, 0],
        lambda logits: torch.cat([-logits, logits], 1),
        lambda logits: torch.cat([logits, -logits], 1).softmax(1),
    ],
)
def test_a_square_that_moves_by_a_quarter_keeps_three_fifths(form):
    assert measured(form(square(0)), form(square(5))).describe() == "300 of 500 mask pixels agree, IoU 0.600"


def test_the_threshold_is_a_probability_for_logits_too():
    faint = square(0).clamp(max=-0.5)  # 0.38
    assert measured(square(0), faint).mean == 1
    assert measured(square(0), faint, ":threshold=0.3").mean == 0
    assert measured(square(0).sigmoid(), faint.sigmoid(), ":threshold=0.3").mean == 0


def test_the_smooth_loss_is_about_the_square_of_the_error():
    logits, noise = GraphBuilder().random(2, 1, 1, 128, 128)
    metric = measured(logits * 8, logits * 8 + noise / 4)
    assert float(metric.loss(logits * 8, logits * 8 + noise / 4)) * metric.tolerance == pytest.approx(
        metric.mean**2, 0.5
    )


def text_detector():
    """Its map is near 1 on bright squares, which keep to the upper half, and near 0 elsewhere."""
    net = GraphBuilder()
    weight = net.random(32, 16, 3, 3, scale=0.02) + 1 / 144
    features = net.op("Relu", net.op("Conv", net.input("batch", 16, 32, 32), weight, pads=[1] * 4))
    head = net.random(1, 32, 3, 3, scale=0.5)
    head = head - head.mean() + 40 / 288
    graph = net.build(net.op("Sigmoid", net.op("Conv", features, head, tensor([-25.0]), pads=[1] * 4)))
    pages = net.random(48, 16, 32, 32, scale=0.1)
    for index, page in enumerate(pages):
        page[:, :14, index % 8 : index % 8 + 24] += 1
    return graph, pages


def test_noise_near_zero_in_a_sigmoid_map_steps_no_layer_back():
    graph, pages = text_detector()
    by_sqnr, result = (qcore.quantize(graph, [{"x": pages[:32]}], judge=judge) for judge in (["*=sqnr"], []))
    assert by_sqnr.report["details"].get("step-back")
    assert not result.report["details"].get("step-back")
    assert result.report["outputs"][0]["metric"] == "masks"
    expected, found = (
        next(iter(run({"x": pages[32:]}).values())) > 0.3 for run in (qcore.Executor(graph).run, result.run)
    )
    assert (expected & found).sum() / (expected | found).sum() > 0.985


def upsampled(net, channels, kernel=1):
    coarse = net.op("Relu", net.conv(net.input("batch", 3, 16, 16), 8, strides=[2, 2]))
    return net.op("Resize", net.conv(coarse, channels, kernel), "", tensor([1.0, 1, 2, 2]))


@pytest.mark.parametrize(
    ("output", "metric", "keeps_floor"),
    [
        (lambda net: upsampled(net, 5), "masks", True),
        (lambda net: net.op("Softmax", upsampled(net, 5, 3), axis=1), "masks", True),
        (lambda net: net.op("Sigmoid", upsampled(net, 1)), "masks", True),  # it may be a depth map
        (lambda net: net.op("Sigmoid", net.op("Mul", upsampled(net, 1), tensor(200.0))), "masks", False),
        (lambda net: net.op("Sigmoid", upsampled(net, 3)), "sqnr", True),  # a picture
        (lambda net: upsampled(net, 5, 3), "sqnr", True),
    ],
)
def test_only_a_two_valued_map_goes_without_the_floor(output, metric, keeps_floor):
    net = GraphBuilder()
    graph = net.build(output(net))
    job, run = qcore.start(graph, net.samples()), qcore.Executor(graph).run
    (requirement,) = job.evaluator.measure(run, run, job.samples).requirements.values()
    assert (requirement.metric_name, requirement.least_sqnr is not None) == (metric, keeps_floor)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("samples", "is_told"), [(4, True), (3, False)])
def test_a_small_class_that_vanishes_is_not_hidden_by_the_large_ones(exclusive, samples, is_told):
    logits = torch.full((1, 3, 128, 128), -9.0)
    logits[:, 0], logits[:, 1, :50], logits[:, 2, -10:, :10] = -1, 9, 9
    without = logits.index_fill(1, tensor([2]), -9)
    metric = measured(logits, without, f":exclusive={str(exclusive).lower()}")
    for number in range(1, samples):
        metric.add(number, logits, without)
    assert metric.mean == pytest.approx(1 if is_told else 100 / 6500)
    assert metric.describe().endswith("but class 2 has IoU 0.000") == is_told
