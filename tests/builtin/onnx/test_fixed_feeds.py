import pytest
import torch

import qcore
from qcore.onnx import FixedSizes


def graph_of(**shapes):
    return qcore.Graph({name: qcore.ValueType(torch.float32, shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(("size", "calls"), [(1, 5), (2, 3), (5, 1), (8, 1)])
def test_a_feed_is_run_in_batches_of_the_files_size(size, calls):
    x, seen = torch.arange(15.0).reshape(5, 3), []

    def run(feed):
        seen.append(len(feed["x"]))
        return {"y": feed["x"] * 2, "turned": feed["x"].T}

    outputs = FixedSizes(graph_of(x=("batch", 3)), {"x": [size, 3]}).run(run, {"x": x})
    assert seen == [size] * calls
    assert outputs["y"].equal(x * 2)
    assert outputs["turned"].equal(x.T)


def test_samples_are_padded_or_cut_to_the_files_size():
    graph = graph_of(x=("batch", "length"), key_padding_mask=("batch", "length"))
    feeds = [{"x": torch.full((1, n), 7.0), "key_padding_mask": torch.zeros(1, n)} for n in (2, 3, 5)]
    samples = qcore.read_samples(feeds, graph, batch_size=1)[::-1]
    fitted = FixedSizes(graph, dict.fromkeys(graph.inputs, (1, 3))).fit(samples)
    assert [feed["x"].tolist() for feed in fitted] == [[[7, 7, 7]], [[7, 7, 7]], [[7, 7, 0]]]
    assert fitted[2]["key_padding_mask"].tolist() == [[0, 0, 1]]
    assert fitted.numbers == samples.numbers


def test_a_size_that_the_model_fixes_is_not_changed():
    graph = graph_of(x=("batch", 4))
    samples = qcore.read_samples([{"x": torch.ones(2, 4)}], graph)
    assert FixedSizes(graph, {"x": [1, 6]}).fit(samples)[0]["x"].shape == (2, 4)
