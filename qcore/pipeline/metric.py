"""The interface of a metric."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

from torch import Tensor

from qcore.errors import InputError


@dataclass
class Metric:
    """How far one quantized output is from its float self. A subclass needs only `error`, and its own `tolerance`.

    It is shown one sample at a time, without padding, and with a batch axis of 1 where the output has one.
    """

    #: The largest mean error that `quantize` accepts.
    tolerance: float = 0.01
    #: The error of each sample so far, by the sample's number.
    errors: dict[int, float] = field(default_factory=dict, init=False, repr=False)

    #: The error's name in a summary.
    title: ClassVar[str] = "error"
    #: `verify`, which looks for broken files, accepts this many times the default tolerance.
    leniency: ClassVar[float] = 1.0
    #: The power of the error that grows in proportion to the noise's energy.
    power: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < math.inf:
            raise InputError(f"the tolerance must be finite and above 0, not {self.tolerance}")

    @property
    def suffices(self) -> bool:
        """Whether, on the samples so far, it says enough for the output to need no floor on its SQNR."""
        return True

    def read(self, values: Mapping[str, Tensor], name: str) -> Tensor:
        """What it judges, from all the outputs of a batch. A metric of several outputs joins them here."""
        return values[name]

    def error(self, reference: Tensor, found: Tensor) -> float:
        """Of one sample: 0 where the two are equal, and more the further they are apart."""
        raise NotImplementedError

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        error = float(self.error(reference, found))
        self.errors[sample] = math.inf if math.isnan(error) else error

    def merge(self, other: Self) -> None:
        """Take in what another of the same kind has seen of other samples."""
        self.errors |= other.errors

    @property
    def mean(self) -> float:
        """The figure that is held to the `tolerance`."""
        return statistics.fmean(self.errors.values()) if self.errors else 0.0

    @property
    def uncertainty(self) -> float:
        """The standard error of `mean`."""
        if len(self.errors) < 2 or not math.isfinite(self.mean):
            return 0.0
        return statistics.stdev(self.errors.values()) / math.sqrt(len(self.errors))

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """Differences whose squares sum to a smooth stand-in for a sample's error. Gradients must reach `found`."""
        return (found - reference) / reference.square().sum().sqrt().clamp(min=1e-20)

    def loss(self, reference: Tensor, found: Tensor) -> Tensor:
        """What training makes small."""
        return self.residuals(reference, found).square().sum()

    def show(self, error: float) -> str:
        """An error as a person reads it."""
        return f"{error:.3g}"

    def describe(self) -> str:
        """The figure over all samples, in plain words."""
        return f"{self.title} {self.show(self.mean)}"
