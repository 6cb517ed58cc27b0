"""What does not vary between samples is no signal."""

import math

import pytest
import torch

from qcore.accuracy import Sqnr
from qcore.testing import GraphBuilder


def measured(references, found):
    sqnr = Sqnr()
    for number, pair in enumerate(zip(references, found, strict=True)):
        sqnr.add(number, *(side[None] for side in pair))
    return sqnr


def decibels(signal, noise):
    return 10 * math.log10(signal / noise)


@pytest.mark.parametrize("offset", ["output", "element"])
@pytest.mark.parametrize("size", [30.0, 3e4])
def test_an_offset_is_no_signal(offset, size):
    net = GraphBuilder()
    varying, noise = net.random(20, 4, 6), net.random(20, 4, 6, scale=0.3)
    reference = varying + (size if offset == "output" else net.random(4, 6, scale=size))
    sqnr = measured(reference, reference + noise)
    assert sqnr.varying == pytest.approx(decibels(varying.var(0).mean(), noise.square().mean()), abs=0.02)
    assert sqnr.worst == sqnr.varying < sqnr.overall - 25


def test_halves_that_are_merged_give_the_figures_of_the_whole():
    reference, noise = GraphBuilder().random(2, 20, 6)
    reference, found = reference + 30, reference + 30 + noise
    first, whole = measured(reference[:7], found[:7]), measured(reference, found)
    first.merge(measured(reference[7:], found[7:]))
    assert first.varying == pytest.approx(whole.varying, abs=1e-3)


def test_samples_of_many_lengths_have_an_offset_for_each_channel():
    net = GraphBuilder()
    parts, offsets = [net.random(length, 6) for length in (3, 9, 1, 0, 20, 9)], net.random(6, scale=100)
    sqnr = measured([part + offsets for part in parts], [part + offsets + 0.1 for part in parts])
    assert sqnr.varying == pytest.approx(decibels(torch.cat(parts).var(0).mean(), 0.01), abs=0.02)


@pytest.mark.parametrize(("count", "width"), [(10, 40), (1, 3)])
def test_a_value_that_is_not_seen_to_vary_is_taken_whole(count, width):
    reference = (GraphBuilder().random(width) + 30).expand(count, width)
    sqnr = measured(reference, reference * 1.01)
    assert sqnr.worst == pytest.approx(40, abs=0.01)
    assert not sqnr.is_stuck


def test_a_single_large_sample_shows_its_own_offset():
    varying = GraphBuilder().random(1, 200)
    assert measured(varying + 30, varying + 31).varying == pytest.approx(decibels(varying.var(), 1), abs=0.01)


def test_a_column_that_varies_little_is_a_part_and_a_constant_one_is_not():
    net = GraphBuilder()
    reference = net.random(32, 3) * torch.tensor([100.0, 1.0, 0.0]) + torch.tensor([0.0, 80.0, 80.0])
    assert measured(reference, reference + 0.5).worst == pytest.approx(decibels(reference[:, 1].var(), 0.25), abs=0.01)


def test_the_values_inside_a_model_keep_their_offset():
    reference, sqnr = GraphBuilder().random(8, 4, 40) + 100, Sqnr()
    for batch in reference:
        sqnr.accumulate(batch, batch * 1.01)
    assert sqnr.worst == pytest.approx(40, abs=0.01)
