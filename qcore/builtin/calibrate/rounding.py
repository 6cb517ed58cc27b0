"""Rounding that needs no samples, after SQuant (Guo et al. 2022).

Neighbouring pixels are alike, and activations are mostly positive. So what a layer's output feels of its weights'
rounding errors is mainly their sum, and a few weights rounded the other way bring that sum to zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qcore.graph.operation import Operation
from qcore.pipeline.job import Job


def balanced_codes(steps: Tensor) -> Tensor:
    """Integers less than 1 from `steps`, whose errors sum to at most a half along the last axis.

    As no error reaches 1, a pair whose sum was within 127 stays within 128.
    """
    codes = steps.round()
    errors = codes - steps
    excess = errors.sum(-1, keepdim=True).round()
    direction = excess.sign()
    # Those nearest to a tie cost least to round the other way.
    sizes, places = (errors * direction).topk(int(excess.abs().max()))
    flipped = (torch.arange(sizes.shape[-1]) < excess.abs()) & (sizes > 1e-3)
    return codes.scatter_add_(-1, places, -direction * flipped)


@dataclass(frozen=True)
class BalanceRounding:
    """Round convolution weights so that the errors of each kernel cancel, or for 1×1 kernels those of each channel.

    Neighbouring pixels are alike, so an output mainly feels the sum of a kernel's rounding errors. A few weights are
    rounded the other way to make that sum zero, after SQuant (Guo et al. 2022). It costs nothing at run time.
    """

    revocable: ClassVar[bool] = True

    def run(self, job: Job) -> None:
        self.repeat(job, set(job.layers()))

    def repeat(self, job: Job, operations: set[Operation]) -> None:
        requests = job.requested_formats()
        for layer in job.executor().layers(operations):
            operation, quantizer, weight = layer.operation, layer.quantizer, layer.weight
            if operation.kind != "Conv" or quantizer is None or quantizer.codes is not None:
                continue
            spec = quantizer.spec
            if spec.format.uniform and spec.granularity != "block" and not requests[operation].weights.rounding:
                scale, zero_point = quantizer.grid(weight)
                steps = (weight / scale + zero_point).clamp_(spec.lowest, spec.highest)
                codes = balanced_codes(steps.flatten(2 if weight[0, 0].numel() > 1 else 1))
                quantizer.codes = codes.reshape(weight.shape).to(spec.dtype)
