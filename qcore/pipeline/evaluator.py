"""Measuring a model's outputs against those of the float model. Every pass and command gets its figures here."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qcore.execute.executor import Executor, Watch
from qcore.execute.padding import are_batched, tokens_per_sample, without_padding
from qcore.execute.samples import Batch, Feed, Samples
from qcore.graph.discrete import held_values, label_outputs, smooth_outputs
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.tensors import to_torch
from qcore.pipeline.evaluation import Evaluation, asked_metrics, choose_requirements
from qcore.pipeline.metric import Example, Values
from qcore.pipeline.requirement import FEWEST_CHECKED, allowed_noise
from qcore.pipeline.sqnr import Sqnr
from qcore.pipeline.states import config_state, graph_state, same_objects
from qcore.pipeline.streams import STREAM_STEPS, Step, add_stream

if TYPE_CHECKING:
    from qcore.pipeline.job import Job

#: Anything that maps a feed to outputs by name, such as a file in its runtime.
Run = Callable[[Feed], Values]
#: Writes and opens the job's file so that it gives these values. It gives None if that cannot be done.
FileOpener = Callable[[list[str]], AbstractContextManager[Run | None]]

#: The bytes of float outputs that are kept: the logits of 2,048 tokens over a vocabulary of 65,000.
_ROOM = 512 << 20
#: Where a model has an output for each token, this many tokens say as much as one sample of another model.
_TOKENS_IN_A_SAMPLE = 64


class Evaluator:
    """It keeps the float model's outputs, and its own figures, until the job changes.

    `lenient` widens the metrics' default tolerances, for a file whose recipe is not known.
    """

    def __init__(self, job: Job, *, lenient: bool = False) -> None:
        self._job, self._lenient = job, lenient
        #: By the batches that it was measured on: the state of the job then, and its evaluation.
        self.known: dict[tuple[int, ...], tuple[list[object], Evaluation]] = {}
        self._graph_state: list[object] = []
        self._float_values: dict[int, tuple[Batch, dict[str, Any]]] = {}
        self._room = _ROOM
        self._open_file: FileOpener | None = None

    def validate(self) -> None:
        """Before any pass: refuse a wrong metric or pattern, and a metric that cannot read its output."""
        job = self._job
        if job.recipe.judge:
            asked_metrics(job.recipe, self._shown(), job.registry)
        if job.recipe.judge and job.data:
            first = job.held_out()[:1]
            values = self._in_float(job.executor(quantized=False), first.batches[0], self._shown())
            self.requirements().try_metrics(first[0], values, first.numbers[0])

    def enough_samples(self, usual: int, fewest: int = 1) -> int:
        """How many samples a measurement needs: the `usual` number, or fewer of long texts."""
        job, info = self._job, self._job.value_info()
        tokens = tokens_per_sample(job.samples[0], [info[name].shape for name in job.graph.outputs if name in info])
        worth = max(tokens / _TOKENS_IN_A_SAMPLE, 1)
        return max(math.ceil(usual / worth), min(fewest, usual))

    def judged(self) -> list[str]:
        """The values that must stay accurate: the float outputs, or what a discrete output is chosen by."""
        floats = {name: info.dtype.is_floating_point for name, info in self._job.value_info().items()}
        return smooth_outputs(self._job.graph, floats)

    def _shown(self) -> list[str]:
        return list(dict.fromkeys([*self._job.graph.outputs, *self.judged()]))

    def requirements(self) -> Evaluation:
        """What the recipe requires of the outputs and the `judged` values, with no figures yet."""
        job, names, batch = self._job, self._shown(), self._job.held_out().batches[0]
        self._follow_graph()
        values = self._in_float(job.executor(quantized=False), batch, _with_held_values(job.graph, names))
        return self._require(job.samples, batch.read(), {name: values[name] for name in names}, self.judged())

    def _require(self, samples: Samples, feed: Feed, values: Values, judged: Collection[str]) -> Evaluation:
        job, recipe = self._job, self._job.recipe
        values = {name: to_torch(value) for name, value in values.items()}
        asked = asked_metrics(recipe, values, job.registry)
        example = Example(job.graph, feed, values, asked, recipe.by_task, are_batched(samples))
        requirements = choose_requirements(example, recipe, job.registry, judged, lenient=self._lenient)
        return Evaluation(requirements, allowed_noise(recipe.min_sqnr), example.batched, example.states)

    def _require_of_file(self, samples: Samples, feed: Feed, outputs: Values) -> Evaluation:
        """A file shows no inner values, so its labels are judged in place of the scores that they are chosen by."""
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        floats = [name for name, value in tensors.items() if value.is_floating_point()]
        return self._require(samples, feed, tensors, judged={*floats, *label_outputs(self._job.graph)})

    def evaluate(self, samples: Samples | None = None) -> Evaluation:
        """The figures of the job's simulation as it now is, by default on the held-out samples."""
        job = self._job
        opener = self._open_file if samples is None else None
        samples = job.held_out() if samples is None else samples
        self._follow_graph()
        aims = [job.data, job.check_samples, job.recipe.min_sqnr, job.recipe.judge, job.recipe.by_task]
        state = [self._graph_state, opener, *aims, *samples.batches, *config_state(job.config)]
        key = tuple(map(id, samples.batches))
        if key not in self.known or not same_objects(state, self.known[key][0]):
            self.known[key] = state, self._run_file(opener, samples) if opener else self._simulate(samples)
        return self.known[key][1]

    @contextmanager
    def by_file(self, opener: FileOpener | None) -> Iterator[None]:
        """Inside, `evaluate()` runs the held-out samples through what `opener` gives, in place of the simulation."""
        outer, self._open_file = self._open_file, opener
        try:
            yield
        finally:
            self._open_file = outer

    def _run_file(self, opener: FileOpener, samples: Samples) -> Evaluation:
        with opener(self._shown()) as run:
            if run:
                return self._job.team.agree(self.evaluate_run(run, samples))
        return self._simulate(samples)

    def evaluate_run(self, run: Run, samples: Samples) -> Evaluation:
        """The figures of another form of the job's model, such as its file. It must give the `judged` values."""
        required = self.requirements()
        exact, names = self._job.executor(quantized=False), list(required.requirements)
        expected = (self._in_float(exact, batch, names) for batch in samples.batches)
        return self.measure(run, lambda feed: next(expected), samples, required)

    def _simulate(self, samples: Samples) -> Evaluation:
        job, evaluation, own = self._job, self.requirements(), self._job.team.share(samples)
        names = list(evaluation.requirements)
        exact, wanted = job.executor(quantized=False), _with_held_values(job.graph, names)
        with torch.no_grad(), job.executor().frozen() as quantized:
            for batch, numbers in zip(job.progress(own.batches, "checking"), own.numbers, strict=True):
                feed, expected = batch.read(), self._in_float(exact, batch, wanted)
                evaluation.add(feed, expected, _run_beside(quantized, feed, expected, names), numbers)
            evaluation, *others = job.team.gather(evaluation)
            for other in others:
                evaluation.merge(other)

            def step(float_feed: Feed, feed: Feed) -> tuple[Values, Values]:
                expected = self._float_run(wanted)(float_feed)
                return expected, _run_beside(quantized, feed, expected, names)

            if evaluation.states:
                self._add_stream(evaluation, self.requirements(), step, samples)
        return evaluation

    def measure(self, run: Run, reference: Run, samples: Samples, into: Evaluation | None = None) -> Evaluation:
        """The figures of any model against any float one. Each is called once for each feed, in order.

        They are added `into` some `requirements()`. Without those, every tensor that `reference` gives is judged.
        A streaming model is then run over a stream: against `reference`, or with `into` against the job's float model.
        """
        evaluation, blank = into, copy.deepcopy(into) if into and into.states else None
        with torch.no_grad():
            for feed, numbers in zip(self._job.progress(samples, "measuring"), samples.numbers, strict=True):
                found, expected = run(feed), reference(feed)
                if evaluation is None:
                    evaluation = self._require_of_file(samples, feed, expected)
                    blank = copy.deepcopy(evaluation) if evaluation.states else None
                evaluation.add(feed, expected, found, numbers)
            assert evaluation is not None, "there are no samples"
            if blank:
                exact = self._float_run(list(blank.requirements)) if into else reference
                self._add_stream(evaluation, blank, lambda float_feed, feed: (exact(float_feed), run(feed)), samples)
        return evaluation

    def _float_run(self, names: Sequence[str]) -> Run:
        executor = self._job.executor(quantized=False)
        return lambda feed: self._as_original(feed, executor.run(feed, names))

    def _as_original(self, feed: Feed, values: dict[str, Any]) -> dict[str, Any]:
        """Float values of the job's graph, with the outputs that it had before any inexact rewrite."""
        job = self._job
        outputs = [name for name in values if job.original and name in job.original.outputs]
        if not (job.original and outputs):
            return values
        held = {name: values[name] for name in held_values(job.original) if name in values and name not in outputs}
        original = Executor(job.original, registry=job.registry, device=job.device)
        return values | original.run({**feed, **held}, outputs)

    def _add_stream(self, evaluation: Evaluation, blank: Evaluation, step: Step, samples: Samples) -> None:
        add_stream(evaluation, blank, step, samples, self.enough_samples(STREAM_STEPS, FEWEST_CHECKED))

    def sweep(self, values: Sequence[str], watch: Callable[[int], Watch], feeds: Iterable[int]) -> None:
        """Run some feeds in float as far as `values`. Held-out ones run to the end, which saves `evaluate` a sweep."""
        job, executor = self._job, self._job.executor(quantized=False)
        self._follow_graph()
        held_out, outputs = set(map(id, job.held_out().batches)), _with_held_values(job.graph, self._shown())
        for index in feeds:
            batch = job.samples.batches[index]
            self._run_in_float(executor, batch, outputs if id(batch) in held_out else [], values, watch(index))

    def _follow_graph(self) -> None:
        """Forget the float outputs if the graph has changed."""
        state = [*graph_state(self._job.graph), self._job.original]
        if not same_objects(state, self._graph_state):
            self._graph_state, self._float_values, self._room = state, {}, _ROOM

    def _in_float(self, executor: Executor, batch: Batch, names: list[str]) -> dict[str, Any]:
        _, known = self._float_values.get(id(batch), (batch, {}))
        if known.keys() >= set(names):
            return {name: known[name] for name in names}
        return self._run_in_float(executor, batch, names)

    def _run_in_float(
        self, executor: Executor, batch: Batch, kept: list[str], others: Iterable[str] = (), watch: Watch | None = None
    ) -> dict[str, Any]:
        def observe(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            if watch:
                watch(operation, inputs, list(outputs))  # what it replaced would pass for the float model's

        feed = batch.read()
        with torch.no_grad():
            values = executor.run(feed, [*kept, *others], watch=observe)
            values = self._as_original(feed, {name: values[name] for name in kept})
        sizes = [value.untyped_storage().nbytes() if isinstance(value, Tensor) else _ROOM for value in values.values()]
        is_untouched = any(batch is other for other in self._job.untouched.batches)  # a share of all, and run once
        if kept and not is_untouched and sum(sizes) < self._room:
            self._float_values[id(batch)] = batch, values
            self._room -= sum(sizes)
        return values


def compare(
    reference: Executor, other: Executor, feeds: Iterable[Values], names: Iterable[str] | None = None
) -> dict[str, Sqnr]:
    """Run two executors side by side, and measure the SQNR of the outputs or of the named values."""
    measures = {name: Sqnr() for name in (reference.graph.outputs if names is None else names)}
    wanted = _with_held_values(reference.graph, measures)
    with torch.no_grad(), other.frozen():
        for feed in feeds:
            expected = reference.run(feed, wanted)
            found = _run_beside(other, feed, expected, measures)
            for name, sqnr in measures.items():
                sides = [value if isinstance(value, list) else [value] for value in (expected[name], found[name])]
                for before, after in zip(*sides, strict=False):
                    if isinstance(before, Tensor):
                        sqnr.accumulate(without_padding(feed, before), without_padding(feed, after))
    return measures


def _with_held_values(graph: Graph, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*names, *held_values(graph)]))


def _run_beside(executor: Executor, feed: Values, expected: Values, names: Collection[str]) -> dict[str, Any]:
    """The named values, given the float model's `held_values`, without which the two would compute other things."""
    held = {name: value for name, value in expected.items() if name not in names and executor.graph.producer(name)}
    return executor.run({**feed, **held}, names)
