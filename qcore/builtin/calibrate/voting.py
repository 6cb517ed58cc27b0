"""Observers that count votes: of batches for a power-of-two step, and of rows for keeping their top class."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.builtin.calibrate.observers import MinMax
from qcore.calibration.histogram import MASK, finite_extremes
from qcore.errors import InputError
from qcore.quant.formats import SMALLEST_SCALE
from qcore.quant.quantizer import span
from qcore.quant.spec import QuantSpec

#: Vitis AI tries the finest step that clips nothing, and the four below it.
_POSITIONS = 5
#: Scores and their gaps are counted in bins of equal ratio, from 2 ** -_OCTAVES up.
_BINS_PER_OCTAVE, _OCTAVES = 8, 24


@dataclass
class Diffs(MinMax):
    """The power-of-two step that most batches find to have the least squared error, as in Vitis AI.

    Each batch picks a step and the most frequent pick wins, so the result depends on the batch size. `bits` may be at
    most the format's own.
    """

    #: The width of the signed format in which errors are measured. A wider format spans the same range.
    bits: int = 8
    #: For each value that shares the scale, how many batches chose each step.
    votes: dict[str, Counter[float]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 16:
            raise InputError(f"bits must be from 2 to 16, not {self.bits}")

    def observe(self, tensor: Tensor, name: str = "") -> None:
        super().observe(tensor)
        tensor = tensor.detach().float()
        values = tensor.where(tensor.abs() < MASK, 0)
        low, high = finite_extremes(values)
        if low == high == 0:  # zeros fit any step
            return
        half = 2 ** (self.bits - 1)
        unclipped = max(-low / (half + 0.5), high / (half - 0.5), SMALLEST_SCALE)
        steps = [2.0 ** (math.ceil(math.log2(unclipped)) - finer) for finer in range(_POSITIONS)]

        def error(step: float) -> float:
            rounded = (values / step).round_().clamp_(-half, half - 1).mul_(step)
            return float(rounded.sub_(values).square_().sum())

        self.votes.setdefault(name, Counter())[min(steps, key=error)] += 1

    def merge(self, other: Self) -> None:
        super().merge(other)
        for name, votes in other.votes.items():
            self.votes.setdefault(name, Counter()).update(votes)

    def range(self, spec: QuantSpec) -> tuple[float, float]:
        if spec.bits < self.bits:
            raise InputError(f'"diffs" measures at {self.bits} bits; for {spec.bits}, write "diffs:bits={spec.bits}"')
        if not self.votes:
            return 0.0, 0.0
        # The coarser step wins a tie, and also among values: small ones must not outvote a large one.
        winners = [max(sorted(votes, reverse=True), key=votes.__getitem__) for votes in self.votes.values()]
        reach = max(winners) * 2 ** (self.bits - 1)
        if self.low == 0 and not spec.symmetric:
            return 0.0, reach / 2**spec.bits * (spec.highest - spec.lowest)
        step = reach / 2 ** (spec.bits - 1)
        return -reach + step * spec.narrow, reach - step


@dataclass
class Isotone(MinMax):
    """For class scores: the range in which the most rows keep their top class above the runner-up, after PPQ.

    Other scores may be clipped. Values before the last layer get `mse`.
    """

    #: The axis of the classes.
    axis: int = -1
    #: How many rows there are for each pair of bins: of the runner-up, and of its gap to the top.
    rows: Counter[tuple[int, int]] = field(default_factory=Counter, init=False, repr=False)
    lowest_runner_up: float = field(default=0.0, init=False)

    def observe(self, tensor: Tensor) -> None:
        super().observe(tensor)
        if tensor.ndim < 2 or not tensor.numel():
            return
        if not -tensor.ndim <= self.axis < tensor.ndim:
            raise InputError(f'"isotone" has axis={self.axis}, but observes a value of shape {list(tensor.shape)}')
        if tensor.shape[self.axis] < 2:
            return
        pairs = tensor.detach().float().movedim(self.axis, -1).topk(2).values.reshape(-1, 2)
        top, runner_up = pairs[(pairs.abs() < MASK).all(1) & (pairs[:, 0] > pairs[:, 1])].unbind(1)
        self.lowest_runner_up = min(self.lowest_runner_up, finite_extremes(runner_up)[0])
        bins = torch.stack([_bin(runner_up).ceil(), _bin(top - runner_up).floor()], 1)
        self.rows.update(map(tuple, bins.int().tolist()))

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.rows.update(other.rows)
        self.lowest_runner_up = min(self.lowest_runner_up, other.lowest_runner_up)

    def range(self, spec: QuantSpec) -> tuple[float, float]:
        if not self.rows or not spec.format.uniform:
            return self.low, self.high
        bins, counts = zip(*sorted(self.rows.items()), strict=True)
        runner_up, gap = (torch.tensor(bins) / _BINS_PER_OCTAVE).exp2().unbind(1)
        highs = self.high * 2 ** -torch.arange(0, _OCTAVES, 1 / _BINS_PER_OCTAVE)[:, None]
        scale, zero_point = spec.format.fit(spec, torch.full_like(highs, self.lowest_runner_up), highs)
        # The top class may be clipped, as long as the runner-up stays a code below it.
        has_room = (runner_up + scale <= span(spec, scale, zero_point)[1]) | (highs == highs[0])
        chance_of_two_codes = (gap / scale).clamp(max=1)
        kept = (has_room * chance_of_two_codes * torch.tensor(counts)).sum(1)
        return self.lowest_runner_up, float(highs[kept.argmax()])  # of equals, the first and widest


def _bin(values: Tensor) -> Tensor:
    return values.clamp(min=2.0**-_OCTAVES).log2() * _BINS_PER_OCTAVE
