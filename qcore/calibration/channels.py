"""What each channel of a layer's input does on the samples, in memory that does not grow with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.execute.samples import Feed, Samples
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job


def observe_inputs(job: Job, feeds: Samples, observers: Mapping[Operation, Callable[[Tensor, Feed], None]]) -> None:
    """Run the float model, and show each observer the first input of its operation, and the feed behind it."""

    def watch(feed: Feed, operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation in observers and inputs[0].numel():
            observers[operation](inputs[0], feed)

    if not observers:
        return
    executor = job.executor(quantized=False)
    with torch.no_grad():
        for feed in job.progress(feeds, "measuring channels"):
            executor.run(feed, watch=partial(watch, feed))


class ChannelMoments:
    """The extremes, mean and variance over the axes that have size 1 in `shape`, which lines up from the right."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.count = shape, 0
        self.low, self.high = (torch.full(shape, bound, dtype=torch.float64) for bound in (torch.inf, -torch.inf))
        self.mean, self._deviations = (torch.zeros(shape, dtype=torch.float64) for _ in range(2))

    def observe(self, value: Tensor, feed: Feed | None = None) -> None:
        """Take in a batch. It can serve `observe_inputs`, and counts any padding."""
        value = value[None]  # so that there always is an axis to reduce
        sizes = ((1,) * value.ndim + self.shape)[-value.ndim :]
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
        mean = value.mean(axes, keepdim=True)
        parts = value.amin(axes), value.amax(axes), mean, (value - mean).square_().sum(axes)
        low, high, mean, deviations = (part.reshape(self.shape).cpu().double() for part in parts)
        self.low, self.high = self.low.minimum(low), self.high.maximum(high)
        # Chan et al. 1979: sums of squares would cancel where the mean is large, which is the case of interest.
        count = value.numel() // self.low.numel()
        step, share = mean - self.mean, count / (self.count + count)
        self._deviations += deviations + step.square() * self.count * share
        self.mean, self.count = self.mean + step * share, self.count + count

    @property
    def peak(self) -> Tensor:
        """The largest size. It is not finite if a value was not."""
        return torch.maximum(-self.low, self.high)

    @property
    def variance(self) -> Tensor:
        return self._deviations / self.count

    @property
    def mean_square(self) -> Tensor:
        return self.variance + self.mean.square()


class RowDraw:
    """A seeded, even draw from the rows that it is shown."""

    def __init__(self, count: int) -> None:
        self.count, self.rows = count, torch.empty(0)
        self._keys, self._generator = torch.empty(0), torch.Generator().manual_seed(0)

    def observe(self, rows: Tensor) -> None:
        keys, best = torch.rand(len(rows), generator=self._generator).topk(min(self.count, len(rows)))
        keys, rows = torch.cat([self._keys, keys]), torch.cat([self.rows, rows[best].cpu().float()])
        self._keys, best = keys.topk(min(self.count, len(keys)))
        self.rows = rows[best]
