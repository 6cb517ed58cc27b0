"""A float GGUF file without its matrices: its keys, and where in the model the rows of each matrix lie.

A family's table gives one (`layout.py`), and so does a float file (`base.py`). Placement and the writer read only this.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcore.graph import release
from qcore_transformers.llama.container import Keys, Stored, rows_at_once

TABLE, HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Matrix:
    """A tensor whose rows are those of parameters. Experts' matrices count as one, each below the last."""

    shape: tuple[int, ...]
    #: Each with whether its columns are the rows. Their rows are numbered through.
    parameters: Mapping[str, bool]
    #: The numbers of the rows that it takes, unless it takes all in order.
    rows: Tensor | None = None
    #: The same for the columns.
    columns: Tensor | None = None
    #: What each of its rows is multiplied by, if anything.
    factors: Tensor | None = None

    def pieces(self, read: Callable[[str], Sequence[Tensor]]) -> Iterator[tuple[list[Tensor], Tensor | float]]:
        """Some rows at a time of the tensors that `read` gives for a parameter, with the rows' factors.

        Each of those tensors has one column for every so many of the parameter's, as the scales of blocks have.
        """
        parts = [[as_rows(part, turned) for part in read(name)] for name, turned in self.parameters.items()]
        wholes = parts[0] if len(parts) == 1 else [torch.cat(same) for same in zip(*parts, strict=True)]
        step = rows_at_once(self.shape[-1])
        for start in range(0, math.prod(self.shape[:-1]), step):
            stretch = slice(start, start + step)
            rows = stretch if self.rows is None else self.rows[stretch]
            factors = 1.0 if self.factors is None else self.factors[stretch, None]
            yield [self._in_order(whole[rows]) for whole in wholes], factors
        release(*wholes)

    def values(self, read: Callable[[str], Tensor]) -> Iterator[Tensor]:
        for (values,), factors in self.pieces(lambda name: [read(name)]):
            yield values if self.factors is None else values.float() * factors

    def _in_order(self, rows: Tensor) -> Tensor:
        if self.columns is None:
            return rows
        width = self.shape[-1] // rows.shape[1]
        return rows[:, self.columns[::width] // width]

    def keeps_blocks(self, size: int) -> bool:
        """Whether the columns move only in whole blocks of this size."""
        if self.columns is None:
            return True
        blocks = self.columns.reshape(-1, size) // size
        return bool((blocks == blocks[:, :1]).all())


@dataclass(frozen=True)
class Description:
    keys: Keys
    tensors: Mapping[str, Matrix | Stored]
    #: For each parameter that the file stores only as another, that one.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: Sentences for the user.
    notes: Sequence[str] = ()


def as_rows(tensor: Tensor, transposed: bool) -> Tensor:
    return (tensor.mT if transposed else tensor).flatten(0, -2)


def role(name: str) -> str:
    """Of a tensor's name in a GGUF file: "attn_q" for "blk.3.attn_q.weight", and "ssm_a" for "blk.3.ssm_a"."""
    return name.split(".")[2 if name.startswith("blk.") else 0]


def block_of(name: str) -> int:
    """The first number in a tensor's or a parameter's name, or -1."""
    return next((int(word) for word in name.split(".") if word.isdecimal()), -1)
