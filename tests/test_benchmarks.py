"""The benchmarks' own arithmetic. Their suites download models, and are run by `nox -s benchmark`."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_a_box_is_found_again_once_and_only_by_its_class():
    compare_boxes = runpy.run_path(str(BENCHMARKS / "scoring.py"))["compare_boxes"]
    box, near, far = (np.float32([x, 0, 1, 1]) for x in (0, 0.3, 0.4))  # IoUs of 0.54 and 0.43
    expected = [[(1, box), (1, box)], [(1, box)], [(1, box)]]
    found = [[(1, near)], [(1, far)], [(2, box)]]
    assert compare_boxes(expected, found) == {"F1, %": pytest.approx(100 * 2 / 7), "Boxes": 3}


@pytest.mark.skipif(sys.platform == "win32", reason="the meter needs getrusage")
def test_the_meter_counts_only_the_commands_memory_and_keeps_no_file_of_a_failure(tmp_path):
    quantize, output = runpy.run_path(str(BENCHMARKS / "meter.py"))["quantize"], tmp_path / "peer.onnx"
    script = "held = b'x' * 60_000_000; open('peer.onnx', 'w').close()"
    assert 60 < quantize("peer", [sys.executable, "-c", script], output)["Peak MB"] < 100
    assert quantize("peer", [sys.executable, "-c", f"{script}; 1 / 0"], output)["Note"].startswith("no file")
    assert not output.exists()
