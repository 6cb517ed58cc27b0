"""The change to a layer's float weights that takes back most of the error in its inputs: a ridge regression."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from qcore.execute import ProcessGroup
from qcore_blocktune.feedback import FactoredHessian
from qcore_blocktune.moments import Moments

#: The first ridge to try is this times the square of the features per row. Others are powers of `_FACTOR` away.
_FIRST_RIDGE, _FACTOR, _MOST_MOVES = 30.0, 5.0, 4


class Regression:
    """Features and targets, both [groups, rows, ·]: most as their moments, and some kept aside to choose the ridge."""

    def __init__(self) -> None:
        self.moments: Moments | None = None
        self._unseen: list[tuple[Tensor, Tensor]] = []

    def add_moments(self, features: Tensor, targets: Tensor, *, unseen: bool) -> None:
        if self.moments is None:
            self.moments = Moments(features, targets)
        elif unseen:
            self._unseen.append((features, targets))
        else:
            self.moments.add(features, targets)

    def merge(self, processes: ProcessGroup) -> None:
        """Take in what the other processes have read. Unless each has seen the layer's input, none uses it."""
        if not all(processes.gather(self.moments is not None)):
            self.moments = None
        elif self.moments and processes.size > 1:
            self.moments.merge(processes)
            device, own = self.moments.device, [(rows.cpu(), targets.cpu()) for rows, targets in self._unseen]
            self._unseen = [
                (rows.to(device), targets.to(device)) for part in processes.gather(own) for rows, targets in part
            ]

    def fit(self, moments: Moments, at_outputs: Callable[[Tensor], Tensor], *, centred: bool) -> Tensor:
        """The `repair`. Afterwards the moments hold the unseen rows too."""
        unseen = None
        if self._unseen:
            unseen = torch.cat([rows for rows, _ in self._unseen], 1), torch.cat([rows for _, rows in self._unseen], 1)
            self._unseen.clear()
        change = repair(moments, unseen, at_outputs, centred=centred)
        if unseen:
            moments.add(*unseen)
        return change


def repair(
    moments: Moments, unseen: tuple[Tensor, Tensor] | None, at_outputs: Callable[[Tensor], Tensor], *, centred: bool
) -> Tensor:
    """What to add to the weights, as [groups, features, channels]. `at_outputs` turns targets into output errors.

    Most of that error is noise that no weight can predict, and a deep layer has about as many features as there are
    rows. So the ridge is the one that does best on the `unseen` features and targets, and may be infinite.
    """
    hessian, cross = moments.products(centred=centred)
    cross = at_outputs(cross)
    first = 1e-3 + _FIRST_RIDGE * (hessian.shape[1] / moments.count) ** 2

    @cache
    def change(power: int) -> Tensor:
        factored = FactoredHessian.of(hessian, first * _FACTOR**power)
        return factored.solve(cross) if factored else cross.new_zeros(cross.shape)

    if unseen is None:
        return change(0)
    features, errors = unseen[0], at_outputs(unseen[1])
    if centred:
        mean, drift = moments.means()
        features, errors = features - mean, errors - at_outputs(drift)

    @cache
    def loss(power: int) -> float:
        return float(errors.baddbmm(features, change(power), alpha=-1).square_().sum())

    power, direction = 0, 1 if loss(1) < loss(0) else -1
    while abs(power) < _MOST_MOVES and loss(power + direction) < loss(power) * 0.998:
        power += direction
    return change(power) if loss(power) < float(errors.square().sum()) else cross.new_zeros(cross.shape)
