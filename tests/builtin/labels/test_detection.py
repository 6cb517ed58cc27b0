"""mAP from YOLO's label files, against closed forms."""

import numpy as np
import pytest
import torch
from PIL import Image

import qcore
from qcore.accuracy.metrics.detections import Candidates
from qcore.builtin.labels.precision import match, mean_average_precision
from qcore.builtin.labels.yolo import Box, pair_files, read_boxes
from qcore.builtin.readers.frames import frame_of
from qcore.builtin.readers.resizing import resized_pixels
from qcore.cli import main
from qcore.graph.writing import set_property, write_onnx
from qcore.testing import GraphBuilder

SIDE = 64


def candidates(*rows):
    """Each row is four corners, a score and a class."""
    table = torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)
    return Candidates(table[:, :4], table[:, 4], table[:, 5])


def test_average_precision_is_cocos():
    objects = candidates([0, 0, 10, 10, 1, 0], [20, 0, 30, 10, 1, 0], [0, 20, 10, 30, 1, 1])
    found = candidates(
        [0, 0, 10, 10, 0.9, 0],
        [0, 0, 10, 9, 0.8, 0],  # the same object again
        [20, 0, 30, 7.2, 0.7, 0],  # an IoU of 0.72
        [0, 20, 10, 30, 0.6, 2],  # of a class that has no objects, while class 1 is never found
    )
    both, first = (51 + 50 * 2 / 3) / 101, 51 / 101
    assert mean_average_precision(match(found, objects)).tolist() == pytest.approx([both / 2] * 5 + [first / 2] * 5)
    assert not mean_average_precision(match(candidates(), objects)).any()
    assert not mean_average_precision(match(found, candidates())).any()


@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
@pytest.mark.parametrize("photo", [(200, 120), (90, 150)])
@pytest.mark.parametrize("size", [(48, 64), (None, 64)])
def test_a_frame_says_where_the_pixels_went(resize, photo, size):
    width, height = photo
    image = Image.new("L", photo)
    image.paste(255, (width * 3 // 10, height * 4 // 10, width * 6 // 10, height * 6 // 10))
    rows, columns, _ = (resized_pixels(image, 1, size, resize) > 127).nonzero()
    left, top, across, down, _ = frame_of(photo, size, resize)
    expected = [left + 0.3 * across, top + 0.4 * down, left + 0.6 * across, top + 0.6 * down]
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(expected, abs=0.6)


def detector(path, *boxes, unit=1, **properties):
    """A YOLOv8 head of two classes that always gives these boxes: a centre, two sides, a score and a class."""
    head = torch.zeros(1, 6, 40)
    head[:, :4] = SIDE / 2
    for anchor, (*place, score, number) in enumerate(boxes):
        head[0, :4, anchor], head[0, 4 + number, anchor] = torch.tensor(place), score
    net = GraphBuilder()
    zero = net.op("Mul", net.op("ReduceMean", net.input(1, 3, SIDE, SIDE), keepdims=0), torch.tensor(0.0))
    parts = net.op("Add", zero, head[:, :4] / unit), net.op("Add", zero, head[:, 4:].clone())
    graph = net.build(net.op("Concat", *parts, axis=1))
    for key, value in properties.items():
        set_property(graph, key, value)
    write_onnx(graph, path)
    return path


def write(root, files):
    """A photo is twice as wide as it is high."""
    for number, (name, text) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.fromarray(np.full((100, 200, 3), number, np.uint8)).save(root / name)
        else:
            (root / name).write_bytes(text.encode())


def scored(model, file, root, resize="stretch"):
    images = qcore.ImageOptions(resize=resize)
    return qcore.verify(model, file, root / "images", labels=root / "labels", images=images)["labels"]


@pytest.mark.parametrize("unit", [1, SIDE], ids=["pixels", "shares"])
@pytest.mark.parametrize(
    ("resize", "box"), [("stretch", (24, 16, 8, 16)), ("letterbox", (24, 24, 8, 8)), ("crop", (16, 16, 16, 16))]
)
def test_boxes_are_compared_where_resizing_put_them(tmp_path, resize, box, unit):
    write(tmp_path, {"images/a.png": "", "labels/a.txt": "1 0.375 0.25 0.125 0.25\n"})
    x, y, width, height = box
    model = detector(tmp_path / "float.onnx", (*box, 0.9, 1), unit=unit)
    narrower = detector(tmp_path / "file.onnx", (x, y, width * 0.72, height, 0.9, 1), unit=unit)
    text = scored(model, narrower, tmp_path, resize)["text"]
    assert text == "mAP50 100.0 -> 100.0, mAP50-95 100.0 -> 50.0 (1 -> 1 of 1 objects found in 1 photo)"


def test_photos_with_an_empty_or_no_label_file_are_background(tmp_path):
    photos = dict.fromkeys(["images/a.png", "images/b.png", "images/c.png", "images/d.png"], "")
    write(tmp_path, photos | {"labels/a.txt": "", "labels/b.txt": "\n", "labels/d.txt": "0 0.5 0.5 0.25 0.25"})
    model = detector(tmp_path / "float.onnx", (32, 32, 16, 16, 0.9, 0))
    report = scored(model, model, tmp_path)
    assert report["float"] == {"map50": 25, "map50_95": 25, "found": 1, "false": 3}
    assert "1 of 4 photos have no label file" in report["text"]


def test_objects_that_are_cropped_away_are_counted_aloud(tmp_path):
    write(tmp_path, {"images/a.png": "", "labels/a.txt": "0 0.5 0.5 0.125 0.25\n0 0.1 0.5 0.1 0.1\n"})
    model = detector(tmp_path / "float.onnx", (32, 32, 16, 16, 0.9, 0))
    report = scored(model, model, tmp_path, "crop")
    assert (report["objects"], report["float"]["map50"]) == (1, 100)
    assert "the input leaves out 1 of the objects" in report["text"]


@pytest.mark.parametrize("listed", ["labels/classes.txt", "classes.txt"])
def test_classes_follow_their_names_and_must_be_the_models(tmp_path, listed):
    model = detector(tmp_path / "float.onnx", (32, 32, 16, 16, 0.9, 0), names="{0: 'cat', 1: 'dog'}")
    write(tmp_path, {"images/a.png": "", "labels/a.txt": "2 0.5 0.5 0.25 0.25"})
    with pytest.raises(qcore.InputError, match="has class 2, but the model's classes are 0 to 1"):
        qcore.start(model, tmp_path / "images", labels=tmp_path / "labels")
    write(tmp_path, {listed: "dog\nbird\ncat\n"})
    assert scored(model, model, tmp_path)["float"]["map50"] == 100


def test_a_data_sets_file_gives_samples_and_labels(tmp_path, capsys):
    model = detector(tmp_path / "float.onnx", (24, 24, 8, 8, 0.9, 0), author="Ultralytics", names="['cat', 'no']")
    dataset = "train: images/train\nval: images/val\nnames:\n  0: no\n  1: cat\n"
    write(tmp_path, {"images/train/a.png": "", "images/val/b.png": "", "data.yaml": dataset})
    command = ["verify", str(model), str(model), "--data", str(tmp_path / "data.yaml")]
    assert main(command) == 0
    assert "Warning: mAP was not measured: no photo of" in capsys.readouterr().out
    with pytest.raises(qcore.InputError, match="has a label file"):
        qcore.start(model, tmp_path / "images/train", labels=tmp_path / "data.yaml")
    write(tmp_path, {"labels/val/b.txt": "1 0.375 0.25 0.125 0.25"})  # the model's box, once it is letterboxed
    assert main(command) == 0
    assert "mAP50-95 100.0 -> 100.0 (1 -> 1 of 1 objects found in 1 photo)" in capsys.readouterr().out


def test_labels_that_the_float_model_never_finds_are_a_warning(tmp_path):
    write(tmp_path, {"images/a.png": "", "labels/a.txt": "1 0.5 0.5 0.25 0.25"})
    model = detector(tmp_path / "float.onnx", (32, 32, 16, 16, 0.9, 0))
    assert "finds hardly any" in scored(model, model, tmp_path)["warnings"][0]


SPLITS = ["images/train/1.png", "images/val/1.png", "labels/train/1.txt", "labels/val/1.txt"]
VAL = {"images/val/1.png": "labels/val/1.txt"}


@pytest.mark.parametrize(
    ("files", "data", "labels", "expected"),
    [
        (SPLITS, "images/val", "labels/val", VAL),
        (SPLITS, "images/train", "labels/val", VAL),
        (SPLITS, "images/val", "labels", VAL),
        (SPLITS, "images/val", "images/val", VAL),
        (SPLITS, "images/val", ".", VAL),
        (["val/images/1.png", "val/labels/1.txt"], "val", "val", {"val/images/1.png": "val/labels/1.txt"}),
        (["Images/1.png", "Labels/1.txt"], "Images", "Images", {"Images/1.png": "Labels/1.txt"}),
        (["p/e\u0301.png", "t/É.TXT", "t/Classes.txt"], "p", "t", {"p/e\u0301.png": "t/É.TXT"}),
        (["p/a.png", "p/B.png", "t/a.txt", "t/b.txt"], "p", "t", {"p/a.png": "t/a.txt", "p/B.png": "t/b.txt"}),
        (["p/a.b.png", "p/a.b.txt", "p/classes.txt"], "p", "p", {"p/a.b.png": "p/a.b.txt"}),
        (["p/day/a.png", "p/day/b.png", "t/a.txt"], "p", "t", {"p/day/a.png": "t/a.txt", "p/day/b.png": None}),
    ],
)
def test_photos_are_paired_with_their_label_files(tmp_path, files, data, labels, expected):
    write(tmp_path, dict.fromkeys(files, ""))
    paired = pair_files(tmp_path / labels, tmp_path / data).files
    assert paired == {tmp_path / photo: file and tmp_path / file for photo, file in expected.items()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["p/day/a.png", "p/night/a.png", "t/a.txt"], "have one name"),
        (["p/a.png", "t/b.txt"], r'no photo .* such as "a\.txt"'),
        (["p/a.png", "t/a.xml"], "has no label files"),
    ],
)
def test_photos_that_cannot_be_paired_are_refused(tmp_path, files, message):
    write(tmp_path, dict.fromkeys(files, ""))
    with pytest.raises(qcore.InputError, match=message):
        pair_files(tmp_path / "t", tmp_path / "p")


def boxes_in(text, folder, has_keypoints=False):
    write(folder, {"a.txt": text})
    return read_boxes({folder: folder / "a.txt"}, has_keypoints=has_keypoints)[folder]


@pytest.mark.parametrize(
    ("text", "has_keypoints"),
    [
        ("\ufeff3 0.5 0.25 0.5 0.25\r\n\r\n", False),
        ("3.0\t.5\t2.5e-1\t0.5\t0.25\n3 0.5 0.25 0.5 0.25", False),
        ("3 0.5 0.25 0.5 0.25 0.91", False),
        ("3 0.25 0.125 0.75 0.25 0.5 0.375", False),
        ("3 0.5 0.25 0.5 0.25 0.3 0.2 2 0 0 0", False),
        ("3 0.5 0.25 0.5 0.25 0.3 0.2 0.6 0.3", True),
    ],
    ids=["windows", "twice", "score", "polygon", "pose", "pose without visibility"],
)
def test_each_form_of_row_gives_its_box(tmp_path, text, has_keypoints):
    assert boxes_in(text, tmp_path, has_keypoints) == [Box(3, 0.25, 0.125, 0.75, 0.375)]


@pytest.mark.parametrize(
    "row",
    ["cat 0.5 0.5 0.1 0.1", "0 0,5 0,5 0,1 0,1", "0 0.5 0.5 0.1", "0 120 80 30 30", "-1 .5 .5 .1 .1", "0 nan 0 0 0"],
)
def test_a_wrong_row_is_named(tmp_path, row):
    with pytest.raises(qcore.InputError, match=r'line 2 of ".*a\.txt"'):
        boxes_in(f"0 0.5 0.5 0.1 0.1\n{row}\n", tmp_path)
