"""Splitting the channels that stand out on both sides of a group, where no factor can help."""

from __future__ import annotations

import heapq
import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Job, Operation
from qcore_equalize.groups import Group
from qcore_equalize.labels import PINNED, varying
from qcore_equalize.movement import POOLS, REDUCTIONS
from qcore_equalize.selection import Selection, require_at_least

log = logging.getLogger(__name__)

#: Operators that work unchanged on more channels, once their constants have them too.
_ANY_WIDTH = (
    *("Relu", "LeakyRelu", "Clip", "Abs", "Neg", "Identity", "Dropout", "BatchNormalization"),
    *("Add", "Sub", "Sum", "Mean", "Min", "Max", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Pad"),
    *POOLS,
    *REDUCTIONS,
)


def copies(upstream: Tensor, downstream: Tensor, threshold: float, ratio: float, budget: int) -> Tensor:
    """How many copies to make of each channel, `budget` more in all, to bring the widest within `ratio` of the median.

    No factor changes the product of a channel's two ranges, but n copies divide it by n (Zhao et al. 2019).
    """
    widths, counts = (upstream * downstream).sqrt(), [1] * len(upstream)
    if not widths.any():
        return torch.tensor(counts)
    goal = ratio * float(widths[widths > 0].median())
    chosen = (widths > goal) & (upstream + downstream >= threshold)
    widest = [(-width, channel) for channel, width in enumerate(widths.tolist()) if chosen[channel]]
    heapq.heapify(widest)
    for _ in range(budget):
        if not widest or -widest[0][0] <= goal:
            break
        channel = widest[0][1]
        counts[channel] += 1
        heapq.heapreplace(widest, (-float(widths[channel]) / math.sqrt(counts[channel]), channel))
    return torch.tensor(counts)


def repeated_positions(labels: Tensor, counts: Tensor) -> Tensor:
    """Indexes that repeat each run of equal labels as often as `counts` says: a flattened channel is such a run."""
    runs, lengths = labels.unique_consecutive(return_counts=True)
    pieces = torch.arange(len(labels)).split(lengths.tolist())
    return torch.cat([piece.repeat(count) for piece, count in zip(pieces, counts[runs].tolist(), strict=True)])


@dataclass(frozen=True)
class SplitChannels(Selection):
    """Duplicate the widest channels and share their weights out, without changing the float function.

    A group keeps its width if it has a grouped layer, a Reshape, a Slice, a Resize to a given size or a computed gate.
    """

    #: The most channels that a group gains, as a share of those it has.
    growth: float = 0.125
    #: A channel is split until its range is within this many times the median of its group.
    ratio: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, growth=0, ratio=1)

    def run(self, job: Job) -> None:
        excluded = job.excluded()
        groups = [group for group in self.groups(job) if _can_widen(group, excluded)]
        log.info("found %d groups that can take more channels", len(groups))
        chosen = {}
        for group, activations in self.activation_peaks(job, groups).items():
            budget = int(self.growth * (group.size - 1))
            counts = copies(*self.ranges(group, activations), self.threshold, self.ratio, budget)
            if (counts > 1).any():
                chosen[group] = counts
        swaps = self.swap_relu6(job, list(chosen))
        before = _weight_count(job)
        for group, counts in chosen.items():
            _split(group, counts)
        job.graph.prune()
        added = sum(int((counts - 1).sum()) for counts in chosen.values())
        grown = _weight_count(job) / before - 1 if added else 0.0
        job.details["split-channels"] = {"groups": len(chosen), "channels": added, "growth": round(grown, 4), **swaps}
        if added:
            job.notes.append(f"Splitting added {added} channels and {grown:.1%} to the weights.")


def _weight_count(job: Job) -> int:
    return sum(layer.weight.numel() for layer in job.executor().layers())


def _can_widen(group: Group, excluded: set[Operation]) -> bool:
    if group.operations("gain") or any(layer.attributes.get("group", 1) > 1 for layer in group.layers):
        return False
    if not excluded.isdisjoint(group.operations("neutral")):
        return False
    one_axis = all(len(varying(labels)) == 1 for labels in group.values.values())
    return one_axis and all(_takes_any_width(group, operation) for operation in group.crossed)


def _takes_any_width(group: Group, operation: Operation) -> bool:
    if operation.kind in ("Mul", "Div", "PRelu"):  # a computed gate would need more channels too
        return any(name in group.graph.constants for name in operation.inputs)
    if operation.kind in ("Resize", "Upsample"):
        return not operation.input(3)
    if operation.kind == "Concat" and operation.outputs[0] in group.values:
        labels = group.values[operation.outputs[0]].flatten()  # equal neighbours would be taken for one channel
        return not ((labels[1:] == labels[:-1]) & (labels[1:] != PINNED)).any()
    return operation.kind in _ANY_WIDTH


def _split(group: Group, counts: Tensor) -> None:
    """Each of n copies is made √n times smaller, and read with weights √n times smaller."""
    group.rescale(counts.double().rsqrt())
    for tap in group.taps:
        constant, (axis,) = group.constant(tap), varying(tap.labels)
        if tap.role == "consumer":
            constant = constant / counts.to(constant)[tap.labels]
        if axis in varying(constant):
            positions = repeated_positions(tap.labels.flatten(), counts).to(constant.device)
            group.graph.set_constant(tap.operation, tap.index, constant.index_select(axis, positions))
