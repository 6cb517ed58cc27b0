"""The arithmetic of llama.cpp's IQ2 and IQ3 types, which code four or eight weights together.

The sizes of the weights are one vector of a table, and each has a sign of its own. Some types store only seven signs
of eight, as the number of negative ones is even. A weight's code is its signed size.
"""

from __future__ import annotations

from functools import cache
from typing import ClassVar

import gguf
import torch
from torch import Tensor

from qcore import QuantSpec
from qcore_transformers.llama.formats import BlockFormat, Multiples

#: So many distances stay in the processor's cache until the least are found.
_PIECE = 1 << 18


@cache
def _table(name: str) -> Tensor:
    """[vectors, sizes]."""
    decoder = getattr(gguf.quants, name)
    decoder.init_grid()
    return torch.from_numpy(decoder.grid).flatten(0, -2).clone()


def _nearest(sizes: Tensor, costs: Tensor, table: Tensor) -> Tensor:
    """The table's nearest vector to each of [groups, features, channels], as [groups, channels].

    The weighted distance to v, less what is the same for all, is Σ cost·v² − 2 Σ cost·v·size: one matrix product.
    """
    weighted = table * costs.mT
    gains = torch.cat([2 * weighted, -(weighted * table).sum(2, keepdim=True)], 2).mT.contiguous()
    rows = torch.nn.functional.pad(sizes.mT, (0, 1), value=1.0)
    step = max(_PIECE // (len(sizes) * len(table)), 1) if sizes.is_cpu else 1 << 16
    return torch.cat([_argmax(gains.mT @ part.mT) for part in rows.split(step, 1)], 1)


def _argmax(scores: Tensor) -> Tensor:
    """Along the middle axis of three. On a CPU, torch's pooling finds it five times as fast as its `argmax`."""
    image = scores[:, :, None].permute(0, 3, 1, 2)
    return torch.nn.functional.adaptive_max_pool2d(image, 1, return_indices=True)[1].flatten(1)


class Vectors(BlockFormat):
    multiples: ClassVar[Multiples] = Multiples(1, 31, odd=True)
    #: Whether an even number of each vector's weights is negative.
    has_parity: ClassVar[bool] = False

    @property
    def table(self) -> Tensor:
        return _table(self.name)

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        largest = float(self.table.max())
        return -largest, largest

    def spanning(self, spec: QuantSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        scale = high.maximum(-low) / spec.highest
        return scale, torch.zeros_like(scale)

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        ratios = (x / scale).movedim(spec.axis, -1)
        vectors = ratios.reshape(1, -1, self.vector).mT
        codes = self._codes(vectors, vectors.new_ones(1, self.vector, 1))
        return codes.mT.reshape(ratios.shape).movedim(-1, spec.axis)

    def encode_vector(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor, costs: Tensor) -> Tensor:
        return self._codes(x / scale, costs / costs.amax(1, keepdim=True))

    def _codes(self, ratios: Tensor, costs: Tensor) -> Tensor:
        table = self.table.to(ratios.device)
        signs = torch.ones_like(ratios).copysign_(ratios)
        if self.has_parity:  # where they are odd, the sign that matters least is turned
            least = _argmax(-costs * ratios.abs())[:, None]
            signs.scatter_(1, least, signs.gather(1, least) * signs.prod(1, keepdim=True))
        parts = zip((ratios * signs).split(table.shape[1], 1), costs.split(table.shape[1], 1), strict=True)
        return signs * torch.cat([table[_nearest(sizes, own, table)].mT for sizes, own in parts], 1)

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return codes * scale

    def indices(self, codes: Tensor) -> Tensor:
        """The place in the table of each vector in some rows of codes."""
        table = self.table.long()
        digits = 64 ** torch.arange(table.shape[1])
        keys, places = (table * digits).sum(1).sort()
        found = (codes.abs().long().unflatten(1, (-1, len(digits))) * digits).sum(2)
        return places[torch.searchsorted(keys, found)]
