import pytest

import qcore
import qcore_bundle
from qcore.testing import GraphBuilder, check_backend, sqnr

REGISTRY = qcore.Registry([qcore_bundle], discover=False)


@pytest.fixture
def model():
    net = GraphBuilder()
    return net.build(net.linear(net.op("Relu", net.linear(net.input("batch", 128), 128)), 64)), net.samples(4)


def test_it_keeps_the_contract_with_nothing_left_unchecked():
    assert check_backend("bundle", REGISTRY) == []


def test_verify_runs_the_file_and_finds_what_was_simulated(model, tmp_path):
    graph, feeds = model
    result = qcore.quantize(graph, feeds, backend="bundle", registry=REGISTRY)
    result.export(path := tmp_path / "model.bundle")
    report = qcore.verify(graph, path, feeds, registry=REGISTRY)
    assert (report["passed"], report["runtime"]) == (True, "the bundle's loader")
    (name,) = graph.outputs
    simulated = sqnr(*([run(feed)[name] for feed in feeds] for run in (qcore.Executor(graph).run, result.run)))
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(simulated, abs=0.05)
    assert report["bytes_after"] < report["bytes_before"] / 3


def test_a_file_that_is_cut_short_is_named(model, tmp_path):
    graph, feeds = model
    qcore.quantize(graph, backend="bundle", registry=REGISTRY).export(path := tmp_path / "cut.bundle")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(qcore.InputError, match=r'cut\.bundle" is not a whole bundle'):
        qcore.verify(graph, path, feeds, registry=REGISTRY)
