"""Top-1 from a folder for each class. A photo here is black but for one pixel, and the model names that pixel."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import qcore
from qcore.cli import main
from qcore.graph.writing import set_property, write_onnx
from qcore.testing import GraphBuilder

PIXELS = 12


def classifier(path, answers, count=None, batch="batch", **properties):
    """It gives class `answers[i]` to a photo whose pixel i is lit."""
    net = GraphBuilder()
    weight = torch.zeros(PIXELS, count or len(answers))
    weight[range(len(answers)), list(answers)] = 1
    pixels = net.op("Flatten", net.input(batch, 1, 3, 4))
    graph = net.build(net.op("MatMul", pixels, weight, name="scores"))
    for key, value in properties.items():
        set_property(graph, key, value)
    write_onnx(graph, path)
    return path


def tree(root, lit):
    """For each folder, a photo for each of its pixels. No two are alike."""
    noise = np.random.default_rng(len(str(root.name)))
    for folder, pixels in lit.items():
        (root / folder).mkdir(parents=True)
        for number, pixel in enumerate(pixels):
            photo = noise.integers(0, 40, PIXELS, dtype=np.uint8)
            photo[pixel] = 255
            Image.fromarray(photo.reshape(3, 4)).save(root / folder / f"{number}.png")
    return root


def scored(model, photos, file=None, **settings):
    return qcore.verify(model, file or model, photos, labels=photos, **settings)["labels"]


@pytest.mark.parametrize("batch", ["batch", 1, 3])
def test_top1_counts_what_each_model_gets_right(tmp_path, batch):
    photos = tree(tmp_path / "photos", {"ant": [0] * 40 + [1] * 2, "bee": [1] * 30, "cow": [2] * 5})
    model = classifier(tmp_path / "float.onnx", [0, 1, 2], batch=batch)
    worse = classifier(tmp_path / "worse.onnx", [0, 0, 2], 3, batch=batch)
    report = scored(model, photos, worse)
    assert (report["float"], report["quantized"]) == ({"top1": 97.4, "right": 75}, {"top1": 61.04, "right": 47})
    assert (report["photos"], report["lost"], report["gained"], report["warnings"]) == (77, 30, 2, [])
    assert report["text"] == "top-1 97.4 -> 61.0 (75 -> 47 of 77 photos); classes are in alphabetical order"


@pytest.mark.parametrize(
    ("folders", "count", "properties", "note"),
    [
        ({"7": 7, "2": 2}, 12, {}, ""),
        ({"1": 0, "2": 1, "3": 2}, 3, {}, "folder 1 is taken"),
        ({"0": 1, "5": 6}, 12, {}, "folder 0 is taken"),
        ({name: number for number, name in enumerate(sorted(map(str, range(12))))}, 12, {}, "alphabetical"),
        ({f"kind{number}": number for number in range(12)}, 12, {}, "natural"),
        ({"Sea_Lion": 2, "ant": 1}, 3, {"names": "{0: 'zebra', 1: 'ant', 2: 'sea lion'}"}, ""),
        ({"tench": 1}, 2, {"id2label": '{"1": "tench, Tinca tinca", "0": "shark"}'}, ""),
    ],
)
def test_folders_are_given_their_classes(tmp_path, folders, count, properties, note):
    photos = tree(tmp_path / "photos", {folder: [number] * 6 for folder, number in folders.items()})
    report = scored(classifier(tmp_path / "float.onnx", range(count), **properties), photos)
    assert (report["float"]["top1"], report["warnings"]) == (100, [])
    assert note in report["text"] if note else ";" not in report["text"]


def test_a_subset_needs_the_names_of_all_classes(tmp_path):
    model = classifier(tmp_path / "float.onnx", range(3))
    photos = tree(tmp_path / "photos", {"n01440764": [2, 2], "n02102040-springer": [0, 1]})
    with pytest.raises(qcore.InputError, match=r"3 classes the 2 folders .* cannot be told.*classes\.txt"):
        qcore.start(model, photos, labels=photos)

    listed = photos / "classes.txt"
    listed.write_text("n02102040 English springer\nn01440764 tench\n")
    with pytest.raises(qcore.InputError, match="lists 2 classes, but the model has 3"):
        qcore.start(model, photos, labels=photos)
    listed.write_bytes("\ufeffn02102040 English springer\r\nn01443537 goldfish\r\nn01440764 tench, Tinca\r\n".encode())
    assert scored(model, photos)["float"]["right"] == 3


def test_names_come_from_the_config_beside_the_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "dog", "1": "cat"}}))
    photos = tree(tmp_path / "photos", {"cat": [1], "dog": [0, 0]})
    assert scored(classifier(tmp_path / "float.onnx", range(2)), photos)["float"]["right"] == 3


def test_one_score_tells_two_classes_apart(tmp_path):
    net = GraphBuilder()
    weight = torch.tensor([-1.0, 1.0] + [0.0] * (PIXELS - 2))[:, None]
    score = net.op("Sigmoid", net.op("MatMul", net.op("Flatten", net.input("batch", 1, 3, 4)), weight))
    write_onnx(net.build(score), model := tmp_path / "float.onnx")
    assert scored(model, tree(tmp_path / "photos", {"bad": [0, 0, 0, 1], "good": [1, 1]}))["float"]["right"] == 5


def test_an_order_that_the_float_model_contradicts_is_a_warning(tmp_path):
    photos = tree(tmp_path / "photos", {"ant": [0] * 30, "bee": [2] * 12, "cow": [1] * 11})
    model = classifier(tmp_path / "float.onnx", range(3))
    warnings = qcore.verify(model, model, photos, labels=photos)["warnings"]
    assert any('takes "bee" for class 2 more often than for 1' in warning for warning in warnings)


def test_an_unreadable_photo_shifts_no_label(tmp_path):
    photos = tree(tmp_path / "photos", {"ant": [0] * 3, "bee": [1] * 3})
    (photos / "ant" / "1.png").write_bytes(b"not a photo")
    report = scored(classifier(tmp_path / "float.onnx", range(2)), photos)
    assert (report["photos"], report["float"]["right"]) == (5, 5)
    assert "1 of the labelled photos cannot be read" in report["warnings"][0]


@pytest.mark.parametrize(
    ("lit", "message"),
    [
        ({"train/ant": [0], "val/ant": [0]}, "parts of a data set"),
        ({".": [0]}, "lies in no class's folder"),
        ({"cat": [0], "dgo": [1]}, '"dgo" names no one class'),
    ],
)
def test_a_tree_that_cannot_be_read_is_refused_at_the_start(tmp_path, lit, message):
    model = classifier(tmp_path / "float.onnx", range(2), names="['dog', 'cat']")
    photos = tree(tmp_path / "photos", lit)
    with pytest.raises(qcore.InputError, match=message):
        qcore.start(model, photos, labels=photos)


def test_arrays_do_not_say_how_a_photo_is_preprocessed(tmp_path):
    model, photos = classifier(tmp_path / "float.onnx", range(2)), tree(tmp_path / "photos", {"0": [0], "1": [1]})
    with pytest.raises(qcore.InputError, match="needs a folder of photos as --data"):
        qcore.start(model, torch.rand(8, 1, 3, 4), labels=photos)


def test_verify_prints_the_figure_of_another_folder_with_the_same_preprocessing(tmp_path, capsys):
    net = GraphBuilder()
    pixels = net.op("Abs", net.op("Flatten", net.input("batch", 1, 3, 4)))  # with a mean of 1 the dark pixel wins
    write_onnx(net.build(net.op("MatMul", pixels, torch.eye(PIXELS, 2))), model := tmp_path / "float.onnx")
    data, photos = tree(tmp_path / "data", {".": [3] * 4}), tree(tmp_path / "photos", {"0": [1] * 3, "1": [0, 1]})
    assert main(["verify", *map(str, [model, model, "--data", data, "--labels", photos, "--mean", 1])]) == 0
    assert "Labels: top-1 80.0 -> 80.0 (4 -> 4 of 5 photos)\n" in capsys.readouterr().out


def test_quantize_tells_untouched_photos_by_their_pixels(tmp_path):
    photos = tree(tmp_path / "photos", {"0": [0] * 30 + [1] * 10, "1": [1] * 40})
    shutil.copytree(photos / "0", tmp_path / "copies")
    result = qcore.quantize(classifier(tmp_path / "float.onnx", range(2)), tmp_path / "copies", labels=photos)
    simulated, report = result.report["labels"], result.export(tmp_path / "int8.onnx").report
    labels, count = report["labels"], 40 + report["measured_samples"]
    assert (labels["photos"], labels["quantized"]["right"], labels["untouched"]["photos"]) == (80, 70, count)
    assert f"of {count} untouched photos); with those that the run has used, top-1 87.5 -> 87.5" in labels["text"]
    assert simulated == labels


@pytest.mark.parametrize("command", [["quantize"], ["search", "--min-sqnr", "10"]], ids=["quantize", "search"])
def test_the_summary_has_a_line_on_the_labels(tmp_path, capsys, command):
    if command[0] == "search":
        pytest.importorskip("qcore_search")
    model = classifier(tmp_path / "float.onnx", range(2))
    data, photos = tree(tmp_path / "data", {".": [0, 1] * 24}), tree(tmp_path / "photos", {"0": [0, 0, 1], "1": [1]})
    assert main([*command, *map(str, [model, "--data", data, "--labels", photos, "-o", tmp_path / "int8.onnx"])]) == 0
    assert "Labels: top-1 75.0 -> 75.0 (3 -> 3 of 4 untouched photos)\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "größe\ncafé\n"),
        ("Classes.TXT", "Größe\ncafé\n"),
        ("classes.txt", "0 größe\n1 café\n"),
        ("classes.txt", "1: größe\n2: café\n"),
    ],
)
def test_folders_from_a_mac_are_found_in_any_usual_list(tmp_path, name, text):
    photos = tree(tmp_path / "photos", {"gro\u0308ße": [0, 0], "cafe\u0301": [1]})
    (photos / name).write_bytes(text.encode())
    assert scored(classifier(tmp_path / "float.onnx", range(2)), photos)["float"]["right"] == 3


@pytest.mark.parametrize("count", [2, 3])
def test_an_empty_folder_is_a_class_if_the_model_has_one_more(tmp_path, count):
    photos = tree(tmp_path / "photos", {"ant": [0], "bee": [], "cow": [count - 1] * 2, ".cache": []})
    assert scored(classifier(tmp_path / "float.onnx", range(count)), photos)["float"]["right"] == 3


def test_two_orders_are_told_apart_by_the_folders_in_which_they_differ(tmp_path):
    photos = tree(tmp_path / "photos", {"Ant": [0] * 20, "bee": [1] * 6, "Cow": [2] * 6, "doe": [3] * 20})
    assert scored(classifier(tmp_path / "float.onnx", range(4)), photos)["float"]["top1"] == 100
