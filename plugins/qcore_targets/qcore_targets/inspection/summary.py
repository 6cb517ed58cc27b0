"""The pass `partitions`, which every chip's table asks for: what the summary says about the chip."""

from __future__ import annotations

import logging
import shlex
from dataclasses import dataclass, replace

import qcore
from qcore_targets.inspection.partitions import Partitioning
from qcore_targets.inspection.picture import draw
from qcore_targets.inspection.remedies import find_remedies, for_accuracy

log = logging.getLogger(__name__)


def open_shapes(job: qcore.Job, *, batch: bool) -> str | None:
    """A sentence on the inputs whose sizes an NPU needs, and does not get. With `batch`, an open batch is enough."""
    if not job.target.whole_graph or "fix-shapes" in (*job.pending, *job.history):
        return None
    for name, kind in job.graph.inputs.items():
        if kind.shape is None or not all(isinstance(size, int) for size in kind.shape[0 if batch else 1 :]):
            return f'{job.target.name} needs every size, but "{name}" is {kind}; fix them with --input-shape'
    return None


@dataclass(frozen=True)
class Partitions:
    """Say what leaves the chip, what a step back to float has cost, and which options would serve the chip better."""

    def validate(self, job: qcore.Job) -> None:
        if job.recipe.quantizes and (sentence := open_shapes(job, batch=False)):
            log.warning(sentence)
            job.warnings.append(sentence)

    def picture(self, job: qcore.Job) -> str | None:
        """As SVG for a report, where the backend is an NPU's."""
        partitions = job.details.get("partitions")
        return draw(partitions) if partitions and job.target.whole_graph else None

    def run(self, job: qcore.Job) -> None:
        if not job.config.quantizers():
            return
        now = Partitioning.of_job(job)
        job.details["partitions"] = now.to_dict()
        # An operation with a reason keeps its name in the file, so that verify can name it too.
        job.config.reasons = {operation.name: reason for operation, reason in now.reasons.items()} | job.config.reasons
        if job.target.whole_graph and job.data:
            job.notes += _on_the_chip(job, now)
        fell_short = job.data and (job.details.get("step-back") or job.evaluator.evaluate().failures())
        if fell_short and (flags := for_accuracy(job)):
            words = shlex.join(word for flag in flags for word in flag)
            job.notes.append(f"For more accuracy in {job.target.name}'s fastest formats, try {words}")


def _on_the_chip(job: qcore.Job, now: Partitioning) -> list[str]:
    notes, remedies = [f"{now.headline()}."], find_remedies(job, now)
    if sentence := _cost_of_stepping_back(job, now):
        notes.append(sentence)
    if remedies.partitions < now.count and remedies.flags:
        words = shlex.join(word for flag in remedies.flags for word in flag)
        notes.append(f"The partitions would fall to {remedies.partitions} with {words}")
    if now.reasons:
        notes.append('"qcore inspect" lists what leaves the chip, and why.')
    if (sentence := open_shapes(job, batch=True)) and sentence not in job.warnings:
        notes.append(f"{sentence}.")
    return notes


def _cost_of_stepping_back(job: qcore.Job, now: Partitioning) -> str | None:
    if not job.details.get("step-back"):
        return None
    asked = replace(job.recipe, rules=tuple(rule for rule in job.recipe.rules if not rule.automatic))
    before = Partitioning.of_job(job, replace(job, recipe=asked).plan())
    if not (moved := now.reasons.keys() - before.reasons.keys()):
        return None
    work, info = job.work(), job.value_info()
    share = sum(work[operation].products for operation in moved) / (sum(item.products for item in work.values()) or 1)
    handed = sum(info[name].elements for name in now.crossings if name in info)
    others = "--recipe w8a16 or --skip step-back" if "16-bit" in job.target.fallbacks else "--skip step-back"
    return (
        f"For accuracy, step-back moved {len(moved)} operations with {share:.0%} of the multiplications to the CPU. "
        f"That took the partitions from {before.count} to {now.count}, and for each sample {handed:,.0f} numbers pass "
        f"between the chip and the CPU. To keep them on the chip, use {others}."
    )
