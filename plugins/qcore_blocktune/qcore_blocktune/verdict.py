"""Judging a pass's work on the whole model, by the job's judge and on the samples that the summary is about."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import qcore

#: In dB: however much the samples differ, a model that loses more than this is rolled back.
_MOST_DOUBT = 1.0


def hold_back(job: qcore.Job, steps: int | None) -> tuple[qcore.Samples, qcore.Samples]:
    """Samples to fit on, and about an eighth to judge on, to which the job's checks now keep. One feed is both."""
    size = job.samples.size
    job.check_samples = min(job.check_samples, max(size // 8, min(size // 4, 4), 1))
    held = job.held_out()
    training = qcore.Samples([*job.samples.without(held).batches, *job.synthetic.batches])
    return training[:steps] or held, held


@dataclass(frozen=True)
class Standing:
    """How good the model is at one moment."""

    #: The mean share of noise in the outputs. A task's metric counts as the share that is as far from the floor.
    loss: float
    #: The standard error of the loss, in dB.
    doubt: float

    @classmethod
    def of(cls, job: qcore.Job) -> Standing:
        card = job.judge.scores()
        judged = [score for score in card.scores.values() if score.judged and score.fidelity.is_float]
        measures = {score.name: _loss_and_doubt(score, card.unit) for score in judged}
        loss = sum(loss for loss, _ in measures.values()) / max(len(measures), 1)
        doubt = min((doubt for _, doubt in measures.values()), default=0.0)
        return cls(loss, doubt)

    @property
    def slack(self) -> float:
        """The factor by which the loss can grow without these samples showing it."""
        return float(10 ** (min(self.doubt, _MOST_DOUBT) / 10))


def _loss_and_doubt(score: Any, unit: float) -> tuple[float, float]:
    metric = score.metric
    if not score.has_task or score.least_sqnr is not None:
        return 10 ** (-score.fidelity.worst / 10), score.fidelity.uncertainty
    doubt = 10 * metric.power * math.log10(1 + metric.uncertainty / metric.mean) if metric.mean else 0.0
    return unit * (metric.mean / metric.tolerance) ** metric.power, doubt


def is_better(after: float, before: float) -> bool:
    return math.isfinite(after) and not after > before


def verdict(before: float, after: float, slack: float = 1.0) -> dict[str, Any]:
    """The loss may grow by the factor `slack`. JSON has no NaN, so a loss that is not finite is None."""
    losses = {key: loss if math.isfinite(loss) else None for key, loss in (("before", before), ("after", after))}
    return losses | {"outcome": "kept" if is_better(after, before * slack) else "rolled back"}


def sentence(name: str, before: Standing, after: Standing, *, kept: bool, held_back: int) -> str:
    """What a pass did. It gives no output's figure, which later passes move and the summary alone states."""
    samples = f"{held_back} held-back samples" if held_back else "the one batch that it was fitted on"
    if not kept:
        return f"{name} was rolled back, as it made the outputs worse on {samples}"
    if not (before.loss and after.loss and math.isfinite(before.loss)):
        return f"{name} had no error in a float output to be judged by"
    gain = 10 * math.log10(before.loss / after.loss)
    return f"{name} {'gained' if gain >= 0 else 'lost'} {abs(gain):.1f} dB on {samples}"
