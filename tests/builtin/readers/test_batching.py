import numpy as np
import onnx
import pytest
import torch

from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.reading import read_samples
from qcore.graph.operation import ValueType
from qcore.graph.reading import value_type
from qcore.testing import GraphBuilder

IDS = ValueType(torch.int64, ("batch", "length"))
TEXT = value_type(onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, ["batch"]))


def numbered(*shape):
    return torch.arange(np.prod(shape, dtype=int), dtype=torch.float32).reshape(shape)


def joined(samples, name="x", axis=0):
    return torch.cat([feed[name] for feed in samples], axis)


@pytest.mark.parametrize("batch", [1, "batch"])
def test_ten_samples_in_fours_feed_a_batch_of_one_baked_into_a_reshape(batch):
    net = GraphBuilder()
    net.input(batch, 2, 3)
    net.graph.outputs[net.op("Reshape", "x", torch.tensor([1, 6]))] = ValueType()
    x = numbered(10, 2, 3)
    samples = read_samples(x.split(4), net.graph)
    if batch != 1:
        assert samples.sizes == [4, 4, 2]
        assert read_samples(samples, net.graph) is samples
        samples = read_samples(samples, net.graph, batch_size=1)
    assert torch.cat([y for feed in samples for y in Executor(net.graph).run(feed).values()]).equal(x.flatten(1))


def test_a_fixed_batch_is_filled_and_says_so(model):
    samples = read_samples(numbered(10, 1).split(3), model(x=(4, 1)))
    assert joined(samples).flatten().tolist() == [*range(10), 8, 9]
    assert (samples.sizes, len(samples.notes)) == ([4, 4, 2], 1)
    assert "filled" in samples.notes[0]
    assert read_samples(samples, model(x=(4, 1)), limit=8).notes == []


@pytest.mark.parametrize(
    ("kind", "shape", "size"),
    [(IDS, (16,), 8), (IDS, (128,), 4), (IDS, (2000,), 1), (("n", 3, 224, 224), (3, 224, 224), 8), (None, (2**19,), 3)],
)
def test_large_samples_go_in_smaller_batches(model, kind, shape, size):
    assert read_samples(torch.zeros(1).expand(9, *shape), model(x=kind)).sizes[0] == size


@pytest.mark.parametrize(
    ("declared", "given", "first", "feeds"),
    [
        pytest.param([("b", 4), (1, 5)], [(9, 4), (9, 5)], [(1, 4), (1, 5)], 9, id="mixed batches"),
        pytest.param([(1, 5), ("b", 4)], [(9, 5), (9, 4)], [(1, 5), (1, 4)], 9, id="mixed, fixed first"),
        pytest.param([("b", 4), ()], [(9, 4), ()], [(8, 4), ()], 2, id="one scalar"),
        pytest.param([("b", 4), ()], [(9, 4), (9,)], [(1, 4), ()], 9, id="a scalar each"),
        pytest.param([()], [(9,)], [()], 9, id="only scalars"),
        pytest.param([(3,), ("b", 4)], [(3,), (9, 4)], [(3,), (8, 4)], 2, id="settings"),
        pytest.param([("b", 4), (2, "b", 6)], [(9, 4), (9, 2, 1, 6)], [(1, 4), (2, 1, 6)], 9, id="stacked state"),
        pytest.param([("b", 4), (2, "b", 6)], [(9, 3, 4), (9, 2, 3, 6)], [(3, 4), (2, 3, 6)], 9, id="stacked feeds"),
        pytest.param([("b", 4), (2, "b", 6)], [(9, 4), (2, 9, 6)], [(8, 4), (2, 8, 6)], 2, id="state on its axis"),
        pytest.param([(None, 4), (2, None, 6)], [(9, 4), (2, 9, 6)], [(8, 4), (2, 8, 6)], 2, id="unnamed axis"),
        pytest.param([("b", 4), (2, "b", 6)], [(9, 4), (2, 1, 6)], [(1, 4), (2, 1, 6)], 9, id="one state"),
        pytest.param([(2, 1, 6), (1, 4)], [(2, 1, 6), (9, 4)], [(2, 1, 6), (1, 4)], 9, id="fixed state first"),
        pytest.param([("t", "batch", 4)], [(20, 1, 4)], [(20, 1, 4)], 1, id="time first"),
        pytest.param([("n", 4), (2, "e")], [(20, 4), (2, 50)], [(20, 4), (2, 50)], 1, id="one feed of a graph"),
        pytest.param([("b", 4), ("b", 2, "p", 6)], [(9, 4), (9, 2, 0, 6)], [(8, 4), (8, 2, 0, 6)], 2, id="empty past"),
        pytest.param([(1, 3, 4)], [(3, 4)], [(1, 3, 4)], 1, id="no batch axis"),
        pytest.param([("b", 1, 3, 4)], [(9, 3, 4)], [(8, 1, 3, 4)], 2, id="no channel axis"),
        pytest.param([(3, 4, 5)], [(9, 3, 4, 5)], [(3, 4, 5)], 9, id="a model without batches"),
    ],
)
def test_arrays_are_arranged_as_the_model_takes_them(model, tmp_path, declared, given, first, feeds):
    values = dict(zip("xy", (numbered(*shape) for shape in given), strict=False))
    np.savez(tmp_path / "data", **{name: value.numpy() for name, value in values.items()})
    for data in (values, tmp_path / "data.npz"):
        samples = read_samples(data, model(**dict(zip("xy", declared, strict=False))))
        assert ([value.shape for value in samples[0].values()], len(samples)) == (first, feeds)
        for name, value in values.items():
            assert torch.cat([feed[name].flatten() for feed in samples]).unique().equal(value.flatten())


def test_samples_with_different_settings_or_lengths_share_no_feed(model):
    items = [(torch.zeros(length), rate) for length, rate in [(3, 1.0), (3, 1.0), (3, 2.0), (7, 2.0), (12, 2.0)]]
    samples = read_samples(items, model(x=("batch", "length"), rate=()))
    assert [(*feed["x"].shape, float(feed["rate"])) for feed in samples] == [
        (2, 3, 1),
        (1, 3, 2),
        (1, 7, 2),
        (1, 12, 2),
    ]


def test_a_limit_is_an_exact_seeded_spread(model):
    x, graph = numbered(1000, 1), model(x=("batch", 1))
    for data in (x, list(x), x.split(10)):
        chosen = joined(read_samples(data, graph, limit=30)).flatten()
        assert len(chosen.unique()) == len(chosen) == 30
        assert len((chosen // 100).unique()) == 10
        assert len((chosen % 2).unique()) == 2
        assert chosen.equal(joined(read_samples(data, graph, limit=30)).flatten())


@pytest.mark.parametrize(("count", "size"), [(0, 8), (1, 8), (30, 32), (80, 80), (500, 80)])
def test_split_gives_whole_feeds_and_the_rest(model, count, size):
    samples = read_samples(numbered(80, 1), model(x=("batch", 1)))
    some, rest = samples.split(count)
    assert (some.size, rest.size, samples.subset(count).size) == (size, 80 - size, size)
    assert joined([*some, *rest]).flatten().sort().values.tolist() == list(range(80))


def test_changing_a_feed_changes_neither_the_samples_nor_the_source(model):
    x = numbered(4, 2)
    for samples in (read_samples(x, model(x=("batch", 2))), read_samples([x], model(x=("batch", 2)))):
        samples[0]["x"].zero_()
        assert samples[0]["x"].equal(numbered(4, 2))


def test_text_half_precision_and_masks(model, tmp_path):
    graph = model(text=TEXT, x=ValueType(torch.float16, ("batch", 3)))
    x = np.array([[0.5, -np.inf, np.inf], [1, np.finfo(np.float32).min, 0]], np.float32)
    np.savez(tmp_path / "data", text=["één", "two"], x=x)
    for data in (tmp_path / "data.npz", [("één", x[0]), (b"two", x[1])]):
        (feed,) = read_samples(data, graph)
        assert (feed["text"].tolist(), feed["text"].dtype, feed["x"].dtype) == (["één", "two"], object, torch.float16)
        assert feed["x"].tolist() == [[0.5, -np.inf, np.inf], [1, -np.inf, 0]]


def test_nan_is_reported_with_its_sample_and_tensor(model):
    x, y = torch.zeros(30, 2), torch.zeros(30, 2)
    y[21, 1] = torch.nan
    for data in ({"x": x, "y": y}, zip(x.split(4), y.split(4), strict=True), zip(x, y, strict=True)):
        with pytest.raises(InputError, match='sample 21 has NaN in "y"'):
            read_samples(data, model(x=("batch", 2), y=("batch", 2)))


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        (("batch", 3, 8, 8), np.zeros((5, 8, 8, 3)), r"takes \[batch, 3, 8, 8\].*\[5, 8, 8, 3\].*channels-last"),
        (("batch", 3, 8, 8), [np.zeros((3, 8, 8)), np.zeros((8, 8, 3))], "sample 1 .*channels-last"),
        (("batch", 8, 8, 3), np.zeros((5, 3, 8, 8)), "channels-first"),
        (("batch", 4), np.zeros((5, 2, 2, 4)), "takes"),
        ((10,), np.zeros(7), r"takes \[10\]"),
        (IDS, np.array([[1, 2], [3, 4.5]]), "cannot hold the float64 value 4.5 in sample 1"),
        (IDS, np.array([[np.inf]]), "cannot hold"),
        (IDS, np.array([["a"]]), "takes int64, but sample 0 has text"),
        (IDS, {"x": [[1, 2], [3]]}, "rows of different lengths"),
        (IDS, [object()], "collate_fn"),
        (IDS, [], "no samples"),
        (IDS, 3, "pass a path"),
        (ValueType(torch.int32, (1, 1)), np.array([[2**40]]), "cannot hold"),
        (ValueType(torch.uint8, (1, 1)), np.array([[-1]], np.int8), "cannot hold"),
        (ValueType(torch.float16, (1, 1)), np.array([[1e6]]), "cannot hold"),
        (("batch", 2), np.zeros((3, 2), np.uint8), "raw pixels"),
        (("batch", 2), np.zeros((3, 2), np.complex64), "complex64"),
        (TEXT, np.zeros(3), "takes text"),
    ],
)
def test_wrong_samples_are_refused(model, kind, data, message):
    with pytest.raises(InputError, match=message):
        read_samples(data, model(x=kind))


@pytest.mark.parametrize("shape", [(7, 2), (7, 1, 2)])
def test_inputs_need_the_same_number_of_samples(model, shape):
    with pytest.raises(InputError, match=r"has [79] samples but .* has [79]"):
        read_samples({"x": np.zeros((9, 2)), "y": np.zeros(shape)}, model(x=("batch", 2), y=("batch", 2)))


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        (("T",), (600,)),
        ((None,), (600,)),
        ((600,), (600,)),
        (("frames", 5), (100, 5)),
        (("seq_len", 1, 5), (100, 1, 5)),
        ((3, "H", "W"), (3, 10, 12)),
        ((3, 10, 12), (3, 10, 12)),
        ((None, None, 3), (70, 12, 3)),
        ((70, 12, 3), (70, 12, 3)),
    ],
)
def test_a_model_without_a_batch_axis_gets_whole_samples(model, tmp_path, declared, shape):
    x, graph = numbered(5, *shape), model(x=declared)
    np.savez(tmp_path / "stack", x=x.numpy())
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(x):
        np.save(tmp_path / "each" / str(index), sample.numpy())
    for data in (x, list(x), tmp_path / "stack.npz", tmp_path / "each"):
        samples = read_samples(data, graph, batch_size=2)
        assert samples.size == 5
        assert torch.stack([feed["x"] for feed in samples]).equal(x)
        assert [feed["x"].shape for feed in read_samples(data, graph, limit=2)] == [shape] * 2
    assert read_samples(x[0], graph).sizes == [1]


@pytest.mark.parametrize("declared", [(None, 5), (100, 5)])
def test_a_stack_of_features_counts_its_items(model, declared):
    samples = read_samples(numbered(4, 100, 5), model(x=declared))
    assert (samples.size, samples[0]["x"].shape) == (4, (100, 5))


@pytest.mark.parametrize("declared", [("batch",), ("n", 12), (None, 12), (None, 12, 3), ("n", "points", 3)])
def test_an_axis_that_may_be_a_batch_is_one(model, declared):
    assert read_samples(numbered(*(20, 12, 3)[: len(declared)]), model(x=declared)).sizes == [8, 8, 4]


def test_an_open_axis_that_reaches_no_output_is_no_batch(model):
    graph, clouds = model(x=("n", 3)), numbered(4, 500, 3)
    graph.outputs = {"x": ValueType(torch.float32, (10,))}
    for data in (clouds, list(clouds)):
        assert [feed["x"].shape for feed in read_samples(data, graph)] == [(500, 3)] * 4
    graph.outputs = {"x": ValueType(torch.float32, (1, 10))}  # as after an export with one sample
    assert read_samples(clouds[0, :20], graph).sizes == [8, 8, 4]
