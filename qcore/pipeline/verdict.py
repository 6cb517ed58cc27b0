"""Passed, lossy or failed: what the figures of a model come to, and what to try next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from qcore.execute.samples import Samples
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job

#: Whoever asks for this many bits or fewer has chosen to lose accuracy.
_LOSSY_BITS = 6

Outcome = Literal["passed", "lossy", "failed"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    #: A sentence for each thing that kept it from passing.
    reasons: Sequence[str] = ()


@dataclass(frozen=True)
class Advice:
    """What the summary says after a verdict that is no pass."""

    #: The operations, or integer inputs and outputs, to blame: the worst first, each with its share of the noise.
    blamed: Sequence[tuple[str, float]] = ()
    #: What to try next: flags, or a few words.
    remedies: Sequence[str] = ()


class Adviser(Protocol):
    """It is asked when a model misses a limit."""

    def advise(self, job: Job, verdict: Verdict, evaluation: Evaluation, samples: Samples) -> Advice:
        """`evaluation` has the figures on `samples`. The job must stay as it is."""


def judge(job: Job, evaluation: Evaluation) -> Verdict:
    """A miss is only lossy if the limit is the usual one, the user chose to lose accuracy, and the model is of use."""
    failures = evaluation.failures()
    if not failures:
        return Verdict("passed")
    is_chosen = job.recipe.lossy or has_few_bits(job)
    is_fatal = evaluation.ruined or evaluation.missed_asked_bound
    return Verdict("lossy" if is_chosen and not is_fatal else "failed", failures)


def has_few_bits(job: Job) -> bool:
    return any(quantizer.spec.bits <= _LOSSY_BITS for quantizer in job.config.quantizers())
