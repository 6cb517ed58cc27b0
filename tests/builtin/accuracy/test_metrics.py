"""Each metric against a closed form, and the choice of one for each output."""

import math

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder


def metric(text):
    return qcore.Registry().build(qcore.MetricEntry, text)


def measured(text, *pairs):
    found = metric(text)
    for number, (reference, other) in enumerate(pairs):
        found.add(number, reference, other)
    return found


def test_logits_give_torchs_divergence_and_ignore_an_offset():
    reference, other = GraphBuilder().random(2, 1, 7, 50)
    expected = torch.nn.functional.kl_div(
        other[0].log_softmax(-1), reference[0].log_softmax(-1), log_target=True, reduction="batchmean"
    )
    found = measured("logits", (reference, other - 65))
    assert found.mean == pytest.approx(float(expected), rel=1e-4)
    assert found.agreement == pytest.approx(float((reference.argmax(-1) == other.argmax(-1)).float().mean()))
    assert measured("logits", (reference.softmax(-1), other.softmax(-1))).mean == pytest.approx(found.mean, rel=1e-3)


def test_embeddings_give_the_cosine_and_count_neighbours():
    angles = [(0, 0), (10, 10), (90, 90), (100, 40)]
    vectors = [[torch.tensor([[math.cos(math.radians(a)), math.sin(math.radians(a))]]) for a in p] for p in angles]
    found = measured("embedding", *vectors)
    assert found.errors[3] == pytest.approx(0.5)
    assert found.describe() == "3 of 4 nearest neighbours kept, cosine 0.8750"


def test_a_waveform_that_moves_in_phase_keeps_its_spectrum():
    time = torch.arange(16000) / 16000
    wave, shifted = (torch.sin(2 * math.pi * 440 * time + phase)[None] * time.mul(math.pi).sin() for phase in (0, 2))
    assert measured("sqnr", (wave, shifted)).mean > 1
    assert measured("spectrum", (wave, shifted)).mean < 1e-4
    assert measured("spectrum", (wave, wave / 2)).mean == pytest.approx(0.25)


def test_r_squared_counts_each_target_alike_and_leaves_out_a_constant_one():
    reference, noise = GraphBuilder().random(2, 20, 1, 3)
    reference = reference * torch.tensor([100.0, 1.0, 0.0]) + 30
    found = measured("regression", *zip(reference, reference + noise / 2, strict=True))
    lost = (noise / 2).square().mean(0)[0, :2] / reference.var(0)[0, :2]
    assert found.figures()["r2"] == pytest.approx(1 - float(lost.mean()), abs=1e-4)
    assert found.figures()["rms_error"] == pytest.approx(float((noise / 2).square().mean().sqrt()), rel=1e-4)
    assert not found.suffices


@pytest.mark.parametrize("form", [torch.clone, torch.logit])
def test_labels_are_counted_and_absent_ones_do_not_dilute_their_divergence(form):
    reference, other = torch.full((2, 1, 500), 0.001)
    reference[0, :3], other[0, :3] = torch.tensor([0.9, 0.8, 0.3]), torch.tensor([0.9, 0.4, 0.6])
    found = measured("multilabel", (form(reference), form(other)))
    sides = (torch.distributions.Bernoulli(side[0, :3]) for side in (reference, other))
    assert found.mean == pytest.approx(float(torch.distributions.kl_divergence(*sides).mean()), rel=1e-4)
    assert found.describe().startswith("1 of 2 labels kept, 1 new")


def head(layout, objects):
    """A raw head of 100 anchors and 3 classes, of which the first hold (centre, class, score)."""
    rows = torch.zeros(100, 7)
    rows[:, :2], rows[:, 2:4] = torch.linspace(20, 600, 100)[:, None], 10
    for anchor, (centre, kind, score) in enumerate(objects):
        rows[anchor, :2], rows[anchor, 4 + kind] = centre, score
    if layout == "yolov8":
        return rows.T[None]
    if layout == "yolov5":
        objectness = rows[:, 4:].amax(1, keepdim=True)
        classes = torch.where(objectness > 0, rows[:, 4:].sign(), 0.3)
        return torch.cat([rows[:, :4], objectness, classes], 1)[None]
    return torch.tensor([[c - 5, c - 5, c + 5, c + 5, score, kind] for c, kind, score in objects]).float()


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "final"])
def test_boxes_are_found_again_only_in_their_place_and_class(layout):
    objects = [(30.0 * index + 20, index % 3, 0.9) for index in range(10)]
    moved, renamed = (objects[0][0] + 8, 0, 0.9), (objects[1][0], 2, 0.9)
    found = measured("boxes", (head(layout, objects), head(layout, [moved, renamed, *objects[2:9]])))
    assert found.layout == layout
    assert found.describe().startswith("7 of 10 boxes found again, 2 new")
    assert found.mean == pytest.approx(1 - 2 * 7 / (10 + 9))


def test_the_smooth_loss_of_boxes_grows_with_the_square_of_a_shift():
    reference = head("yolov8", [(30.0 * index, 0, 0.5) for index in range(20)])
    losses = []
    for shift in (0.1, 0.2):
        other = reference.clone()
        other[0, 4, :20] = torch.tensor(shift).sigmoid()
        losses.append(float(metric("boxes").loss(reference, other)))
    assert losses[1] == pytest.approx(4 * losses[0], rel=1e-3)
    assert losses[0] > 0


def named(net, value, name):
    net.graph.add("Identity", [value], outputs=[name])
    return name


def metrics_of(net, *outputs, **settings):
    result = qcore.quantize(net.build(*outputs), net.samples(), "w8", **settings)
    return {row["name"]: row["metric"] for row in result.report["outputs"]}


def test_each_output_gets_its_metric_and_an_option_overrules_it():
    net = GraphBuilder()
    hidden = net.linear(net.input("batch", 64), 64)
    classes = net.op("Softmax", net.linear(hidden, 10))
    outputs = classes, named(net, hidden, "embedding"), net.op("Tanh", hidden)
    assert list(metrics_of(net, *outputs).values()) == ["logits", "embedding", "sqnr"]
    assert metrics_of(net, *outputs, judge=["emb*=none"])["embedding"] == "none"


def test_boxes_and_scores_as_separate_outputs_are_judged_together():
    net = GraphBuilder()
    anchors = net.input("batch", 40, 32)
    boxes = named(net, net.op("Sigmoid", net.linear(anchors, 4)), "boxes")
    scores = named(net, net.op("Sigmoid", net.linear(anchors, 3)), "scores")
    assert metrics_of(net, boxes, scores) == {"boxes": "boxes", "scores": "none"}


@pytest.mark.parametrize(
    ("judge", "words"),
    [
        ("nothing*=logits", "matches no output"),
        ("*=logit", "logits"),
        ("*=logits:tolerance=0", "above 0"),
        ("logits", "="),
    ],
)
def test_a_wrong_judge_is_refused_before_any_pass(judge, words):
    net = GraphBuilder()
    graph = net.build(net.linear(net.input("batch", 8), 8))
    with pytest.raises(qcore.InputError, match=words):
        qcore.start(graph, net.samples(), judge=[judge])


@pytest.mark.parametrize("pooled", [True, False])
def test_a_mobile_networks_head_is_a_classifiers(pooled):
    net = GraphBuilder()
    x = net.conv(net.input("batch", 3, 1, 1), 8)
    hidden = net.op("HardSwish", net.conv(net.op("GlobalAveragePool", x) if pooled else x, 16, 1))
    graph = net.build(net.linear(net.op("Flatten", hidden), 10))
    (output,) = qcore.quantize(graph, net.samples(2), "w8").report["outputs"]
    assert (output["metric"] == "logits") == pooled
