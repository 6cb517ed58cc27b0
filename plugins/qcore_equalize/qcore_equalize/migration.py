"""The factors that SmoothQuant and AWQ divide a linear layer's input by."""

from __future__ import annotations

import torch
from torch import Tensor

#: The furthest that a factor lies from the typical one. Further ones come from channels that the samples left idle.
_FURTHEST = 2.0**6
#: Peaks above this quantile count as outliers, however rarely they come.
_ORDINARY = 0.97


def ordinary_peak(early: Tensor, final: Tensor) -> float:
    """A level that any channel may reach, judging by the channels' peaks on half of the rows and on all of them.

    A channel that the samples left quiet may fire on other data, and enlarged it would then be the worst outlier of
    all. The channels that did so between the two halves show how far that goes.
    """
    alive = final[final > 0]
    if not len(alive):
        return 0.0
    surprise = final.where(final > 2 * early, 0).max()
    return float(surprise.clamp(alive.median(), alive.quantile(_ORDINARY, interpolation="lower")))


def smoothing_factors(activation: Tensor, weight: Tensor, strength: float) -> Tensor:
    """From the peaks of both sides (Xiao et al. 2023, eq. 4)."""
    return _centred(activation.pow(strength) / weight.pow(1 - strength), (activation > 0) & (weight > 0))


def salience_factors(power: Tensor, strength: float) -> Tensor:
    """From the size of the input alone (Lin et al. 2023, eq. 5)."""
    return _centred(power.pow(strength / 2), power > 0)


def _centred(factors: Tensor, alive: Tensor) -> Tensor:
    """Only the ratios matter, so the median is made 1, as is the factor of a channel that is all zeros."""
    if not alive.any():
        return torch.ones_like(factors)
    return torch.where(alive, factors / factors[alive].median(), 1.0).clamp(1 / _FURTHEST, _FURTHEST)
