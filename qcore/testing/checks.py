"""Checks of passes and results against ONNX Runtime."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.reading import nested_graphs
from qcore.onnx.session import Model, Session
from qcore.pipeline.job import Job
from qcore.pipeline.request import PassChoice
from qcore.pipeline.result import Result
from qcore.pipeline.stages import start
from qcore.scratch import scratch_folder

Feeds = Sequence[Mapping[str, Any]]


def run_in_runtime(model: Model, feed: Mapping[str, Any], *, optimize: bool = True) -> dict[str, Any]:
    """The outputs of a graph, model or file in ONNX Runtime, as tensors."""
    return Session(model, optimize=optimize).run(feed)


def runtime_kernels(model: Model) -> Counter[str]:
    """The operators that ONNX Runtime runs after optimizing a model, at any depth."""
    with scratch_folder() as folder:
        path = str(folder / "optimized.onnx")
        Session(model, configure=lambda options: setattr(options, "optimized_model_filepath", path))
        optimized = onnx.load(path, load_external_data=False)
    return Counter(node.op_type for graph in nested_graphs(optimized.graph) for node in graph.node)


def run_pass(model: Any, choice: PassChoice, data: Any = None, **settings: Any) -> Job:
    """Run one pass alone on a copy of a model. The keywords are those of `qcore.quantize`."""
    job = start(model, data, passes=[choice], **{"recipe": {"extends": "none"}, **settings})
    job.run_through("finalize")
    return job


def _assert_close(expected: list[dict[str, Any]], found: list[dict[str, Any]], min_sqnr: float, what: str) -> None:
    assert list(expected[0]) == list(found[0]), f"{what} has the outputs {list(found[0])}, not {list(expected[0])}"
    for name in expected[0]:
        wanted, given = ([outputs[name] for outputs in run] for run in (expected, found))
        assert [(t.shape, t.dtype) for t in wanted] == [(t.shape, t.dtype) for t in given], (
            f'{what} changes the type of "{name}"'
        )
        ratio = sqnr(wanted, given)
        assert ratio >= min_sqnr, f'{what} leaves "{name}" at {ratio:.1f} dB, below {min_sqnr} dB'


def assert_keeps_function(
    graph: Graph, choice: PassChoice, feeds: Feeds, *, min_sqnr: float = 60, **settings: Any
) -> Job:
    """Run a pass, and check in ONNX Runtime that the float outputs stay as they were. Returns the job."""
    job = run_pass(graph, choice, feeds, **settings)
    before, after = ([run_in_runtime(model, feed, optimize=False) for feed in feeds] for model in (graph, job.graph))
    _assert_close(before, after, min_sqnr, "the pass")
    return job


def assert_matches_runtime(result: Result, feeds: Feeds, *, min_sqnr: float = 35) -> onnx.ModelProto:
    """Export a result, and check that it is valid and runs as simulated, optimized or not. Returns the model.

    A value on a rounding tie may go either way, and later layers spread that, so the two are close and not equal.
    """
    simulated = [result.run(feed) for feed in feeds]
    with scratch_folder() as folder:
        result.export(path := folder / "model.onnx", measure=False)
        onnx.checker.check_model(path, full_check=True)
        for optimize in (False, True):
            found = [run_in_runtime(path, feed, optimize=optimize) for feed in feeds]
            _assert_close(simulated, found, min_sqnr, f"the runtime (optimize={optimize})")
        return onnx.load(path)


def sqnr(reference: Tensor | Sequence[Tensor], other: Tensor | Sequence[Tensor]) -> float:
    """The signal-to-noise ratio of `other` in dB; infinite where the two are equal."""
    signal, found = (
        torch.cat([part.detach().double().flatten() for part in ([item] if isinstance(item, Tensor) else item)])
        for item in (reference, other)
    )
    noise = (signal - found).square().sum()
    return math.inf if noise == 0 else float(10 * torch.log10(signal.square().sum() / noise))
