import itertools

import pytest

from qcore.pipeline import timing


def test_the_three_figures_agree_as_they_are_printed(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PAIRS", 3)
    before, after = iter([99, 12.0321, 13.2, 11.9]), iter([99, 3.1, 3.55, 3.6])
    figures = timing.measure([(before.__next__, after.__next__)])
    assert (figures["float_ms"], figures["quantized_ms"]) == (12, 3.23)
    assert figures["speedup"] == pytest.approx(12 / 3.23)


def test_a_slow_model_is_timed_once_after_its_first_run(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", itertools.count(step=10).__next__)
    before, after = iter([9000, 6000]), iter([9000, 2000])
    assert timing.measure([(before.__next__, after.__next__)])["speedup"] == 3
