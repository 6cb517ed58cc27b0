"""Measuring a job's outputs against their float selves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from qcore.accuracy.baseline import Baseline, same_objects
from qcore.accuracy.budget import FEWEST_CHECKED, enough_samples
from qcore.accuracy.discrete import smooth_outputs
from qcore.accuracy.fidelity import EXACT_DB, Fidelity, compare, run_beside, with_held_values
from qcore.accuracy.scorecard import Scorecard, asked_metrics
from qcore.accuracy.screening import ALWAYS_ZERO, screen, without_odd
from qcore.execute.executor import Executor, Watch
from qcore.execute.samples import Batch, Samples
from qcore.pipeline.job import Job
from qcore.pipeline.judge import Judge
from qcore.quant.config import QuantConfig

#: Rewrites whose error stays above this cannot matter beside that of quantizing.
_SAME_FUNCTION_DB = 40.0


class OutputJudge(Judge):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._baseline = Baseline()
        self._checked: tuple[list[object], Scorecard] | None = None
        self._sweep: tuple[Executor | None, set[int], list[str]] = None, set(), []
        #: For each pass whose work the guard may take back, the config before it and after it.
        self.revocable: dict[str, tuple[QuantConfig, QuantConfig]] = {}
        #: The numbers of the samples whose inputs are clearly larger than most.
        self.unusual: set[int] = set()

    def validate(self) -> None:
        job = self.job
        asked_metrics(job.recipe, [*job.graph.outputs, *(self.values() if job.recipe.judge else ())], job.registry)
        if job.data and job.recipe.quantizes:
            found = screen(job.data)
            job.warnings += found.warnings
            self.unusual = found.unusual
            if found.odd:
                job.data = without_odd(job.data, found.odd)
                job.warnings[-1] += ", and was left out"
            job.graph.metadata[ALWAYS_ZERO] = found.always_zero
            job.check_samples = enough_samples(job, job.check_samples, FEWEST_CHECKED)

    def values(self) -> list[str]:
        floats = {name: info.dtype.is_floating_point for name, info in self.job.value_info().items()}
        return smooth_outputs(self.job.graph, floats)

    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self.job.graph.outputs, *self.values()]))

    def scorecard(self) -> Scorecard:
        job, names, batch = self.job, self._names(), self.job.held_out().batches[0]
        self._baseline.follow(job.graph)
        values = self._baseline.values(job.executor(quantized=False), batch, with_held_values(job.graph, names))
        shown = {name: values[name] for name in names}
        return Scorecard.of(job.graph, job.recipe, batch.read(), shown, judged=self.values(), registry=job.registry)

    def scores(self) -> Scorecard:
        job, state = self.job, self._state()
        if self._checked is None or not same_objects(state, self._checked[0]):
            self._checked = state, self.measure(job.config, job.held_out())
        return self._checked[1]

    def measure(self, config: QuantConfig, samples: Samples) -> Scorecard:
        """The figures that the job's graph has under a config, on some of the job's samples."""
        job, card, names, own = self.job, self.scorecard(), self._names(), self.job.team.share(samples)
        exact, wanted = job.executor(quantized=False), with_held_values(job.graph, names)
        with (
            torch.no_grad(),
            Executor(job.graph, config, registry=job.registry, device=job.device).frozen() as quantized,
        ):
            for batch, numbers in zip(job.progress(own.batches, "checking"), own.numbers, strict=True):
                feed, expected = batch.read(), self._baseline.values(exact, batch, wanted)
                card.add(feed, expected, run_beside(quantized, feed, expected, names), numbers)
        card, *others = job.team.gather(card)
        for other in others:
            card.merge(other)
        return card

    def remember(self, card: Scorecard) -> None:
        """Take a scorecard from earlier as that of the job as it is again."""
        self._checked = self._state(), card

    def _state(self) -> list[object]:
        """All that the figures depend on. Tensors are replaced and never changed, so the same objects mean the same."""
        job = self.job
        state = [self._baseline.follow(job.graph), job.data, job.check_samples, job.recipe.min_sqnr, job.recipe.judge]
        for quantizer, ports in job.config.quantizers().items():
            state += [*ports, quantizer, quantizer.spec, quantizer.scale, quantizer.zero_point, quantizer.codes]
            state.append(quantizer.input_block)
        return [*state, job.recipe.by_task, *job.config.corrections.values()]

    def check(self) -> dict[str, Fidelity]:
        return {name: score.fidelity for name, score in self.scores().scores.items()}

    def loss(self, feed: Mapping[str, Any], reference: Mapping[str, Any], found: Mapping[str, Any]) -> torch.Tensor:
        # Any scorecard of this graph has the sizes of the signals, so training does not measure anew at each step.
        return (self._checked[1] if self._checked else self.scores()).loss(feed, reference, found)

    def report(self) -> tuple[list[dict[str, Any]], list[str]]:
        card = self.scores()
        noisy = {name for name, score in card.scores.items() if score.fidelity.noise}
        return [
            row for row in card.rows() if row["name"] in self.job.graph.outputs or row["name"] in noisy
        ], card.failures()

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
    def running(self, name: str, step: Any) -> Iterator[None]:
        before = self.job.config.copy() if getattr(step, "revocable", False) else None
        yield
        if before:
            self.revocable[name] = before, self.job.config.copy()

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
