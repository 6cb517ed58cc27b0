"""Where an output is not good enough, try the remedies that cost nothing, and then step the fewest layers back."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from qcore.accuracy.search.search import FormatSearch
from qcore.accuracy.search.steps import fallback_formats
from qcore.accuracy.search.tradeoff import Choice
from qcore.builtin.accuracy.by_file import by_file_where_it_pays
from qcore.builtin.accuracy.remedies import (
    fails_in_float,
    few_held_out,
    refit_ranges,
    scale_channels,
    undo_harmful_passes,
)
from qcore.errors import InputError, check_counts
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.pipeline.requirement import FEWEST_CHECKED
from qcore.pipeline.trial import Trial

log = logging.getLogger(__name__)

#: How many samples the noise of each layer is estimated on.
_RANKING_SAMPLES = 8
#: Clearing the floor by less than this many dB is close enough.
_SLACK = 1.0
#: Once layers must step back, accuracy that costs no more than this share of the time is taken as well.
_NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class StepBack:
    """Bring every output to its floor, by the steps that remove most noise for least time and size.

    If an output misses its floor, the pass first tries what costs little or nothing at run time:

    1. Balanced rounding or bias correction is undone, if the model is 1 dB better without it.
    2. Static ranges are chosen by `ranges-by-effect`, and kept if that gains.
    3. Noisy layers with dynamic ranges get channel scaling.

    If that is not enough, one forward and one backward sweep over 8 samples estimate every quantizer's share of the
    noise. The search of `qcore search` then takes the best steps, and measures the result. Steps that together cost
    under 1% are taken even where fewer would do. Each miss doubles the aim, and once a mix passes at most `rounds` are
    measured, so the number of sweeps does not grow with the depth. Where it is quicker and the same on every CPU, as
    for a detector in ONNX Runtime, each mix is measured by running its file. A mix that is estimated to be slower
    than float gives way to float arithmetic throughout, on weights that stay quantized.

    A layer whose format the recipe pins, or a pass has set, is left alone, and the summary warns. What other passes
    chose stays, except at the ports whose format changes. A pass with `repeat(job, operations)` is called again for
    those operations. One with `revocable = True` may have its codes and corrections taken back, where the model is
    better without them or an earlier layer has changed.
    """

    #: The most mixes of formats that are measured, once one is good enough.
    rounds: int = 2
    #: How many samples the outputs are judged on. Of long texts, 64 tokens count as one.
    samples: int = 32
    #: The share of estimated time that steps may add for the usual floor of an output whose task has a limit too, such
    #: as a classifier's. If that is not enough, they are taken only while that limit is clearly missed.
    extra_time: float | None = None

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds, samples=self.samples)
        if self.extra_time is not None and not 0 <= self.extra_time < math.inf:
            raise InputError(f'"extra_time" must be finite and at least 0, not {self.extra_time}')

    def run(self, job: Job) -> None:
        if job.data is None:
            return
        job.check_samples = max(job.check_samples, job.evaluator.enough_samples(self.samples, FEWEST_CHECKED))
        original = job.original
        if fails_in_float(job):
            job.original = None  # or every layer would step back in vain
        with by_file_where_it_pays(job):
            self._mend(job)
        job.original = original

    def _mend(self, job: Job) -> None:
        if _falls_short(job):
            undo_harmful_passes(job)
        if _falls_short(job):
            refit_ranges(job)
        search = _search(job)
        if search and scale_channels(job, search.noisy_inputs()):
            search = _search(job)
        if search and self._is_floor_too_dear(job, search):
            job.notes.append(
                f"To reach the floor would take over {self.extra_time:.0%} more time, so step-back did not aim at it."
            )
            self._climb(job, search, Evaluation.task_headroom)
        elif search:
            self._climb(job, search, Evaluation.headroom)

    def _is_floor_too_dear(self, job: Job, search: FormatSearch) -> bool:
        start = job.evaluator.evaluate()
        if self.extra_time is None or start.task_headroom() <= start.headroom():
            return False
        with job.trial() as trial:
            search.apply(job, search.rules(search.for_extra_cost(self.extra_time), str))
            return trial.after.headroom() < 0

    def _climb(self, job: Job, search: FormatSearch, room: Callable[[Evaluation], float]) -> None:
        start, steps = job.evaluator.evaluate(), fallback_formats(job.target)
        weakest = start.weakest()
        cause = f'"{weakest.name}" had {weakest.brief()}' if weakest else ""
        tried: list[tuple[Choice, Trial]] = []

        def measure(choice: Choice) -> float:
            rules = search.rules(choice, lambda step: f"stepped back to {steps[step].reason or step}, as {cause}")
            with job.trial() as trial:
                search.apply(job, [replace(rule, automatic=True) for rule in rules])
                headroom = room(trial.after)
            log.info("%d steps back leave %.1f dB in hand", len(search.changes(choice)), headroom)
            tried.append((choice, trial))
            return headroom

        # To leave an NPU is never negligible, nor worth a floor that is missed anyway.
        negligible = 0.0 if job.target.whole_graph else _NEGLIGIBLE
        passed = search.climb(
            search.present, room(start), measure, trials=self.rounds, slack=_SLACK, negligible=negligible
        )
        if passed:
            tried = [(choice, trial) for choice, trial in tried if choice is passed]
        elif job.target.whole_graph:
            tried = [(choice, trial) for choice, trial in tried if "float" not in search.changes(choice).values()]
        changes = {}
        best = max(tried, key=lambda pair: room(pair[1].after), default=None)
        if best and room(best[1].after) > room(start):
            choice, trial = best
            trial.keep()
            changes = search.changes(choice)
        job.details["step-back"] = {name: steps[step].reason or step for name, step in changes.items()}


def _falls_short(job: Job) -> bool:
    return job.evaluator.evaluate().headroom() < 0


def _search(job: Job) -> FormatSearch | None:
    """None if the outputs are good enough, or the recipe pins every layer."""
    if not _falls_short(job):
        return None
    requests = job.requested_formats()
    pinned = {op for op, requested in requests.items() if requested.weights.pinned or requested.activations.pinned}
    if pinned.issuperset(job.layers()):
        return None
    samples = few_held_out(job, _RANKING_SAMPLES)
    steps = fallback_formats(job.target)
    return FormatSearch(job, steps, samples, job.evaluator.evaluate(), objective="both", fixed=pinned)
