"""How far a block's outputs are from their float selves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.data import without_padding

Values = Mapping[str, Any]

#: Anything larger is a mask's "lowest float", which says nothing about noise.
_LARGEST_DATA = 1e18
#: A row is massive if it has this many times the power that nine in ten stay under.
_MASSIVE = 30.0


class Tempering:
    """Brings the massive rows of values, along their last axis, down to the largest ordinary size.

    A few tokens of a language model hold values a thousand times the rest. The next norm divides their errors too, but
    a plain sum of squares would see nothing else.
    """

    def __init__(self) -> None:
        self._limits: dict[str, Tensor] = {}
        #: Whether the limits of the last feed still hold. A feed of first tokens has no ordinary row to tell them by.
        self.keeps_limits = False

    def factors(self, name: str, exact: Tensor, noisy: Tensor | None = None) -> Tensor | None:
        """None if no row is massive. A row counts too if only rounding has made it so, in `noisy`."""
        powers = exact.square().sum(-1, keepdim=True)
        if not (self.keeps_limits and name in self._limits):
            self._limits[name] = _MASSIVE * powers.flatten().kthvalue(powers.numel() - powers.numel() // 10).values
        if noisy is not None:
            powers = powers.maximum(noisy.square().sum(-1, keepdim=True))
        limit = self._limits[name]
        return (limit / powers).clamp_(max=1).sqrt_() if 0 < limit < powers.max() else None


def comparable(feed: Values, targets: Values, found: Values) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each float output with its target, without padding or a mask's values, and with massive rows tempered."""
    for name, target in targets.items():
        if not (isinstance(target, Tensor) and target.is_floating_point() and target.numel()):
            continue
        # Where a selection came out differently, all of the signal is lost.
        given = found[name] if found[name].shape == target.shape else torch.zeros_like(target)
        has_tokens = target.ndim <= 3  # a row of an image is no token
        target, given = (without_padding(feed, side.float()) for side in (target, given))
        if not -_LARGEST_DATA < target.amin() <= target.amax() < _LARGEST_DATA:
            real = target.abs() < _LARGEST_DATA
            target, given = target.where(real, 0), given.where(real, 0)
        if has_tokens and (factors := Tempering().factors(name, target)) is not None:
            target, given = target * factors, given * factors
        yield name, target, given


def block_loss(feed: Values, targets: Values, found: Values) -> Tensor:
    """One batch's noise over its signal, averaged over the outputs so that a small-valued one counts too."""
    shares = []
    for _, target, given in comparable(feed, targets, found):
        signal = target.square().sum()
        shares.append(torch.nn.functional.mse_loss(given, target, reduction="sum") / signal.where(signal > 0, 1))
    return torch.stack(shares).mean() if shares else torch.zeros(())
