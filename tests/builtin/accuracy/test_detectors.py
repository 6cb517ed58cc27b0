"""Heads with keypoints, masks or angles, and samples without objects."""

import math

import pytest
import torch
from torch import tensor

import qcore
from qcore.testing import GraphBuilder, sqnr

CELLS = (torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).T + 0.5)[None]
PARTS = {
    "pose": ["keypoints", "confidences"],
    "segment": ["masks"],
    "oriented": ["angles"],
    "other": ["further_fields"],
}


def detector(task, damage=None, bias=-6.0, touchy=False):
    """A head as YOLOv8's, on 8 by 8 cells. `damage` names a part, and what becomes of its layer's weight."""
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input("batch", 8, 8, 8), 32, name="body"))
    if touchy:  # one large channel, which no head reads
        net.graph.constant(net.graph["body"], 2)[0] = 600

    def layer(part, channels, gain=1.0, offset=0.0, shape=(-1, 64)):
        weight = net.random(channels, 32, 1, 1, scale=gain / 32**0.5)
        weight = weight - weight[:, 1:].mean(1, keepdim=True)
        weight[:, 0] = 0
        weight = damage[1](weight) if damage and damage[0] == part else weight
        return net.op("Reshape", net.op("Conv", features, weight, torch.full([channels], offset)), tensor([0, *shape]))

    anchors = torch.cat([CELLS, torch.full_like(CELLS, 2)], 1)
    boxes = net.op("Mul", net.op("Add", layer("boxes", 4, 0.3), anchors), tensor(40.0))
    head = net.op("Concat", boxes, net.op("Sigmoid", layer("scores", 2, 3.0, bias)), axis=1)
    others = []
    if task == "pose":
        places = net.op("Add", layer("keypoints", 6, 0.7, shape=(3, 2, 64)), CELLS[:, None])
        sure = net.op("Sigmoid", layer("confidences", 3, 3.0, shape=(3, 1, 64)))
        extra = net.op(
            "Reshape", net.op("Concat", net.op("Mul", places, tensor(40.0)), sure, axis=2), tensor([0, 9, 64])
        )
    elif task == "oriented":  # these angles all lie in 0..1, as scores do
        extra = net.op("Mul", net.op("Sigmoid", layer("angles", 1, 6.0)), tensor(0.99))
    elif task == "segment":
        extra, others = layer("masks", 5, 2.0), [layer("prototypes", 5, shape=(5, 8, 8))]
    else:
        extra = layer("further_fields", 7)
    return net.build(net.graph.add("Concat", [head, extra], ["output0"], axis=1).outputs[0], *others)


def pictures(count=16, seed=0):
    return [{"x": torch.randn(count, 8, 8, 8, generator=torch.Generator().manual_seed(seed))}]


def judged(graph, other):
    job = qcore.start(graph, pictures())
    runs = (qcore.Executor(model).run for model in (other, graph))
    return job.evaluator.measure(*runs, job.samples).requirements["output0"]


@pytest.mark.parametrize("task", PARTS)
def test_a_head_with_further_parts_is_judged_as_a_detector(task):
    graph = detector(task)
    row = judged(graph, graph).row()
    assert row["metric"] == "boxes"
    assert row["boxes_kept"] == row["boxes_wanted"] > 10
    assert f"{row['boxes_kept']} of {row['boxes_wanted']} boxes found again" in row["text"]
    assert [row[part] for part in ["f1", "box_edges", *PARTS[task]]] == [100] * (2 + len(PARTS[task]))


@pytest.mark.parametrize(("task", "part"), [(task, part) for task, parts in PARTS.items() for part in parts])
def test_one_damaged_part_fails_by_its_name_though_every_box_is_found(task, part):
    requirement = judged(detector(task), detector(task, (part, torch.zeros_like)))
    assert requirement.row()["f1"] == 100
    assert part.replace("_", " ") in requirement.failure()


def test_scores_on_the_scale_of_pixels_fail_though_the_boxes_are_found():
    head = torch.zeros(1, 5, 40)
    head[0, :2], head[0, 2:4], head[0, 4, :10] = torch.arange(40) * 100.0, 50, 0.4
    rounded = torch.cat([head[:, :4], (head[:, 4:] / 0.6).round() * 0.6], 1)
    metric = qcore.Registry().build(qcore.MetricEntry, "boxes")
    metric.add(0, head, rounded)
    assert metric.describe() == "10 of 10 boxes found again, 0 new; F1 over all thresholds 89.6, scores 60.0"


def test_masks_are_lost_with_their_prototypes():
    assert "masks" in judged(detector("segment"), detector("segment", ("prototypes", torch.neg))).failure()


def test_the_figures_of_parts_follow_their_closed_forms():
    before = torch.zeros(1, 8, 40)
    before[0, :2], before[0, 2:4], before[0, 4, :10] = torch.arange(40) * 100.0, 50, 0.9
    before[0, 5:7], before[0, 7] = before[0, :2] + 5, 0.8
    after = before + tensor([2.0, 0, 0, 0, 0, 1, 3, -0.1])[:, None]
    pose = qcore.Registry().build(qcore.MetricEntry, "boxes")
    pose.add(0, before, after)
    figures = pose.figures()
    assert [figures[part] for part in ("f1", "box_edges", "keypoints", "confidences")] == [100, 98, 92, 80]
    assert pose.describe().endswith("keypoints 92.0, confidences 80.0")
    turned = qcore.Registry().build(qcore.MetricEntry, "boxes:extra=1")
    turned.add(
        0, before[:, [0, 1, 2, 3, 4, 7]], before[:, [0, 1, 2, 3, 4, 7]] + tensor([0] * 5 + [math.pi / 40])[:, None]
    )
    assert turned.figures()["angles"] == pytest.approx(90)


def test_anchors_in_another_order_are_the_same_detections():
    head = qcore.Executor(detector("pose")).run(pictures(1)[0])["output0"]
    metric = qcore.Registry().build(qcore.MetricEntry, "boxes")
    metric.add(0, head, head.flip(2))
    assert metric.figures()["boxes_kept"] > 0
    assert metric.mean == 0


def test_rows_after_suppression_may_have_keypoints():
    corners = torch.arange(10.0)[:, None] * 100 + tensor([0, 0, 50, 50])
    rows = torch.cat([corners, torch.linspace(0.9, 0.5, 10)[:, None], torch.zeros(10, 1), corners], 1)[None]
    metric = qcore.Registry().build(qcore.MetricEntry, "boxes")
    metric.add(0, rows, rows[:, 1:] + tensor([0] * 6 + [5] * 4))
    assert metric.describe().startswith("9 of 10 boxes found again")
    assert metric.figures()["keypoints"] == pytest.approx(80)


@pytest.mark.parametrize(
    ("task", "part", "change"),
    [
        ("pose", "scores", torch.zeros_like),
        ("pose", "scores", torch.neg),
        ("segment", "scores", lambda weight: weight.flip(0)),
        ("pose", "keypoints", lambda weight: weight.flip(0)),
        ("pose", "confidences", torch.zeros_like),
        ("segment", "masks", lambda weight: weight.roll(1, 0)),
        ("oriented", "angles", torch.neg),
        ("oriented", "boxes", torch.neg),
    ],
)
def test_verify_fails_a_damaged_detector(task, part, change, tmp_path):
    qcore.quantize(detector(task, (part, change)), recipe="float").export(tmp_path / "bad.onnx")
    assert qcore.verify(detector(task), tmp_path / "bad.onnx", pictures())["failures"]


@pytest.mark.parametrize("task", PARTS)
def test_verify_passes_a_detector_with_8_bit_weights(task, tmp_path):
    qcore.quantize(detector(task), recipe="w8").export(tmp_path / "good.onnx")
    assert not qcore.verify(detector(task), tmp_path / "good.onnx", pictures())["failures"]


def test_a_pose_head_behind_one_large_channel_keeps_its_scores():
    graph, fresh = detector("pose", touchy=True), pictures(seed=1)[0]
    expected = qcore.Executor(graph).run(fresh)["output0"][:, 4:6]

    def mean_error(**settings):
        found = qcore.quantize(graph, pictures(32), "int8", "qnn", **settings).run(fresh)["output0"][:, 4:6]
        return (found - expected)[expected > 0.25].abs().mean()

    assert mean_error() < 0.03 < 0.1 < mean_error(passes=[("step-back", None)])


def test_without_objects_the_scores_are_judged_and_the_summary_asks_for_photos():
    net = GraphBuilder()
    anchors = net.input("batch", 64, 32)
    boxes = net.op("Add", net.linear(anchors, 4), torch.cat([CELLS, CELLS + 1], 1).mT * 40)
    scores = net.op("Sigmoid", net.op("Sub", net.linear(anchors, 3), tensor(14.0)))
    outputs = [
        net.graph.add("Identity", [value], [name]).outputs[0] for value, name in [(boxes, "boxes"), (scores, "s")]
    ]
    graph, feeds = net.build(*outputs), net.samples()
    assert "give photos with objects" in str(qcore.quantize(graph, feeds))
    job, run = qcore.start(graph, feeds), qcore.Executor(graph).run
    halved = job.evaluator.measure(lambda feed: run(feed) | {"s": run(feed)["s"] / 2}, run, job.samples)
    assert '"s"' in "".join(halved.failures())


def grid_detector(gain=1.0):
    """A head as FastestDet's: each cell has an objectness, four raw offsets, and the classes."""
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input("batch", 8, 8, 8), 32))
    objectness = net.op("Sigmoid", net.conv(features, 1, 1))
    offsets = net.op("Conv", features, net.random(4, 32, 1, 1, scale=0.2 * gain))
    classes = net.op("Softmax", net.conv(features, 20, 1), axis=1)
    return net.build(net.graph.add("Concat", [objectness, offsets, classes], ["output0"], axis=1).outputs[0])


def test_wrong_offsets_on_a_grid_fail_though_every_cell_is_found():
    requirement = judged(grid_detector(), grid_detector(gain=0.5))
    assert requirement.row()["f1"] == 100
    assert "box offsets" in requirement.failure()


def test_ranges_by_effect_leave_room_for_the_offsets_on_a_grid():
    graph, (unseen,) = grid_detector(), pictures(seed=1)
    passes = {"ranges-by-effect": {}, "step-back": None}
    result = qcore.quantize(graph, pictures(32), backend="onnxruntime:integer_io=true", passes=passes)
    expected, found = (run(unseen)["output0"][:, 1:5] for run in (qcore.Executor(graph).run, result.run))
    assert sqnr(expected, found) > 20


def test_verify_fails_boxes_that_no_longer_follow_the_image(tmp_path):
    qcore.quantize(detector("pose", ("boxes", torch.zeros_like)), recipe="float").export(tmp_path / "fixed.onnx")
    (row,) = qcore.verify(detector("pose"), tmp_path / "fixed.onnx", pictures())["outputs"]
    assert row["box_edges"] < 20
