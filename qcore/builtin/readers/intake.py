"""What is gathered while one source of samples is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from qcore.builtin.readers.arrays import Array, Spool
from qcore.builtin.readers.blocks import Block, Form, Origin, arrange
from qcore.builtin.readers.naming import Inputs, Key, match


@dataclass
class Intake:
    inputs: Inputs
    #: How many samples are wanted, so that a costly source need not read them all.
    limit: int | None = None
    blocks: list[Block] = field(default_factory=list)
    size: int = 0
    notes: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    spool: Spool = field(default_factory=Spool)

    def add(self, leaves: Mapping[Key, Array], origin: Origin, form: Form, *, keep: bool = False) -> None:
        """Take the samples in some arrays; with `keep`, a copy of them."""
        arrays = match(leaves, self.inputs, str(origin), self.notes)
        if keep:
            arrays = {name: self.spool.keep(array) for name, array in arrays.items()}
        for block in arrange(arrays, self.inputs, origin, form):
            self.blocks.append(block)
            self.size += block.size
