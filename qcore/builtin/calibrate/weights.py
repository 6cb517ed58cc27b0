"""Scales for a matrix in blocks. A language model has billions of such weights, so each is read only once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcore.graph.deferred import stored
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec

#: So many weights stay in the processor's cache while all the shares are tried.
_PIECE = 1 << 19
#: No narrower range is tried once one has taken less than this share off the error.
_LEAST_GAIN = 0.005


def is_in_whole_blocks(spec: QuantSpec, weight: Tensor) -> bool:
    return spec.granularity == "block" and weight.ndim == 2 and weight.shape[spec.axis] % spec.block == 0


def fit_blocks(quantizer: Quantizer, weight: Tensor, shares: Sequence[float]) -> None:
    """Give each block that of the falling `shares` of its range which has the least error."""
    axis, spec = quantizer.spec.axis % 2, replace(quantizer.spec, axis=0)
    matrix = stored(weight).movedim(axis, 0)
    pieces = matrix.split(max(_PIECE // len(matrix), 16), 1)
    grids = [_fit_piece(spec, piece.contiguous().float(), shares) for piece in pieces]
    scale, zero_point = (torch.cat(parts, 1).movedim(0, axis).contiguous() for parts in zip(*grids, strict=True))
    quantizer.scale, quantizer.zero_point, quantizer.codes = scale, zero_point, None


def _fit_piece(spec: QuantSpec, piece: Tensor, shares: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The blocks run along the first axis, so that each scale meets a whole row of neighbours at once."""
    blocks = piece.unflatten(0, (-1, spec.block))
    low, high = blocks.amin(1).clamp_(max=0), blocks.amax(1).clamp_(min=0)
    if len(shares) == 1:
        return spec.format.fit(spec, low, high)
    best, least = torch.ones_like(low), torch.full_like(low, torch.inf)
    for share in shares:
        scale, zero_point = (part[:, None] for part in spec.format.fit(spec, low * share, high * share))
        codes = spec.format.encode(replace(spec, axis=1), blocks, scale, zero_point)
        rounded = spec.format.decode(spec, codes, scale, zero_point)
        errors, before = rounded.sub_(blocks).square_().sum(1), float(least.sum())
        best.masked_fill_(errors < least, share)
        least = least.minimum(errors)
        if not float(least.sum()) < before * (1 - _LEAST_GAIN):
            break
    return spec.format.fit(spec, low * best, high * best)
