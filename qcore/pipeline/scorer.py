"""The interface of a scorer: figures against the truth, where a metric has only the float model to go by."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from qcore.execute.samples import Samples
from qcore.pipeline.evaluator import Run

if TYPE_CHECKING:
    from qcore.pipeline.job import Job


class Scorer(Protocol):
    """Labelled samples of its own. A pass sets `job.scorer`, and the report gives the figures as "labels"."""

    def score(self, job: Job, run: Run, reference: Run, used: Samples | None) -> dict[str, Any]:
        """JSON data on the quantized model and the float one, with the summary's line as "text", and "warnings".

        `used` are the samples that made the model, or None if they are not known.
        """
