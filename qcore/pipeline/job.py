"""What a pass is given: the graph, its config, the samples, and the means to run and place it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from qcore.errors import InputError
from qcore.execute.executor import Executor, Watch
from qcore.execute.precision import full_precision
from qcore.execute.probe import made_up_feed, probe
from qcore.execute.processes import ProcessGroup
from qcore.execute.samples import Feed, Samples
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation, ValueInfo
from qcore.graph.paging import check_unchanged
from qcore.pipeline.checkpoints import Checkpoints
from qcore.pipeline.evaluator import Evaluator, compare
from qcore.pipeline.passes import Pass, Placing, Revocable, build_pass
from qcore.pipeline.recipe import Recipe
from qcore.pipeline.scorer import Scorer
from qcore.pipeline.sqnr import EXACT_DB
from qcore.pipeline.states import graph_state, same_objects
from qcore.pipeline.trial import Trial
from qcore.plugin.entries import STAGES, ObserverEntry, PassEntry
from qcore.plugin.registry import Registry
from qcore.progress import bar, working_on
from qcore.quant import rules
from qcore.quant.config import QuantConfig
from qcore.quant.costs import Work, measure_work
from qcore.quant.observer import Observer
from qcore.quant.target import Target

T = TypeVar("T")
log = logging.getLogger(__name__)

#: How many samples are never held out, and how many at most are.
_FITTING_SAMPLES, _HELD_SAMPLES = 32, 64
#: Samples enough to reach most branches of a model that has some.
_BRANCH_SAMPLES = 64
#: Rewrites whose error stays above this, in dB, cannot matter beside that of quantizing.
_SAME_FUNCTION_DB = 50.0
#: A larger model is not worth keeping twice for its timing, in which a few more operations hardly count.
_MOST_BASELINE_BYTES = 128 << 20


@dataclass
class Job:
    """One quantization in progress. A pass edits `graph` or `config` in place, or assigns a new one.

    `pending`, `earlier` and `run_through` are for whoever drives the job, and no pass needs them.
    """

    graph: Graph
    recipe: Recipe
    target: Target
    registry: Registry
    config: QuantConfig = field(default_factory=QuantConfig)
    #: The samples that passes work with, mixed, or None if the user gave none. `samples` raises then.
    data: Samples | None = None
    device: torch.device | None = None
    #: The processes that share the work.
    team: ProcessGroup = field(default_factory=ProcessGroup)
    #: JSON data that passes want in the result and in `--json`, each under its own name.
    details: dict[str, Any] = field(default_factory=dict)
    #: Sentences for the summary.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The backend, as `NAME[:key=value,…]`.
    backend: str = ""
    #: The passes that have finished, and those still to run, in order.
    history: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    #: The report of the saved run that this job continues.
    earlier: dict[str, Any] = field(default_factory=dict)
    #: The number of samples that the outputs are measured on.
    check_samples: int = 32
    #: Samples that a pass has made up. Tuning fits on them too, and nothing is judged on them.
    synthetic: Samples = field(default_factory=Samples)
    #: What scores the written file against labels, if the user gave any.
    scorer: Scorer | None = None
    #: All the samples as they were read, in their order: for their count, their shapes, or to start another job.
    given: Samples = field(default_factory=Samples)
    #: Those that are set apart for the final measurement, and that no pass may use. Empty if none can be spared.
    untouched: Samples = field(default_factory=Samples)
    #: The numbers of the samples whose inputs stand out.
    unusual: set[int] = field(default_factory=set)
    #: The numbers of those that are many times larger than the rest. Some are always held out.
    odd: set[int] = field(default_factory=set)
    #: The model as it was given, if passes have changed what it computes in float. Outputs are judged against it.
    original: Graph | None = None
    #: The same if they added operations, which the float model that the file is timed against must not pay for.
    baseline: Graph | None = None
    #: Where a pass keeps finished work, from which a run that was stopped goes on.
    checkpoints: Checkpoints = field(default_factory=Checkpoints, repr=False)
    #: For each `Revocable` pass that has run, the config before it and after it.
    revocable: dict[str, tuple[QuantConfig, QuantConfig]] = field(default_factory=dict, init=False, repr=False)
    _running: str = field(default="", init=False, repr=False)
    _probed: tuple[object, dict[str, ValueInfo]] = field(default=(None, {}), init=False, repr=False)

    @cached_property
    def evaluator(self) -> Evaluator:
        """What measures the accuracy, for every pass and command alike."""
        return Evaluator(self)

    def trial(self, samples: Samples | None = None, *, measure_first: bool = True) -> Trial:
        """Try a change: `with job.trial() as trial:` undoes what its block did, unless that calls `trial.keep()`.

        `trial.before` and `trial.after` are the figures on `samples`, by default the held-out ones, and `trial.gain`
        their difference in dB. A block that needs no `before` saves a sweep with `measure_first=False`.
        """
        return Trial(self, samples, measure_first=measure_first)

    @property
    def samples(self) -> Samples:
        """All but the `untouched` samples. Without any it raises an `InputError`, which asks the user for them."""
        if self.data is None:
            user = f'the pass "{self._running}" of ' if self._running else ""
            raise InputError(f'{user}the recipe "{self.recipe.name}" needs samples; give them with --data')
        return self.data

    def executor(self, quantized: bool = True) -> Executor:
        """A new executor of the graph, with the config or in float."""
        return Executor(self.graph, self.config if quantized else None, registry=self.registry, device=self.device)

    def as_given(self) -> Graph:
        """The graph that gives the right outputs: the `original` if there is one, unless the model was ended early."""
        if self.original and self.original.outputs.keys() == self.graph.outputs.keys():
            return self.original
        return self.graph

    def progress(self, items: Iterable[T], description: str) -> tqdm[T]:
        """Iterate behind a progress bar on a terminal. Off one, a long command logs the share done and time left."""
        return bar(items, description, quiet=not self.team.leads)

    def layers(self, patterns: Sequence[str] = ()) -> list[Operation]:
        """The operations with weights, at any depth, that match the patterns if any. Each pattern must match."""
        chosen, weights = set(rules.match(self.graph, patterns)), self.executor(quantized=False).weights
        return [
            operation for operation in self.graph.walk() if weights(operation) and (not patterns or operation in chosen)
        ]

    def requested_formats(self) -> dict[Operation, rules.RequestedFormat]:
        """What the recipe's rules ask for each operation."""
        return rules.requested_formats(self.graph, self.recipe.all_rules, set(self.layers()))

    def excluded(self) -> set[Operation]:
        """The operations whose weights a rule keeps in float, and that no pass should therefore change."""
        keeping = rules.requested_formats(
            self.graph, [rules.Rule(weights=rules.Format(True)), *self.recipe.rules], set(self.layers())
        )
        return {operation for operation, requested in keeping.items() if not requested.weights.quantize}

    def value_info(self) -> dict[str, ValueInfo]:
        """The type and shape of each value on the first samples; without samples, those of the constants.

        A source that was quantized already is placed without samples, and so is run on a made-up one.
        It walks the graph to see whether they still hold, so ask once, outside any loop over operations.
        """
        operations, shapes = self.graph.walk(), [tensor.shape for tensor in self.graph.constants.values()]
        state = [(operation, operation.inputs, operation.outputs) for operation in operations], shapes
        if state != self._probed[0]:
            # Only other samples can reach other branches.
            feeds = self.data and self.data.subset(
                _BRANCH_SAMPLES if any(operation.bodies for operation in operations) else 1
            )
            batches: Iterable[tuple[Feed, int]] = zip(feeds, feeds.sizes, strict=True) if feeds else ()
            if not feeds and self.graph.annotations.grids:
                batches = [(made_up_feed(self.graph), 1)]
            self._probed = state, probe(self.executor(quantized=False), batches)
        return self._probed[1]

    def work(self) -> dict[Operation, Work]:
        """The size of each operation's task, for `target.costs`."""
        info, weights = self.value_info(), self.executor(quantized=False).weights
        return {operation: measure_work(operation, weights(operation), info) for operation in self.graph.walk()}

    def plan(self, *extra: rules.Rule) -> QuantConfig:
        """The formats that placement would give the graph as it is now, under any extra rules, without scales."""
        entries = [entry for entry in self.registry.entries(PassEntry) if entry.stage == "place"]
        listed = [entry.name for entry in entries if entry.name in self.recipe.passes and not entry.implied]
        for name in [*listed, *(entry.name for entry in entries if entry.implied)]:
            if isinstance(step := self.build_pass(name), Placing):
                return step.plan(self, [*self.recipe.all_rules, *extra])
        raise InputError('no pass of the stage "place" has a method plan(job, rules)')

    def observer(self, text: str) -> Observer:
        """A new observer, from `NAME[:key=value,…]`."""
        observer: Observer = self.registry.build(ObserverEntry, text)
        return observer

    def build_pass(self, name: str, **settings: Any) -> Pass:
        """A pass with the recipe's options for it, and these over them."""
        return build_pass(name, {**self.recipe.passes.get(name, {}), **settings}, self.registry)

    def run_pass(self, name: str, /, **settings: Any) -> None:
        """Run any registered pass. Placing and calibrating again keeps the scales that still fit."""
        step, outer = self.build_pass(name, **settings), self._running
        log.info("running %s", name)
        self._running = name
        place = f"pass {len(self.history) + 1} of {len(self.history) + 1 + len(self.pending)}"
        try:
            check_unchanged(self.graph.constants.values())
            before = self.config.copy() if isinstance(step, Revocable) and step.revocable else None
            with full_precision(), working_on(name if outer else f"{name} ({place})", quiet=not self.team.leads):
                step.run(self)
            if before:
                self.revocable[name] = before, self.config.copy()
        except Exception as error:
            error.add_note(f'in the pass "{name}", after {", ".join(self.history) or "no other"}')
            raise
        finally:
            self._running = outer
        self.history.append(name)

    @full_precision()
    def run_through(self, stage: str) -> None:
        """Run the pending passes up to the end of a stage."""
        for current in STAGES[: STAGES.index(stage) + 1]:
            if current == "transform" and self._is_next(current) and self.data:
                self._run_transforms()
            else:
                self._run_stage(current)

    def _is_next(self, stage: str) -> bool:
        if not self.pending:
            return False
        return STAGES.index(self.registry.get(PassEntry, self.pending[0]).stage) <= STAGES.index(stage)

    def _run_stage(self, stage: str) -> None:
        while self._is_next(stage):
            self.run_pass(self.pending.pop(0))

    def _run_transforms(self) -> None:
        """Keep the graph as it was if these passes make it another model, so that their error counts too."""
        state, done, original = graph_state(self.graph), len(self.history), self.graph.copy()
        self._run_stage("transform")
        if same_objects(state, graph_state(self.graph)) or original.inputs != self.graph.inputs:
            return
        if len(self.graph.walk()) > len(original.walk()) and original.weight_bytes() <= _MOST_BASELINE_BYTES:
            self.baseline = original
        outputs = [name for name in self.judged() if name in original.outputs]  # inner values may be rescaled
        before = Executor(original, registry=self.registry, device=self.device)
        errors = compare(before, self.executor(quantized=False), self.held_out().subset(1), outputs)
        if (least := min((sqnr.worst for sqnr in errors.values()), default=EXACT_DB)) < _SAME_FUNCTION_DB:
            self.original = self.original or original
            passes = ", ".join(self.history[done:])
            self.notes.append(f"After {passes} the float model has {least:.1f} dB; the figures include that error.")

    def sweep(
        self, values: Sequence[str], watch: Callable[[int], Watch], description: str, feeds: Sequence[int] | None = None
    ) -> None:
        """Run this process's share of the samples in float as far as `values`, each feed under `watch(its index)`.

        A watch only observes here. `feeds` are the indices of those to run, if not all.
        """
        own = self.team.share(range(len(self.samples)) if feeds is None else feeds)
        self.evaluator.sweep(values, watch, self.progress(own, description))

    def _reserved(self) -> Samples:
        """The samples that no pass fits anything to. There are none if there is only one feed."""
        samples = self.samples
        spare = samples.size - min(_FITTING_SAMPLES, samples.size // 2)
        return samples[:-1].first(min(spare, max(_HELD_SAMPLES, self.check_samples)))

    def held_out(self) -> Samples:
        """The samples that passes check the outputs on. A single feed must serve for fitting too."""
        return (self._reserved() or self.samples).first(self.check_samples)

    def fitting(self, count: int) -> Samples:
        """About `count` samples for a pass to fit on, none of which is held out."""
        return self.samples.without(self._reserved()).subset(count)

    def judged(self) -> list[str]:
        """The values that must stay accurate: the float outputs, or what a discrete output is chosen by."""
        return self.evaluator.judged()
