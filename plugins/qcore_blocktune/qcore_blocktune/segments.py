"""Running a graph for training in bounded memory: all but its last segment are computed again on the way back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch.utils.checkpoint import checkpoint

import qcore
from qcore import Block, Operation
from qcore_blocktune.student import Student

#: The float32 tensors that a quantizer keeps for the backward pass, each as large as what it rounds.
_KEPT_BY_QUANTIZER = 2

#: A run of operations, given by those of its values that are read after it.
Segment = list[str]


def split_into_segments(job: qcore.Job, blocks: Sequence[Block], outputs: Sequence[str], memory: int) -> list[Segment]:
    """Runs of whole blocks that keep at most `memory` bytes for their gradients, unless one block alone needs more."""
    info, batch = job.value_info(), max(job.samples.sizes)
    operations, starts = job.graph.operations, {block.operations[0] for block in blocks}
    cuts, held, size, stop = [len(operations)], 0.0, 0.0, len(operations)
    for index in reversed(range(len(operations))):
        size += _kept_bytes(job, info, operations[index], batch)
        if operations[index] in starts or index == 0:
            if held and held + size > memory:
                cuts.append(stop)
                held = 0
            held, size, stop = held + size, 0, index
    last_use = {name: index for index, operation in enumerate(operations) for name in operation.reads}
    last_use |= dict.fromkeys(outputs, len(operations))
    segments = []
    for start, stop in pairwise([0, *reversed(cuts)]):
        made = (name for operation in operations[start:stop] for name in operation.outputs if name)
        segments.append([name for name in made if last_use.get(name, -1) >= stop])
    return segments


def _kept_bytes(job: qcore.Job, info: Mapping[str, Any], operation: Operation, batch: int) -> float:
    def elements(name: str) -> float:
        if name in job.graph.constants:
            return job.graph.constants[name].numel()
        return info[name].elements * batch if name in info else 0

    config = job.config
    rounded = [name for index, name in enumerate(operation.outputs) if config.output(operation, index)]
    for index, name in enumerate(operation.inputs):
        if (quantizer := config.input(operation, index)) and quantizer is not config.source(job.graph, name):
            rounded.append(name)
    return 4 * (sum(map(elements, operation.outputs)) + _KEPT_BY_QUANTIZER * sum(map(elements, rounded)))


def run_segments(student: Student, segments: Sequence[Segment], feed: Mapping[str, Any]) -> dict[str, Any]:
    """The values at the segments' ends."""
    values = dict(feed)
    for segment in segments[:-1]:
        values |= checkpoint(student.run, dict(values), segment, use_reentrant=False)  # a copy, for the second run
    return values | student.run(values, segments[-1])
