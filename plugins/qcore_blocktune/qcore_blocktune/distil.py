"""The pass `distil`: a short training of the continuous values, end to end, against the float model's outputs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import InputError
from qcore.accuracy import Evaluation
from qcore.execute import GraphBlock
from qcore_blocktune.blocks import split_into_blocks
from qcore_blocktune.descent import Descent, gentleness, shuffled
from qcore_blocktune.pacing import measured_reaches
from qcore_blocktune.segments import run_segments, split_into_segments
from qcore_blocktune.student import Student
from qcore_blocktune.sweep import Sweep, SweepOptions

#: For the ranges: Adam's first learning rates, times the root of the number of steps. Those of the rest are measured.
_RATES = {"activation scale": 0.03, "zero point": 0.01}
#: The steps from one checkpoint to the next.
_SAVE_EVERY = 16


@dataclass(frozen=True, kw_only=True)
class Distil(SweepOptions):
    """With the codes fixed, train scales, biases, norms and ranges on the smooth loss of the outputs' own metrics.

    It adds no operation and no byte, finds its learning rates by a trial on one batch, and saves a checkpoint every 16
    steps. It keeps all codes on the device, and learns norms only while their readers' float weights fit in `memory`.
    """

    #: How often each sample is trained on.
    epochs: float = 1.0
    #: Whether the weights' scales are learned.
    weight_scales: bool = True
    #: Whether the activations' ranges are learned.
    activation_scales: bool = True
    #: Whether the biases that layers have are learned.
    biases: bool = True
    #: Whether the gains of normalizations are learned, where only quantized matrices read them.
    norms: bool = True
    #: A factor on every learning rate.
    rate: float = 1.0
    #: The bytes that a step may keep for its gradients. Blocks beyond them are computed twice.
    memory: int = 2 << 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("epochs", "rate", "memory", above=0)
        if not (self.weight_scales or self.activation_scales or self.biases or self.norms):
            raise InputError("with neither scales, biases nor norms, there is nothing to learn")

    def run(self, job: qcore.Job) -> None:
        blocks = self.blocks(job)
        if not blocks:
            job.notes.append("distil found no quantized layer to tune.")
            return
        sweep = Sweep(job, "distil", self)
        steps = math.ceil(self.epochs * len(sweep.training) / job.team.size)
        with job.trial() as trial:
            student = self._student(job, sweep, blocks)
            taken = self._train(job, sweep, student, steps, trial.before)
            student.commit()
            job.target.constrain(job.graph, job.config)
            sweep.conclude(trial, {"iterations": taken}, f"{taken} steps")

    def _student(self, job: qcore.Job, sweep: Sweep, blocks: Sequence[GraphBlock]) -> Student:
        operations = [op for block in blocks for op in block.operations] if self.layers else job.graph.operations
        layers = tuple(layer for block in blocks for layer in block.layers)
        inputs, outputs = tuple(job.graph.inputs), tuple(job.judged())
        whole = replace(blocks[0], operations=tuple(operations), layers=layers, inputs=inputs, outputs=outputs)
        student = Student(job, whole, sweep.ties)
        student.learn_weights("fixed", scales=self.weight_scales)
        student.learn_activations(torch.Generator(), scales=self.activation_scales, zero_points=self.activation_scales)
        if self.biases:
            student.learn_biases(sweep.training[0], sweep.training[0], add=False)
        if self.norms:
            student.learn_norms(self.memory)
        return student

    def _train(self, job: qcore.Job, sweep: Sweep, student: Student, steps: int, before: Evaluation) -> int:
        """Returns the number of steps that were taken."""
        samples, outputs = job.team.share(sweep.training), student.block.outputs
        blocks = split_into_blocks(job.graph, job.config, registry=job.registry)
        segments = split_into_segments(job, blocks, outputs, self.memory)
        teacher = _Teacher(sweep.streams["float"], outputs, self.cache_limit)

        def loss_of(index: int) -> Tensor:
            feed = samples[index]
            student.refresh()
            expected, found = teacher.outputs(index, feed), run_segments(student, segments, feed)
            return before.loss(feed, expected, {name: found.get(name, expected[name]) for name in outputs})

        descent = Descent(student, self._reaches(job, student, before.noise, partial(loss_of, 0)), steps)
        taken = 0
        for record, snapshot in sweep.finished():
            descent.resume(snapshot)
            taken = record["iterations"]
        order = islice(shuffled(len(samples), sweep.generator(0)), taken, None)
        with job.progress(range(taken, steps), "distil") as bar:
            for loss in descent.run(loss_of, order, sweep.deadline - time.monotonic(), taken):
                taken += 1
                bar.set_postfix_str(f"loss {loss or math.nan:.3g}", refresh=False)
                bar.update()
                if sweep.checkpoint and (taken % _SAVE_EVERY == 0 or taken == steps):
                    sweep.checkpoint.save(0, {"iterations": taken}, descent.snapshot())
        return taken

    def _reaches(
        self, job: qcore.Job, student: Student, error: float, loss_of: Callable[[], Tensor]
    ) -> dict[Tensor, float]:
        kinds = student.parameters()
        # Gently, or Adam would narrow 8-bit ranges for the typical sample, and the rare loud one would be clipped.
        reaches = {tensor: rate * gentleness(error) for kind, rate in _RATES.items() for tensor in kinds.pop(kind)}
        others = [tensor for tensors in kinds.values() for tensor in tensors]
        reaches |= zip(others, job.team.agree(measured_reaches(others, loss_of)), strict=True)
        return {tensor: reach * self.rate for tensor, reach in reaches.items()}


class _Teacher:
    """The float model's outputs. They are kept while they fit: a language model's would fill a disk."""

    def __init__(self, executor: qcore.Executor, names: Sequence[str], room: int) -> None:
        self._executor, self._names, self._room = executor, names, room
        self._known: dict[int, dict[str, Any]] = {}

    def outputs(self, index: int, feed: dict[str, Tensor]) -> dict[str, Any]:
        if index in self._known:
            return self._known[index]
        with torch.no_grad():
            values = self._executor.run(feed, self._names)
        self._room -= sum(value.untyped_storage().nbytes() for value in values.values() if isinstance(value, Tensor))
        if self._room >= 0:
            self._known[index] = values
        return values
