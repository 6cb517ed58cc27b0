"""MLX's affine format: unsigned codes times a group's scale, plus its bias."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from qcore import QuantSpec
from qcore_transformers.llama.formats import WithOffset

#: What MLX has kernels for.
BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)


class Affine(WithOffset):
    """Scales and biases have the type of the model's other weights, or MLX would compute in float32."""

    defaults: ClassVar[Mapping[str, Any]] = {"granularity": "block", "signed": False, "symmetric": False}
    scale_type: ClassVar[torch.dtype]

    def bits_per_weight(self, spec: QuantSpec) -> float:
        return spec.bits + 2 * 8 * self.scale_type.itemsize / spec.block

    def label(self, spec: QuantSpec) -> str:
        return f"affine {spec.bits}-bit"

    def _stored(self, spec: QuantSpec, values: Tensor, *, nonzero: bool) -> Tensor:
        largest = torch.finfo(self.scale_type).max
        return values.clamp(-largest, largest).to(self.scale_type).float()


class BF16(Affine):
    """MLX's groups with a scale and a bias in bfloat16."""

    name, scale_type = "affine-bf16", torch.bfloat16


class F16(Affine):
    """MLX's groups with a scale and a bias in float16."""

    name, scale_type = "affine-f16", torch.float16


class F32(Affine):
    """MLX's groups with a scale and a bias in float32."""

    name, scale_type = "affine-f32", torch.float32


FORMATS = {format.scale_type: format() for format in (BF16, F16, F32)}


def packed(codes: Tensor, bits: int) -> Tensor:
    """Each row as one stream of bits in 32-bit words, the first code lowest. Eight codes fill `bits` bytes."""
    eights = codes.unflatten(-1, (-1, 8))
    words = torch.zeros(eights.shape[:-1], dtype=torch.int64)
    for index in range(8):
        words |= eights[..., index].long() << (index * bits)
    return words[..., None].view(torch.uint8)[..., :bits].flatten(-2).contiguous().view(torch.uint32)
