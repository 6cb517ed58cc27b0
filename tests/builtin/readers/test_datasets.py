"""A data set's YAML file, and the defaults of a model from Ultralytics."""

from pathlib import Path

import pytest
import torch
from PIL import Image

import qcore
from qcore.graph.writing import set_property
from qcore.testing import GraphBuilder


def network(*shape, **metadata):
    net = GraphBuilder()
    graph = net.build(net.op("Relu", net.input(*shape)))
    for key, value in metadata.items():
        set_property(graph, key, value)
    return graph


def shades(samples):
    return sorted(round(255 * float(image.mean())) for feed in samples for image in feed["x"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The photos of train have the shades 10 and 20, and that of val 30."""
    monkeypatch.chdir(tmp_path)
    for name, shade in {"train/a.png": 10, "train/b é.png": 20, "val/c.png": 30}.items():
        path = Path("datasets/pets/images", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 4), (shade,) * 3).save(path)
    Path("datasets/pets/train.txt").write_bytes("\ufeff./images/train/a.png\r\n\r\nimages\\train\\b é.png\r\n".encode())
    return Path("datasets/pets")


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("datasets/pets/data.yaml", "train: images/train\nval: images/val", [10, 20]),
        ("datasets/pets/DATA.YML", "\ufefftrain: images\\train  # from Windows\r\nval:\r\n", [10, 20]),
        ("datasets/pets/data.yaml", "train: ../images/train\nval: ../images/val", [10, 20]),
        ("datasets/pets/data.yaml", "path: /content/pets\ntrain: train.txt", [10, 20]),
        ("datasets/pets/data.yaml", "train: [images/train, images/val]", [10, 20, 30]),
        ("datasets/pets/data.yaml", "train: images/absent\nval: images/val\ndownload: print(1)", [30]),
        ("pets.yaml", "path: pets\ntrain: images/train", [10, 20]),
    ],
)
def test_the_photos_are_found_as_people_describe_them(folder, file, text, expected):
    Path(file).write_bytes(text.encode())
    samples = qcore.read_samples(file, network("n", 3, 4, 8))
    assert shades(samples) == expected
    assert Path(file) in samples.sources


def test_a_split_can_be_chosen_and_a_large_one_is_thinned(folder, monkeypatch):
    (folder / "data.yaml").write_text("train: images/train\nval: images/val")
    assert shades(qcore.read_samples(folder / "data.yaml", network("n", 3, 4, 8), reader="dataset:split=val")) == [30]
    monkeypatch.setattr("qcore.builtin.readers.datasets._PHOTOS", 1)
    assert qcore.read_samples(folder / "data.yaml", network("n", 3, 4, 8)).size == 1
    assert qcore.read_samples(folder / "data.yaml", network("n", 3, 4, 8), limit=2).size == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describes no data set"),
        ("lr0: 0.01\nepochs: 3", "describes no data set"),
        ("train: images\n\tval: x", "not valid YAML in line 2"),
        ("train: images/absent", 'absent", which does not exist; set its "path"'),
        ("train: data.yaml", 'line 1 of ".*data.yaml" names'),
        ("train:\ntest: images/val", 'has no "train" photos'),
    ],
)
def test_what_is_wrong_with_the_file_is_named(folder, text, message):
    (folder / "data.yaml").write_text(text)
    with pytest.raises(qcore.InputError, match=message):
        qcore.read_samples(folder / "data.yaml", network("n", 3, 4, 8))


@pytest.mark.parametrize(
    ("metadata", "options", "shape", "is_padded"),
    [
        ({"task": "detect"}, {}, (16, 16), True),
        ({"task": "detect"}, {"resize": "crop", "input_shape": (6, 6)}, (6, 6), False),
        ({"task": "classify"}, {}, (16, 16), False),
        ({"task": "detect", "head": "RTDETRDecoder"}, {}, (16, 16), False),
        ({"task": "detect", "author": "another"}, {}, (4, 8), False),
        ({"task": "detect", "imgsz": "[16, "}, {}, (4, 8), False),
    ],
)
def test_a_model_from_ultralytics_brings_its_size_and_letterbox(folder, metadata, options, shape, is_padded):
    graph = network("n", 3, "h", "w", **{"author": "Ultralytics", "imgsz": "[16, 16]"} | metadata)
    (feed,) = qcore.read_samples(folder / "images/val", graph, images=qcore.ImageOptions(**options))
    assert feed["x"].shape[2:] == shape
    assert torch.allclose(255 * feed["x"][0, :, 0], torch.tensor(114.0 if is_padded else 30.0))
