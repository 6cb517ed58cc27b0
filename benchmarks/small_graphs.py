"""The speed against float of every graph that the tests quantize with the default recipe and backend.

python benchmarks/small_graphs.py [PYTEST ARGUMENTS…]      (in the environment of the tests)
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import scoring

from qcore import read_samples
from qcore.onnx import write_onnx
from qcore.pipeline import load_recipe, stages

#: The files stay there, to be looked at.
FOLDER = Path(__file__).absolute().parents[1] / "build/small-graphs"


class Collector:
    """A pytest plugin that times each result of the default recipe as it is made."""

    def __init__(self, folder):
        self.folder, self.default, self.rows = folder, load_recipe("int8").to_dict(), []

    def pytest_sessionstart(self):
        finish = stages.finish

        def finish_and_time(job):
            original, is_default = job.graph.copy(), job.recipe.to_dict() == self.default
            result = finish(job)
            if is_default and job.backend == "onnxruntime" and job.data:
                with suppress(Exception):  # such as a custom operator, which only its test can run
                    self.time(original, result)
            return result

        stages.finish = finish_and_time

    def time(self, original, result):
        before, after = (self.folder / f"{len(self.rows)}-{kind}.onnx" for kind in ("float", "int8"))
        write_onnx(original, before)
        result.export(after)
        single = read_samples(result.job.data[:1], original, batch_size=1)[0]
        feed = {name: np.asarray(value) for name, value in single.items()}
        (speedup,) = scoring.speedups(before, [after], feed, rounds=300)
        modes = " and ".join(sorted({layer["mode"] for layer in result.report["layers"]}))
        self.rows.append((speedup, after.name, modes, os.environ["PYTEST_CURRENT_TEST"].partition(" (")[0]))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    collector = Collector(FOLDER)
    pytest.main(["-q", "--tb=no", *(sys.argv[1:] or ["tests"])], [collector])
    for speedup, file, modes, test in sorted(collector.rows)[:20]:
        print(f"{speedup:.2f}  {file}, {modes}, from {test}")
    speeds = np.array([row[0] for row in collector.rows])
    print(f"{len(speeds)} results; the median is {np.median(speeds):.2f}, and {(speeds < 0.95).sum()} are below 0.95.")
