import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcore_equalize.labels import PINNED, UnionFind, pooled
from qcore_equalize.movement import reshaped


@given(st.lists(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=1, max_size=6), max_size=3))
def test_ties_give_each_connected_set_its_lowest_label(rounds):
    ties, lowest = UnionFind(), list(range(12))
    ties.fresh(11)
    for pairs in rounds:
        ties.tie(*torch.tensor(pairs).T)
        for pair in pairs:
            keep, drop = sorted(lowest[label] for label in pair)
            lowest = [keep if label == drop else label for label in lowest]
    assert ties.find(torch.arange(12)).tolist() == lowest


def test_pinning_a_label_pins_those_tied_to_it_before_or_after():
    ties = UnionFind()
    a, b, c, d = ties.fresh(4)
    ties.tie(a, b)
    ties.pin(b)
    ties.tie(c, a)
    assert ties.find(torch.stack([a, b, c, d])).tolist() == [PINNED, PINNED, PINNED, d]


def test_pooling_joins_equal_labels_and_the_axes_that_they_span():
    values, labels = torch.tensor([[-1.0, -5.0, -3.0], [-2.0, -4.0, -6.0]]), torch.tensor([1, 3, 1])
    assert pooled(values, labels, 4).tolist() == [0, -1, 0, -4]
    assert pooled(values, labels, 4, "sum").tolist() == [0, -12, 0, -9]


@given(factors=st.lists(st.integers(1, 3), min_size=1, max_size=5), data=st.data())
def test_labels_follow_a_reshape_as_the_elements_do(factors, data):
    def shape():
        order, cuts = data.draw(st.permutations(factors)), sorted(data.draw(st.lists(st.integers(0, 5), max_size=3)))
        return [math.prod(order[start:stop]) for start, stop in zip([0, *cuts], [*cuts, 5], strict=True)]

    before, after = shape(), shape()
    sizes = [data.draw(st.sampled_from([1, size])) for size in before]
    labels = torch.arange(math.prod(sizes)).reshape(sizes)
    assert torch.equal(reshaped(labels, before, after).expand(after), labels.expand(before).reshape(after))


@pytest.mark.parametrize(
    ("sizes", "before", "after", "expected"),
    [
        ((6,), ("b", "t", 6), ("b", "t", 2, 3), (1, 1, 2, 3)),
        ((6,), ("b", "t", 6), ("n", 6), (1, 6)),
        ((6, 1, 1), ("b", 6, "h", "w"), ("b", 6, "n"), (1, 6, 1)),
        ((2, 1, 1, 4), ("b", 2, 3, "t", 4), ("b", 6, "t", 4), (1, 6, 1, 4)),
        ((6, 1, 1), ("b", 6, "h", "w"), ("b", "n"), None),
        ((6,), ("b", "t", 6), ("b", 6, "t"), None),
    ],
)
def test_labels_never_vary_along_a_symbolic_axis(sizes, before, after, expected):
    found = reshaped(torch.arange(math.prod(sizes)).reshape(sizes), before, after)
    assert expected == (None if found is None else found.shape)
