"""The metric for any output: its signal-to-noise ratio."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from qcore.builtin.accuracy.fidelity import Fidelity, decibels
from qcore.pipeline.metric import Metric


@dataclass
class Sqnr(Metric):
    """The signal-to-noise ratio against the float output."""

    #: The largest noise, as a share of the signal.
    tolerance: float = 0.008

    title = "SQNR"

    def error(self, reference: Tensor, found: Tensor) -> float:
        fidelity = Fidelity()
        fidelity.add(reference, found)
        return float(10 ** (-fidelity.worst / 10))

    def show(self, error: float) -> str:
        return f"{decibels(1, error):.1f} dB"
