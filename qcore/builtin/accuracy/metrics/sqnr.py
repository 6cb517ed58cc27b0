"""The metrics for any output: its signal-to-noise ratio, or none."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from torch import Tensor

from qcore.builtin.accuracy.fidelity import Fidelity, decibels
from qcore.pipeline.metric import Metric


@dataclass
class Sqnr(Metric):
    """The signal-to-noise ratio against float: of the whole, of a small-valued part, and of the typical sample."""

    tolerance: float = field(default=1.0, init=False)
    #: The least ratio in dB, in place of the recipe's `min_sqnr`.
    floor: float | None = None

    title = "SQNR"

    def error(self, reference: Tensor, found: Tensor) -> float:
        fidelity = Fidelity(parts=False)
        fidelity.add(reference, found)
        return fidelity.share

    @property
    def typical(self) -> float:
        """The median sample's ratio, in dB. One loud sample cannot hide the others from it."""
        return decibels(1, statistics.median(self.errors.values()) if self.errors else 0)

    def show(self, error: float) -> str:
        return f"{decibels(1, error):.1f} dB"


@dataclass
class Unjudged(Metric):
    """No metric, for caches and states that matter only through the other outputs."""

    tolerance: float = field(default=1.0, init=False)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        pass
