"""The pass `blocktune`: block-wise training, of which AdaRound, LSQ, BRECQ and QDrop are settings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

import qcore
from qcore import Block, InputError
from qcore.execute import Store
from qcore_blocktune.descent import Descent, gentleness, shuffled
from qcore_blocktune.learned import Rounding
from qcore_blocktune.loss import block_loss
from qcore_blocktune.student import Student
from qcore_blocktune.sweep import BlockTask, Sweep, SweepOptions, float_outputs
from qcore_blocktune.ties import Ties

#: Adam's first learning rates, times the root of the number of steps: in codes, in the logarithm of a scale, and in
#: sizes of a channel. Codes that an earlier pass chose are good already, and noisy gradients would scatter them.
_RATES = {"code": 0.25, "chosen code": 0.08, "weight scale": 0.015, "activation scale": 0.08, "bias": 0.015}
#: The samples that the blocks' errors are compared on.
_SURVEY_SAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class Blocktune(SweepOptions):
    """Train each block's rounding, scales and biases, so that it gives float outputs from quantized inputs.

    Blocks that make more error get more of the `iterations`, and a `time_limit` shortens the training to fit. Only
    evenly spaced codes are learned. Scales that are powers of two, or that a recipe fixes, stay as they are.

    A block is a residual block, the attention or MLP half of a layer, or one layer of a plain chain. It never ends
    inside a fused group. Operations between a join and the next layer, such as a norm, belong to none.

    With `rounding=adaround`, a growing push drives each weight to a code, in place of the paper's penalty, so short
    runs also end on hard codes. Held-back samples and checkpoints work as for [`gptq`](#gptq).
    """

    #: The training steps of all blocks together, on one batch each.
    iterations: int = 300
    #: The most layers along a path through a block. By default a block is one of the model's own units.
    size: int | None = None
    #: Whether a block starts at every layer.
    overlap: bool = False
    #: How codes are learned: straight-through (hard rounding), adaround (soft choices between neighbours) or fixed.
    rounding: Rounding = "straight-through"
    #: Whether the weights' scales are learned.
    weight_scales: bool = True
    #: Whether the activations' scales are learned.
    activation_scales: bool = True
    #: Whether biases are learned.
    biases: bool = True
    #: The probability that an activation stays unquantized in a training step.
    drop: float = 0.0
    #: A factor on every learning rate.
    rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("iterations", "size", "rate", above=0)
        if not 0 <= self.drop <= 1:
            raise InputError(f'"drop" is a probability from 0 to 1, not {self.drop}')
        if self.rounding == "fixed" and not (self.weight_scales or self.activation_scales or self.biases):
            raise InputError("with fixed rounding, and neither scales nor biases, there is nothing to learn")

    def run(self, job: qcore.Job) -> None:
        blocks = self.blocks(job, self.size, overlap=self.overlap)
        sweep = Sweep(job, "blocktune", self)
        errors = _own_errors(sweep, blocks)
        shares = share_out(self.iterations, list(errors.values()))
        sweep.run(blocks, shares, partial(self._train, job, sweep.ties, errors))

    def _train(self, job: qcore.Job, ties: Ties, errors: Mapping[Block, float], task: BlockTask) -> dict[str, Any]:
        if not task.effort:
            return {"iterations": 0}
        block, inputs, steps = task.block, task.inputs, 0
        student = self._student(job, ties, task)
        gentle = dict.fromkeys(("weight scale", "bias"), gentleness(errors[block]))
        rates = {kind: rate * self.rate * gentle.get(kind, 1) for kind, rate in _RATES.items()}
        reaches = {tensor: rates[kind] for kind, tensors in student.parameters().items() for tensor in tensors}
        descent = Descent(student, reaches, task.effort)
        with Store(self.cache_limit // 4, cache=self.cache) as targets:

            def loss_of(index: int) -> torch.Tensor:
                student.refresh()
                found = student.run(inputs.feed("quantized", index, block.inputs), block.outputs)
                return block_loss(inputs.masks(index), float_outputs(block, inputs, index, targets), found)

            for loss in descent.run(loss_of, shuffled(len(inputs), task.generator), task.seconds):
                if loss is not None:
                    steps += 1
                    task.tick(loss)
        if steps:
            student.commit()
        return {"iterations": steps}

    def _student(self, job: qcore.Job, ties: Ties, task: BlockTask) -> Student:
        student, seed = Student(job, task.block, ties), int(torch.randint(1 << 62, (), generator=task.generator))
        student.learn_activations(torch.Generator().manual_seed(seed), scales=self.activation_scales, drop=self.drop)
        if self.rounding != "fixed" or self.weight_scales:
            student.learn_weights(self.rounding, scales=self.weight_scales)
        if self.biases:
            student.learn_biases(task.inputs.feed("quantized", 0, task.block.inputs), task.inputs.masks(0))
        return student


def share_out(total: int, errors: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, in proportion to the square roots of mean squared errors."""
    sizes = [math.sqrt(error) if math.isfinite(error) else 0.0 for error in errors]
    bounds = list(accumulate(sizes if any(sizes) else [1.0] * len(sizes), initial=0.0))
    return [round(total * high / bounds[-1]) - round(total * low / bounds[-1]) for low, high in pairwise(bounds)]


def _own_errors(sweep: Sweep, blocks: Sequence[Block]) -> dict[Block, float]:
    """The error that each block makes on float inputs, without what it inherits."""
    errors = {}
    with sweep.frontier(sweep.training.subset(_SURVEY_SAMPLES), 1 / 2, "float") as frontier:
        for block in blocks:
            frontier.advance(block.operations[0])
            with Store(sweep.options.cache_limit // 2, cache=sweep.options.cache) as targets:
                errors[block] = sweep.loss(block, frontier, "float", targets)
    return errors
