"""The one comparison of a layer's values, against closed forms."""

import pytest
import torch

from qcore.accuracy import Sqnr, compare_layer


def test_the_closest_layout_is_measured_in_decibels_and_steps():
    expected = torch.arange(9.0).reshape(3, 3)
    found = expected * 1.1
    difference = compare_layer(expected, found.T, found, step=0.2)
    assert difference.found is found
    assert (difference.decibels, difference.steps) == pytest.approx((20, 4), abs=1e-3)


def test_codes_do_not_wrap_around():
    expected, found = torch.tensor([[0, 255], [255, 254]], dtype=torch.uint8)
    assert compare_layer(expected, found, step=1).steps == 255


def test_a_total_gathers_many_feeds():
    total, ones = Sqnr.whole(), torch.ones(4)
    compare_layer(ones, ones, total=total)
    compare_layer(ones, ones * 2, total=total)
    assert total.share == 0.5
