"""The guard: where an output is not good enough, mend what costs nothing, and then step the fewest layers back."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from qcore.accuracy.budget import FEWEST_CHECKED, enough_samples
from qcore.accuracy.judge import OutputJudge
from qcore.accuracy.scorecard import Scorecard
from qcore.accuracy.search.search import FormatSearch
from qcore.accuracy.search.tradeoff import Choice
from qcore.builtin.accuracy.mending import refit_ranges, scale_channels, undo_harmful_passes
from qcore.errors import check_counts
from qcore.pipeline.job import Job
from qcore.pipeline.recipe import Recipe
from qcore.quant.config import QuantConfig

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
    measured, so the number of sweeps does not grow with the depth.

    A layer whose format the recipe pins, or a pass has set, is left alone, and the summary warns. What other passes
    chose stays, except at the ports whose format changes. A pass with `repeat(job, operations)` is called again for
    those operations. One with `revocable = True` may have its codes and corrections taken back, where the model is
    better without them or an earlier layer has changed.
    """

    #: The most mixes of formats that are measured, once one is good enough.
    rounds: int = 2
    #: How many samples the outputs are judged on. Of long texts, 64 tokens count as one.
    samples: int = 32

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds, samples=self.samples)

    def run(self, job: Job) -> None:
        if job.data is None or not isinstance(judge := job.judge, OutputJudge):
            return
        job.check_samples = max(job.check_samples, enough_samples(job, self.samples, FEWEST_CHECKED))
        if judge.scores().headroom() >= 0:
            return
        undo_harmful_passes(job, judge)
        if judge.scores().headroom() < 0:
            refit_ranges(job, judge)
        search = _search(job, judge)
        if search and scale_channels(job, search.noisy_inputs()):
            search = _search(job, judge)
        if search:
            self._climb(job, judge, search)

    def _climb(self, job: Job, judge: OutputJudge, search: FormatSearch) -> None:
        card, steps = judge.scores(), search.ladder(job.target)
        weakest = card.weakest()
        cause = f'"{weakest.name}" had {weakest.brief()}' if weakest else ""
        trials: list[tuple[Choice, Recipe, QuantConfig, Scorecard]] = [(search.present, job.recipe, job.config, card)]

        def measure(choice: Choice) -> float:
            rules = search.rules(choice, lambda step: f"stepped back to {steps[step].reason or step}, as {cause}")
            search.apply(job, [replace(rule, automatic=True) for rule in rules])
            log.info("%d steps back leave %.1f dB in hand", len(search.changes(choice)), judge.scores().headroom())
            trials.append((choice, job.recipe, job.config, judge.scores()))
            return judge.scores().headroom()

        # To leave an NPU is never negligible, nor worth a floor that is missed anyway.
        negligible = 0.0 if job.target.whole_graph else _NEGLIGIBLE
        passed = search.climb(
            search.present, card.headroom(), measure, trials=self.rounds, slack=_SLACK, negligible=negligible
        )
        if not passed and job.target.whole_graph:
            trials = [trial for trial in trials if "float" not in search.changes(trial[0]).values()]
        best = max(trials, key=lambda trial: (trial[0] is passed, trial[3].headroom()))
        choice, job.recipe, job.config, card = best
        judge.remember(card)
        job.details["step-back"] = {name: steps[step].reason or step for name, step in search.changes(choice).items()}


def _search(job: Job, judge: OutputJudge) -> FormatSearch | None:
    """None if the outputs are good enough, or the recipe pins every layer."""
    requests = job.requested_formats()
    pinned = {op for op, requested in requests.items() if requested.weights.pinned or requested.activations.pinned}
    if judge.scores().headroom() >= 0 or pinned.issuperset(job.layers()):
        return None
    samples = job.held_out().subset(enough_samples(job, _RANKING_SAMPLES))
    return FormatSearch(job, FormatSearch.ladder(job.target), samples, judge.scores(), objective="both", fixed=pinned)
