"""How much an error anywhere in a model moves its outputs, from one backward pass.

To first order an error δ moves the outputs by Jδ. For a random vector r of unit variance the mean of (rᵀJδ)² is |Jδ|²,
and one backward pass gives rᵀJ at every layer at once (Hutchinson 1989).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.execute.executor import Executor, Watch
from qcore.execute.padding import batch_size
from qcore.pipeline.evaluation import Evaluation


def tapped(output: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
    """What a watch puts in place of an operation's output, to be given the gradient of that output alone."""
    view = output.view_as(output) if output.requires_grad else output.detach().requires_grad_()
    view.register_hook(receive)
    return view


class Probe:
    """Sends random vectors back through the float model. Over all `feeds`, squared effects sum to a share of noise."""

    def __init__(self, executor: Executor, evaluation: Evaluation, feeds: int) -> None:
        self.executor, self.feeds, self.evaluation = executor, feeds, evaluation
        self._generator = torch.Generator().manual_seed(0)

    def run(self, feed: Mapping[str, Any], watch: Watch) -> None:
        weight = math.sqrt(self.evaluation.unit / (self.feeds * batch_size(feed, self.evaluation.batched)))
        with torch.inference_mode(False), torch.enable_grad():
            values = self.executor.run(feed, self.evaluation.requirements, watch=watch)
            fixed = {name: value.detach() if isinstance(value, Tensor) else value for name, value in values.items()}
            residuals = self.evaluation.residuals(feed, fixed, values)
            sums = [(part * weight * self._signs(part)).nan_to_num(0, 0, 0).sum() for part in residuals]
            if sums := [total for total in sums if total.requires_grad]:
                torch.stack(sums).sum().backward()

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self._generator).to(like) * 2 - 1
