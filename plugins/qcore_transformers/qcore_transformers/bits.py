"""Packing small integers into bytes."""

from __future__ import annotations

import torch
from torch import Tensor


def interleave(values: Tensor, bits: int, stride: int = 1) -> Tensor:
    """The low `bits` of each value of some rows. A byte holds values that lie `stride` apart, the first one lowest."""
    fields = (values.to(torch.uint8) & ((1 << bits) - 1)).reshape(len(values), -1, 8 // bits, stride)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (fields << shifts).sum(2, dtype=torch.uint8).flatten(1)
