import pytest
import torch

import qcore
import qcore_raw
from qcore.testing import GraphBuilder

REGISTRY = qcore.Registry([qcore_raw], discover=False)
X = torch.arange(10 * 3 * 4 * 4.0).reshape(10, 3, 4, 4)


@pytest.fixture
def graph():
    net = GraphBuilder()
    return net.build(net.conv(net.input("batch", 3, 4, 4), 8))


@pytest.mark.parametrize(("dtype", "reader"), [("float32", None), ("float16", "raw:dtype=float16")])
def test_a_folder_of_dumps_gives_its_samples_in_order(graph, tmp_path, dtype, reader):
    for index, part in enumerate(X.split(3)):
        part.numpy().astype(dtype).tofile(tmp_path / f"{index}.raw")
    samples = qcore.read_samples(tmp_path, graph, reader=reader, registry=REGISTRY)
    assert torch.cat([feed["x"] for feed in samples]).equal(X)
    assert samples.notes[0] == f"raw dumps: {dtype}, [3, 4, 4] each"


def test_a_dump_quantizes_as_its_values_do(graph, tmp_path):
    X.numpy().tofile(tmp_path / "all.raw")
    from_dump = qcore.quantize(graph, tmp_path / "all.raw", registry=REGISTRY)
    assert from_dump.report["outputs"] == qcore.quantize(graph, X).report["outputs"]


def test_a_dump_that_is_cut_short_is_named(graph, tmp_path):
    X.flatten()[:-1].numpy().tofile(tmp_path / "cut.raw")
    with pytest.raises(qcore.InputError, match=r'cut\.raw" does not hold whole samples'):
        qcore.read_samples(tmp_path, graph, registry=REGISTRY)
