"""Judging a pass's work on the whole model, on the samples that the summary is about."""

from __future__ import annotations

import math
from typing import Any

import qcore

#: In dB: however much the samples differ, a model that loses more than this is rolled back.
_MOST_DOUBT = 1.0


def hold_back(job: qcore.Job, steps: int | None) -> tuple[qcore.Samples, qcore.Samples]:
    """Samples to fit on, and about an eighth to judge on, to which the job's checks now keep. One feed is both."""
    size = job.samples.size
    eighth = max(size // 8, min(size // 4, 4), 1)
    job.check_samples = min(job.check_samples, eighth, job.evaluator.enough_samples(4 * eighth, 2))  # few long texts
    held = job.held_out()
    training = qcore.Samples([*job.samples.without(held).batches, *job.synthetic.batches])
    return training[:steps] or held, held


def verdict(before: float, after: float, doubt: float = 0.0) -> dict[str, Any]:
    """The loss may grow by `doubt` dB. JSON has no NaN, so a loss that is not finite is None."""
    is_worse = not math.isfinite(after) or after > before * 10 ** (min(doubt, _MOST_DOUBT) / 10)
    losses = {key: loss if math.isfinite(loss) else None for key, loss in (("before", before), ("after", after))}
    return losses | {"outcome": "rolled back" if is_worse else "kept"}


def sentence(name: str, before: float, after: float, *, kept: bool, held_back: int) -> str:
    """What a pass did. It gives no output's figure, which later passes move and the summary alone states."""
    noun = "sample" if held_back == 1 else "samples"
    samples = f"{held_back} held-back {noun}" if held_back else "the one batch that it was fitted on"
    if not kept:
        return f"{name} was rolled back, as it made the outputs worse on {samples}"
    if not (before and after and math.isfinite(before)):
        return f"{name} had no error in a float output to be judged by"
    gain = 10 * math.log10(before / after)
    return f"{name} {'gained' if gain >= 0 else 'lost'} {abs(gain):.1f} dB on {samples}"
