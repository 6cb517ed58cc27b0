"""A metric for a regression, where one wrong value matters more than the average."""

from dataclasses import dataclass

from torch import Tensor

import qcore


@dataclass
class PeakError(qcore.Metric):
    """The largest error in a sample, in the output's own units."""

    #: The most that it may be, on average over the samples.
    tolerance: float = 0.05

    title = "peak error"
    power = 2.0  # it is a size, and noise is a square

    def error(self, reference: Tensor, found: Tensor) -> float:
        return float((found - reference).abs().max())
