"""The guard of `int8`: where an output is too noisy, give the few layers to blame a more accurate format."""

from __future__ import annotations

from dataclasses import dataclass

from qcore.builtin.accuracy.blame import RANK, STEPS, Blame
from qcore.builtin.accuracy.fidelity import Fidelity
from qcore.errors import check_counts
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.pipeline.recipe import Recipe
from qcore.quant.config import QuantConfig
from qcore.quant.rules import Rule

#: The passes whose work depends on the formats.
_REDONE = ("place", "calibrate", "balance-rounding", "bias-correction")
#: Clearing the floor by less than this many dB is close enough.
_SLACK = 0.3
_BISECTIONS = 3


@dataclass(frozen=True)
class StepBack:
    """Raise every output to the recipe's `min_sqnr`, by the steps that remove most noise for least time and size.

    A layer whose format the recipe pins is left alone.
    """

    #: The most times that blame is measured. After that every layer that may is stepped back.
    rounds: int = 6
    #: Once the first check fails, how many samples the outputs are judged on.
    samples: int = 64

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds, samples=self.samples)

    def run(self, job: Job) -> None:
        if job.recipe.min_sqnr is None or job.data is None or not _shortfalls(job):
            return
        job.check_samples = max(job.check_samples, self.samples)
        if not (shortfalls := _shortfalls(job)):
            return
        culprit = max(shortfalls, key=shortfalls.__getitem__)
        cause = f'"{culprit}" had {job.check()[culprit].worst:.1f} dB'
        free = {
            op for op, wish in job.requested_formats().items() if not (wish.weights.pinned or wish.activations.pinned)
        }
        taken: dict[Operation, str] = {}
        for attempt in range(self.rounds + 2):
            if not (shortfalls := _shortfalls(job)) or not free.intersection(job.layers()):
                break
            if attempt >= self.rounds:
                last = "float arithmetic" if attempt == self.rounds else "float"
                quantized = (op for op in free if job.config.mode(job.graph, op) != "float")
                moves = [{op: last for op in quantized if RANK.get(taken.get(op, ""), -1) < RANK[last]}]
            else:
                blame = Blame(job, list(shortfalls), free, taken)
                if attempt == 0 and _scale_channels(job, blame.noisy_inputs()):
                    continue
                # Estimates are rough, so later rounds aim further past the floor.
                moves = blame.choose(10 ** (-(max(shortfalls.values()) + 0.1 * 2**attempt) / 10))
            taken |= _take_fewest(job, moves, cause)
        job.details["step-back"] = {operation.name: step for operation, step in taken.items()}


def _assured(measure: Fidelity) -> float:
    """The SQNR that other samples can be expected to reach too."""
    return measure.worst - min(2 * measure.uncertainty, 2.5)


def _shortfalls(job: Job) -> dict[str, float]:
    """By how many dB each value that is judged falls short, if it does."""
    measures, floor = job.check(), job.recipe.min_sqnr or 0.0
    return {name: gap for name in job.judged() if (gap := floor - _assured(measures[name])) > 0}


def _spare(job: Job) -> float:
    """By how many dB the worst value clears the floor."""
    return min(_assured(job.check()[name]) for name in job.judged()) - (job.recipe.min_sqnr or 0.0)


def _scale_channels(job: Job, layers: list[Operation]) -> bool:
    """Try the remedy that keeps a layer's kernel, on gains too small for the recipe's own run of it."""
    inputs = [operation.inputs[0] for operation in layers]
    if layers:
        job.run_pass("scale-channels", layers=[operation.name for operation in layers], min_gain=0.3)
    if changed := inputs != [operation.inputs[0] for operation in layers]:
        _redo(job)
    return changed


def _take_fewest(job: Job, moves: list[dict[Operation, str]], cause: str) -> dict[Operation, str]:
    """Take all the moves. If that is more than enough, bisect for fewer of the first that are enough too."""
    before = job.recipe, job.config

    def attempt(count: int) -> tuple[dict[Operation, str], Recipe, QuantConfig]:
        job.recipe, job.config = before
        steps = {operation: step for move in moves[:count] for operation, step in move.items()}
        _apply(job, steps, cause)
        return steps, job.recipe, job.config

    too_few, enough, best = 0, len(moves), attempt(len(moves))
    spare = _spare(job)
    for _ in range(_BISECTIONS):
        if spare < _SLACK or enough - too_few < 2:
            break
        trial = attempt(middle := (too_few + enough) // 2)
        if _spare(job) < 0:
            too_few = middle
        else:
            enough, best, spare = middle, trial, _spare(job)
    steps, job.recipe, job.config = best
    return steps


def _apply(job: Job, steps: dict[Operation, str], cause: str) -> None:
    for step, (weights, activations) in STEPS.items():
        if names := tuple(sorted(operation.name for operation, chosen in steps.items() if chosen == step)):
            reason = f"stepped back to {step}, as {cause}"
            rule = Rule(names, weights=weights, activations=activations, reason=reason, optional=True, automatic=True)
            job.recipe = job.recipe.with_rules(rule)
    if steps:
        _redo(job)


def _redo(job: Job) -> None:
    history = list(job.history)
    for name in (name for name in _REDONE if name in history):
        job.run_pass(name)
    job.history = history
