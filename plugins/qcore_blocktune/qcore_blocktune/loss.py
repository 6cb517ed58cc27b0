"""How far a block's outputs are from their float selves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import qcore

#: Anything larger is a mask's "lowest float", which says nothing about noise.
_LARGEST_DATA = 1e18
#: A row is massive if it has this many times the power that nine in ten stay under.
_MASSIVE = 30.0


def tempering(rows: Tensor) -> Tensor | None:
    """Factors that bring the massive rows, along the last axis, down to the largest ordinary size; None if none is.

    A language model parks values a thousand times the rest in a few tokens. The next norm divides their errors too, but
    a plain sum of squares would see nothing else.
    """
    powers = rows.square().sum(-1, keepdim=True)
    limit = _MASSIVE * powers.flatten().kthvalue(powers.numel() - powers.numel() // 10).values
    return (limit / powers).clamp_(max=1).sqrt_() if 0 < limit < powers.max() else None


class Error:
    """Noise over signal, averaged over the outputs so that a small-valued one counts too. It is differentiable."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def add(self, targets: Mapping[str, Any], found: Mapping[str, Any]) -> Error:
        for name, target in targets.items():
            if isinstance(target, Tensor) and target.is_floating_point() and target.numel():
                self._sums[name] = _powers(target.float(), found[name].float()) + self._sums.get(name, 0)
        return self

    def merged(self, team: qcore.ProcessGroup) -> Error:
        """That of all processes together."""
        total = Error()
        for sums in team.gather({name: powers.cpu() for name, powers in self._sums.items()}):
            total._sums |= {name: powers + total._sums.get(name, 0) for name, powers in sums.items()}
        return total

    def relative(self) -> Tensor:
        ratios = [noise / signal.where(signal > 0, 1) for signal, noise in self._sums.values()]
        return torch.stack(ratios).mean() if ratios else torch.zeros(())


def _powers(target: Tensor, found: Tensor) -> Tensor:
    if found.shape != target.shape:  # a selection came out differently: all of the signal is lost
        found = torch.zeros_like(target)
    if not -_LARGEST_DATA < target.amin() <= target.amax() < _LARGEST_DATA:
        real = target.abs() < _LARGEST_DATA
        target, found = target.where(real, 0), found.where(real, 0)
    if target.ndim <= 3 and (factors := tempering(target)) is not None:  # a row of an image is no token
        target, found = target * factors, found * factors
    return torch.stack([target.square().sum(), torch.nn.functional.mse_loss(found, target, reduction="sum")])
