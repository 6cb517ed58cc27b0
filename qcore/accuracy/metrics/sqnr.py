"""The metrics for any output: its signal-to-noise ratio, or none."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field

from torch import Tensor

from qcore.accuracy.fidelity import Fidelity, decibels
from qcore.pipeline.metric import Metric


@dataclass
class Sqnr(Metric):
    """The signal-to-noise ratio against float: of the whole, of a small-valued part, and of the typical sample.

    A small-valued part is a set of slices along one axis that lie 26 dB or more below all the others. Probabilities
    that sum to 1 are taken whole. A mask's values, such as −10,000, are left out.

    An output that is not float, or is chosen by ArgMax, TopK or NMS, is judged by the values that it is chosen by.
    Where layers work on such a choice, as on a detector's proposals, the choice is held at the float run's, and those
    layers are judged too.

    Random numbers, and the results of Ceil, Floor and Round, are also held at the float run's, so that a speech model's
    two waveforms have the same noise and durations. What is rounded is judged too.
    """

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
