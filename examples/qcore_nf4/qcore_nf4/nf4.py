from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

import qcore


def normal_quantiles() -> Tensor:
    """Seven levels below zero, zero, and eight above, from -1 to 1 (Dettmers et al. 2023, appendix E)."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.linspace(0.5, outermost, count + 1, dtype=torch.float64) for count in (7, 8))
    quantiles = torch.special.ndtri(torch.cat([1 - below[1:].flip(0), above]))
    return torch.as_tensor(quantiles / quantiles[-1], dtype=torch.float32)


LEVELS = normal_quantiles()
MIDPOINTS = (LEVELS[1:] + LEVELS[:-1]) / 2


class NormalFloat(qcore.NumberFormat):
    """Sixteen levels, each about as likely as the others where the weights are normally distributed."""

    name = "nf4"
    defaults: ClassVar[Mapping[str, Any]] = {"bits": 4, "signed": False, "symmetric": True}

    def limits(self, spec: qcore.QuantSpec) -> tuple[float, float]:
        return 0, 15

    def levels(self, spec: qcore.QuantSpec) -> Tensor:
        return LEVELS

    def encode(self, spec: qcore.QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return torch.bucketize((x / scale).contiguous(), MIDPOINTS.to(x.device)).float()

    def decode(self, spec: qcore.QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return LEVELS.to(codes.device)[codes.long()] * scale
