"""Files for Ultralytics' loader, which reads a zip behind the flatbuffer and multiplies boxes by the image's sides."""

import json
import zipfile

import pytest
import torch

import qcore
from qcore.graph.writing import set_property
from qcore.testing import GraphBuilder

HEIGHT, WIDTH = 8, 16
NAMES = "{0: 'cat', 1: 'señor'}"


def detector(rows, *, transposed=False, **metadata):
    net = GraphBuilder()
    head = net.op("Reshape", net.conv(net.input("batch", 3, "height", "width"), rows), torch.tensor([0, rows, -1]))
    graph = net.build(net.op("Transpose", head, perm=[0, 2, 1]) if transposed else head)
    usual = {"author": "Ultralytics", "task": "detect", "imgsz": f"[{HEIGHT}, {WIDTH}]", "names": NAMES}
    for key, value in (usual | metadata).items():
        set_property(graph, key, value)
    return graph, {"x": net.random(1, 3, HEIGHT, WIDTH)}


BOX, POINT = [WIDTH, HEIGHT] * 2, [WIDTH, HEIGHT, 1]


@pytest.mark.parametrize(
    ("metadata", "options", "factors"),
    [
        ({}, "", [*BOX, 1, 1]),
        ({}, "channels_last=false", [*BOX, 1, 1]),
        ({"task": "pose", "kpt_shape": "[2, 3]"}, "", [*BOX, 1, 1, *POINT, *POINT]),
        ({"end2end": "True"}, "", [*BOX, 1, 1]),
        ({"end2end": "True"}, "channels_last=false", [1] * 6),
        ({}, "ultralytics=false", [1] * 6),
        ({"author": "another"}, "", [1] * 6),
    ],
)
def test_pixels_are_given_as_shares_of_the_sides(write, metadata, options, factors):
    is_suppressed = "end2end" in metadata
    graph, feed = detector(len(factors), transposed=is_suppressed, **metadata)
    written = write(graph, [feed], "float", options)
    ((name, expected),) = qcore.Executor(graph).run(feed).items()
    factors = torch.tensor(factors) if is_suppressed else torch.tensor(factors)[:, None]
    assert torch.allclose(written.run(feed)[name] * factors, expected, atol=1e-4)
    assert qcore.verify(graph, written.path, [feed])["outputs"][0]["sqnr_db"] > 100


def test_the_file_has_the_metadata_with_its_own_size(write):
    graph, _ = detector(6, args="{'dynamic': True}")
    for images, size in ((None, "[8, 16]"), (qcore.ImageOptions(input_shape=(4, 6)), "[4, 6]")):
        with zipfile.ZipFile(write(graph, None, "dynamic", images=images).path) as archive:
            metadata = json.loads(archive.read("metadata.json"))
        assert (metadata["names"], metadata["imgsz"], metadata["batch"]) == (NAMES, size, "1")
        assert "'dynamic': False" in metadata["args"]


def test_integer_outputs_stay_in_pixels_and_do_not_pass_for_theirs(write):
    graph, feed = detector(6)
    written = write(graph, [feed], options="integer_io=true")
    assert not zipfile.is_zipfile(written.path)
    assert any("stay in pixels" in note for note in written.notes)
    assert written.agreement(qcore.Executor(graph).run, [feed]) > 30
