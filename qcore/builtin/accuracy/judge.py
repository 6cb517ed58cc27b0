"""Measuring a job's outputs against their float selves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from qcore.builtin.accuracy.baseline import Baseline
from qcore.builtin.accuracy.discrete import smooth_outputs
from qcore.builtin.accuracy.fidelity import EXACT_DB, Fidelity, compare, measure, with_held_values
from qcore.execute.executor import Executor, Watch
from qcore.execute.samples import Batch
from qcore.pipeline.job import Job
from qcore.pipeline.judge import Judge

#: Rewrites whose error stays above this cannot matter beside that of quantizing.
_SAME_FUNCTION_DB = 40.0


class OutputJudge(Judge):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._baseline = Baseline()
        self._checked: tuple[Sequence[object], dict[str, Fidelity]] = (None,), {}
        self._sweep: tuple[Executor | None, set[int], list[str]] = None, set(), []

    def values(self) -> list[str]:
        floats = {name: info.dtype.is_floating_point for name, info in self.job.value_info().items()}
        return smooth_outputs(self.job.graph, floats)

    def check(self) -> dict[str, Fidelity]:
        job = self.job
        # Tensors are replaced and never changed, so the same objects mean the same model.
        grids = (part for port, q in job.config.items() for part in (port, q, q.spec, q.scale, q.zero_point, q.codes))
        state = [
            self._baseline.follow(job.graph),
            job.data,
            job.check_samples,
            *job.config.corrections.values(),
            *grids,
        ]
        if list(map(id, state)) != list(map(id, self._checked[0])):
            names, executor = [*job.graph.outputs, *self.values()], job.executor(quantized=False)
            wanted, batches = with_held_values(job.graph, names), job.team.share(job.held_out().batches)
            references = (
                (batch.read(), self._baseline.values(executor, batch, wanted))
                for batch in job.progress(batches, "checking")
            )
            self._checked = state, measure(job.executor(), references, names, job.team)
        return self._checked[1]

    def report(self) -> tuple[list[dict[str, Any]], list[str]]:
        measures, floor, warnings = self.check(), self.job.recipe.min_sqnr, []
        for name in self.values():
            if floor is not None and measures[name].worst < floor:
                part = "" if measures[name].sqnr < floor else "a small-valued part of "
                warnings.append(f'{part}"{name}" has {measures[name].worst:.1f} dB, below the floor of {floor:g} dB')
        shown = {name: m for name, m in measures.items() if m.count and (name in self.job.graph.outputs or m.noise)}
        return [_output(name, measure) for name, measure in shown.items()], warnings

    def run_in_float(self, executor: Executor, batch: Batch, values: Sequence[str], watch: Watch) -> None:
        """The held-out samples are run to the end, which saves `check` a sweep."""
        job = self.job
        if executor is not self._sweep[0]:
            self._baseline.follow(job.graph)
            outputs = with_held_values(job.graph, [*job.graph.outputs, *self.values()])
            self._sweep = executor, set(map(id, job.held_out().batches)), outputs
        _, held_out, outputs = self._sweep
        self._baseline.run(executor, batch, outputs if id(batch) in held_out else [], values, watch)

    @contextmanager
    def transforming(self) -> Iterator[None]:
        """Every later figure is against the graph that these passes leave, so say if that is another model."""
        job = self.job
        before, state, done = job.graph.copy(), self._baseline.follow(job.graph), len(job.history)
        yield
        if self._baseline.follow(job.graph) is state or before.inputs != job.graph.inputs:
            return
        original = Executor(before, registry=job.registry, device=job.device)
        values = [name for name in self.values() if name in before.outputs]  # inner values may be rescaled
        measures = compare(original, job.executor(quantized=False), job.held_out().subset(1), values)
        if (least := min((item.worst for item in measures.values()), default=EXACT_DB)) < _SAME_FUNCTION_DB:
            job.warnings.append(
                f"after {', '.join(job.history[done:])} the float model has {least:.1f} dB against the original; "
                "the figures above leave that error out"
            )


def _output(name: str, measure: Fidelity) -> dict[str, Any]:
    if not measure.is_float:
        return {"name": name, "agreement": round(measure.agreement, 4)}
    return {"name": name, "sqnr_db": round(measure.sqnr, 2), "worst_part_db": round(measure.worst, 2)}
