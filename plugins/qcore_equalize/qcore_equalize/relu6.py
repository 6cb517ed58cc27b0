"""Swapping ReLU6 for Relu, the one rewrite here that can cost accuracy, and saying what it cost."""

from __future__ import annotations

from typing import Any

from qcore import Executor, Job
from qcore.accuracy import compare
from qcore_equalize.groups import Group


def swap_for_relu(job: Job, groups: list[Group]) -> dict[str, Any]:
    """Drop the groups' bounds, add a note to the job, and return the details. Later checks cannot see this error."""
    original = Executor(job.graph.copy(), registry=job.registry, device=job.device)
    swapped = [clip.name for group in groups for clip in group.drop_bounds()]
    if not swapped:
        return {}
    if job.data is None:
        job.notes.append(
            f"Swapped {len(swapped)} ReLU6 for Relu, which changes the outputs; give samples to measure it."
        )
        return {"swapped": swapped}
    measures = compare(original, job.executor(quantized=False), job.held_out(), job.judged())
    ratios = {name: round(measure.worst, 1) for name, measure in measures.items()}
    cost = [f', which leaves "{name}" at {ratios[name]} dB in float' for name in sorted(ratios, key=ratios.__getitem__)]
    job.notes.append(f"Swapped {len(swapped)} ReLU6 for Relu{''.join(cost[:1])}.")
    return {"swapped": swapped, "sqnr_db": ratios}
