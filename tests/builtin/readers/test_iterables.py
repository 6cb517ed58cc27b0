import itertools
from collections import UserDict

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from qcore.builtin.readers import iterables
from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.graph.operation import ValueType

X = torch.arange(40.0).reshape(20, 2)
IDS = torch.arange(20)[:, None]


@pytest.fixture
def pair(model):
    return model(x=("batch", 2), ids=ValueType(torch.int64, ("batch", 1)))


def joined(samples, name="x"):
    return torch.cat([feed[name] for feed in samples])


@pytest.mark.parametrize(
    "data",
    [
        [(X, IDS)],
        [[X.numpy(), IDS.int().numpy(), "labels"]],
        [{"ids": IDS, "x": X, "name": None}],
        [({"ids": IDS, "x": X}, torch.zeros(20))],
        [{"outer": {"inner": [{"ids": IDS}], "x": X}}],
        [(X, {"ids": IDS})],
        UserDict(ids=IDS.tolist(), x=X.tolist()),
        (X, IDS),
        TensorDataset(X, IDS),
        DataLoader(TensorDataset(X, IDS, IDS), batch_size=3),
    ],
)
def test_every_container_gives_the_same_samples(pair, data):
    samples = read_samples(data, pair)
    assert list(samples[0]) == ["x", "ids"]
    torch.testing.assert_close([joined(samples), joined(samples, "ids")], [X, IDS], rtol=0, atol=0)


def test_nested_inputs_of_a_module_match_by_path(model):
    graph = model(**dict.fromkeys(["batch.left.x", "batch.right.x", "batch.extra.0", "y"], ("batch", 2)))
    (feed,) = read_samples([({"right": {"x": X + 1}, "left": {"x": X}, "extra": [X + 2]}, X + 3)], graph)
    assert [float(value[0, 0]) for value in feed.values()] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"x": X}, 'lacks the input "ids"'),
        ((X,), 'lacks the input "ids"'),
        (({"x": X}, IDS), 'lacks the input "ids"'),
        ({"x": X, "IDs": IDS}, 'it has "IDs", so did you mean "ids"'),
        ({"x": X, "a": {"ids": IDS}, "b": {"ids": IDS}}, 'lacks the input "ids"'),
    ],
)
def test_a_missing_input_is_named(pair, item, message):
    with pytest.raises(InputError, match=message):
        read_samples([item], pair)


def test_one_input_takes_the_only_array_that_could_feed_it(model):
    samples = read_samples({"labels": IDS[:, 0], "images": X}, model(x=("batch", 2)))
    assert joined(samples).equal(X)
    assert samples.notes[0] == '"images" feeds the input "x"'
    with pytest.raises(InputError, match='lacks the input "x"'):
        read_samples({"a": X, "b": X}, model(x=("batch", 2)))


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_generator_that_reuses_its_buffer_is_read_once(model, monkeypatch, memory):
    monkeypatch.setattr("qcore.data.intake._MEMORY", memory)
    buffer = torch.zeros(4, 2)
    generator = (buffer.copy_(batch) for batch in X.split(4))
    samples = read_samples(generator, model(x=("batch", 2)))
    assert joined(samples).equal(X)
    assert joined(samples).equal(X)
    with pytest.raises(InputError, match="only once"):
        read_samples(generator, model(x=("batch", 2)))


def test_a_shuffling_loader_gives_the_same_pairs_at_every_sweep(pair):
    loader = DataLoader(TensorDataset(X, IDS), batch_size=6, shuffle=True, generator=torch.Generator().manual_seed(0))
    samples = read_samples(loader, pair)
    order = joined(samples, "ids")[:, 0]
    assert sorted(order.tolist()) == list(range(20)) != order.tolist()
    assert joined(samples).equal(X[order])


@pytest.mark.parametrize(("options", "size", "read"), [({"steps": 3}, 12, 3), ({"limit": 10}, 10, 3)])
def test_an_endless_generator_is_read_no_further_than_needed(model, options, size, read):
    counter = itertools.count()
    assert read_samples((X[:4] for _ in counter), model(x=("batch", 2)), **options).size == size
    assert next(counter) == read


def test_an_endless_generator_without_a_bound_is_refused(model, monkeypatch):
    monkeypatch.setattr(iterables, "MOST_ITEMS", 20)
    with pytest.raises(InputError, match="steps="):
        read_samples(itertools.repeat(X), model(x=("batch", 2)))


def test_a_limit_reads_only_its_share_of_a_dataset(model):
    seen = []

    def collate(number):
        seen.append(number)
        return torch.full([2], number)

    samples = read_samples(range(10_000), model(x=("batch", 2)), limit=50, collate_fn=collate)
    assert samples.size == 50
    assert len(seen) <= 51
    assert max(seen) > 9000


@pytest.mark.parametrize("options", [{"limit": 0}, {"batch_size": -1}, {"steps": 1.5}, {"collate_fn": list}])
def test_options_that_cannot_apply_are_refused(model, options):
    with pytest.raises(InputError, match=r"at least 1|only to an iterable"):
        read_samples(X, model(x=("batch", 2)), **options)


def test_a_pair_of_samples_and_labels_gives_the_samples(model):
    assert joined(read_samples((X, IDS[:, 0]), model(x=("batch", 2)))).equal(X)
