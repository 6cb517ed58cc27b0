"""The interface of a scorer: figures against the truth, where a metric has only the float model to go by."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from qcore.pipeline.evaluator import Run

if TYPE_CHECKING:
    from qcore.pipeline.job import Job


class Scorer(Protocol):
    """Labelled samples of its own. A pass sets `job.scorer`, and the report gives the figures as "labels"."""

    def score(self, job: Job, run: Run) -> dict[str, Any]:
        """JSON data on the float model and the quantized one. It has the summary's "text", and "warnings"."""
