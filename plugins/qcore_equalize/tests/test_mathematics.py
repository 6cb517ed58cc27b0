import pytest
import torch

from qcore_equalize.equalize import balancing_scales
from qcore_equalize.smooth import ordinary_peak, smoothing_factors
from qcore_equalize.split import copies, repeated_positions


def test_scales_meet_at_the_geometric_mean_and_skip_small_or_dead_channels():
    upstream, downstream = torch.tensor([1.0, 9.0, 0.0, 0.1]), torch.tensor([4.0, 1.0, 5.0, 0.3])
    assert balancing_scales(upstream, downstream, 0.5).tolist() == pytest.approx([2, 1 / 3, 1, 1])


@pytest.mark.parametrize(("budget", "expected"), [(0, [1, 1]), (2, [1, 3]), (4, [2, 4]), (99, [3, 9])])
def test_copies_go_to_the_widest_channel_until_it_is_near_the_median(budget, expected):
    ranges = torch.tensor([1.0, 1.0, 1.0, 3.4, 5.9])
    assert copies(ranges, ranges, 0.5, 2.0, budget).tolist() == [1, 1, 1, *expected]


def test_a_flattened_channel_is_repeated_whole():
    assert repeated_positions(torch.tensor([1, 1, 2, 2]), torch.tensor([1, 2, 1])).tolist() == [0, 1, 0, 1, 2, 3]


def test_smoothing_factors_are_one_for_typical_and_for_dead_channels():
    peaks, weights = torch.tensor([0.0, 4.0, 4.0, 4.0, 4.0, 400.0]), torch.tensor([1.0, 0.0, 1.0, 1.0, 4.0, 1.0])
    assert smoothing_factors(peaks, weights, 0.5).tolist() == pytest.approx([1, 1, 1, 1, 0.5, 10])


@pytest.mark.parametrize(("late", "expected"), [([], 51), ([9], 51), ([9, 79], 80), ([100], 98)])
def test_the_ordinary_peak_rises_from_the_median_to_where_quiet_channels_fired(late, expected):
    final = torch.arange(1.0, 102.0)
    assert ordinary_peak(final.index_fill(0, torch.tensor(late).long(), 0.1), final) == expected
