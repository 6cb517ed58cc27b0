"""Swapping ReLU6 for Relu, the one rewrite here that can cost accuracy, and saying what it cost."""

from __future__ import annotations

from typing import Any

from qcore import Job
from qcore_equalize.groups import Group


def swap_for_relu(job: Job, groups: list[Group]) -> dict[str, Any]:
    """Drop the groups' bounds, add a note to the job, and return the details. Later checks cannot see this error."""
    with job.trial(measure_first=False) as trial:
        swapped = [clip.name for group in groups for clip in group.drop_bounds()]
        trial.keep()
    if not swapped:
        return {}
    if job.data is None:
        job.notes.append(
            f"Swapped {len(swapped)} ReLU6 for Relu, which changes the outputs; give samples to measure it."
        )
        return {"swapped": swapped}
    ratios = {name: round(sqnr.worst, 1) for name, sqnr in trial.float_error().items()}
    note = f"Swapped {len(swapped)} ReLU6 for Relu"
    if ratios:
        weakest = min(ratios, key=ratios.__getitem__)
        note += f', which leaves "{weakest}" at {ratios[weakest]} dB in float'
    job.notes.append(f"{note}.")
    return {"swapped": swapped, "sqnr_db": ratios}
