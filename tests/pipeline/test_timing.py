import itertools
import sys

import pytest

from qcore.onnx import write_onnx
from qcore.onnx.runner import OnnxRunner
from qcore.pipeline import WrittenFile, timing
from qcore.testing import GraphBuilder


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


@pytest.mark.skipif(sys.platform == "win32", reason="its clock for threads is too coarse")
@pytest.mark.parametrize(("threads", "milliseconds"), [(1, 2000), (2, 10000)])
def test_on_one_thread_the_time_that_other_programs_take_does_not_count(monkeypatch, tmp_path, threads, milliseconds):
    net = GraphBuilder()
    graph = net.build(net.op("Relu", net.input("batch", 4)))
    write_onnx(graph, tmp_path / "model.onnx")
    runner = OnnxRunner(WrittenFile(tmp_path / "model.onnx", graph, threads=threads))
    monkeypatch.setattr(timing.time, "perf_counter", itertools.count(step=10).__next__)
    monkeypatch.setattr(timing.time, "thread_time", itertools.count(step=2).__next__)
    assert runner.timer(net.samples(1)[0])() == milliseconds
