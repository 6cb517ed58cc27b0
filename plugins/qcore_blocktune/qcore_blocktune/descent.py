"""The one training loop, which `blocktune` runs on each block and `distil` on the whole model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from qcore_blocktune.student import Student

#: The relative RMS error from which the learning rates apply in full.
_COARSE = 0.15
#: How hard AdaRound pushes positions towards a code.
_PUSH = 20.0


def gentleness(error: float) -> float:
    """A factor on the rates of parameters whose steps move the outputs however small the share of noise there is."""
    return min(1.0, math.sqrt(error) / _COARSE)


class Descent:
    """Adam on a student's parameters, with learning rates that fall to zero over `steps`.

    `reaches` has each parameter's first learning rate, times the root of the number of steps.
    """

    def __init__(self, student: Student, reaches: Mapping[Tensor, float], steps: int) -> None:
        self.student, self.steps, self.processes = student, steps, student.job.team
        self.parameters = list(reaches)
        groups = [{"params": [tensor], "peak": reach / math.sqrt(max(steps, 20))} for tensor, reach in reaches.items()]
        # The loss is relative and spread over millions of weights, so gradients lie far below the usual epsilon.
        self.optimizer = torch.optim.Adam(groups or [{"params": [], "peak": 0}], eps=1e-15, fused=True)

    def run(
        self, loss_of: Callable[[int], Tensor], order: Iterable[int], seconds: float, first: int = 0
    ) -> Iterator[float | None]:
        """Take a step on each of the feeds in `order`. Yields its loss, or None if it gave nothing to follow."""
        for index, done in zip(order, self._progress(seconds, first), strict=False):
            with torch.enable_grad():
                loss = loss_of(index)
                usable = all(self.processes.gather(bool(loss.requires_grad and loss.isfinite() and loss > 0)))
                if usable:
                    self.optimizer.zero_grad()
                    (loss / self.processes.size).backward()
            if usable:
                self._step(done)
            yield float(loss.detach()) if usable else None

    def _progress(self, seconds: float, first: int) -> Iterator[float]:
        """From 0 to 1, by steps or by the clock if that is ahead: a run that is short of time still ends annealed."""
        start = time.monotonic()
        for step in range(first, self.steps):
            done = self.processes.agree(max(step / self.steps, (time.monotonic() - start) / max(seconds, 1e-9)))
            if done >= 1:
                return
            yield done

    def _step(self, done: float) -> None:
        gradients = []
        for tensor in self.parameters:  # one that this process's batch did not reach still takes part
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.nan_to_num_(0, 0, 0)
            gradients.append(tensor.grad)
        self.processes.add(gradients)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * (1 - done)
        self.optimizer.step()
        self.student.settle(_PUSH * done**2 / self.steps)

    def snapshot(self) -> dict[tuple[int, str], Tensor]:
        """The parameters and Adam's moments, by the parameter's number."""
        tensors = {}
        for number, tensor in enumerate(self.parameters):
            tensors[number, "value"] = tensor.detach()
            tensors |= {(number, name): moment for name, moment in self.optimizer.state[tensor].items()}
        return tensors

    @torch.no_grad()
    def resume(self, snapshot: Mapping[tuple[int, str], Tensor]) -> None:
        for (number, name), stored in snapshot.items():
            tensor = self.parameters[number]
            if name == "value":
                tensor.copy_(stored)
            else:
                # The fused optimizer needs each moment in its parameter's memory format.
                moment = torch.empty_like(stored if name == "step" else tensor, device=tensor.device)
                self.optimizer.state[tensor][name] = moment.copy_(stored)


def shuffled(count: int, generator: torch.Generator) -> Iterator[int]:
    """Epoch after epoch, the numbers below `count` in a new order."""
    while True:
        yield from torch.randperm(count, generator=generator).tolist()
