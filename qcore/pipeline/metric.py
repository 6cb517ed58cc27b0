"""The interface of a metric."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor

from qcore.errors import InputError
from qcore.execute.padding import by_sample
from qcore.graph.feedback import recurrent_states
from qcore.graph.graph import Graph

#: A model's values by name.
Values = Mapping[str, Any]
#: A metric's name, and its options.
MetricChoice = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """The float model's values on one feed, from which a metric tells whether it suits them."""

    graph: Graph
    feed: Values
    values: Values
    #: The metrics that the recipe gives to some of the values.
    asked: Mapping[str, MetricChoice] = field(default_factory=dict)
    #: Whether the outputs are held to their metrics, and not only to a floor on SQNR.
    by_task: bool = True
    #: False where the model has no batch axis, so that a feed is one whole sample.
    batched: bool = True

    @cached_property
    def floats(self) -> dict[str, Tensor]:
        """The values that are float tensors."""
        tensors = {name: value for name, value in self.values.items() if isinstance(value, Tensor)}
        return {name: value.float() for name, value in tensors.items() if value.is_floating_point()}

    @cached_property
    def states(self) -> dict[str, str]:
        """For each output that is a streaming model's state, the input that takes it at the next step."""
        return recurrent_states(self.graph, self.feed, self.values)

    @cached_property
    def first_sample(self) -> dict[str, Tensor]:
        """The first sample's part of each float tensor, where that has an axis and a finite number."""
        parts = {name: by_sample(self.feed, value, self.batched)[0] for name, value in self.floats.items()}
        return {name: part for name, part in parts.items() if part.ndim and part.isfinite().any()}


@dataclass(frozen=True)
class Claim:
    """A metric's word that it suits a value. The surest claim wins, unless the recipe asks for another metric."""

    name: str
    #: From 0 to 1.
    sureness: float
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Computes, from all the values, what is judged in this one's place.
    decode: Callable[[Values], Tensor] | None = None
    #: Whether the graph leaves no doubt. Only then may the metric replace the floor on SQNR; a guess adds to it.
    certain: bool = False
    #: The output whose metric reads this one too. The floor on SQNR holds here for as long as it holds there.
    part_of: str | None = None
    #: Whether the task surely ignores the value's offset, and its noise. The floor then holds for the whole only.
    ignores_offset: bool = False


@dataclass
class Metric:
    """How far one quantized output is from its float self. A subclass needs only `error`, and its own `tolerance`.

    It is shown one sample at a time, without padding, and with a batch axis of 1 where the output has one.
    The outputs of a model without a batch axis are given one.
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
    #: False for a metric that exempts its output from any requirement.
    judges: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 < self.tolerance < math.inf:
            raise InputError(f"the tolerance must be finite and above 0, not {self.tolerance}")

    @classmethod
    def claims(cls, example: Example) -> Iterable[Claim]:
        """The values that it suits without being asked for.

        Installing a package never changes what a recipe does, so only the metrics that are built in, or that a program
        gives to its `Registry`, are asked.
        """
        return ()

    @property
    def suffices(self) -> bool:
        """Whether, on the samples so far, it says enough for the output to need no floor on its SQNR."""
        return True

    @property
    def caveat(self) -> str | None:
        """What the samples so far lack for this task, and what to give instead. The summary warns of it."""
        return None

    @property
    def chance(self) -> float:
        """The mean error of an output that knows nothing of the sample, such as the best constant; if that is known.

        An output that comes near it is ruined, and the default tolerance is never more than a third of it.
        """
        return math.inf

    def read(self, values: Mapping[str, Tensor], name: str) -> Tensor:
        """What it judges, from all the outputs of a batch. A metric of several outputs joins them here."""
        return values[name]

    def error(self, reference: Tensor, found: Tensor) -> float:
        """Of one sample: 0 where the two are equal, and more the further they are apart."""
        raise NotImplementedError

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        """Take in one sample, by its number."""
        error = float(self.error(reference, found))
        self.errors[sample] = math.inf if math.isnan(error) else error

    def add_feed(self, feed: Mapping[str, Any], reference: Tensor, found: Tensor) -> None:
        """Take in a whole batch with its inputs, for `figures` that depend on those."""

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
        """The figures over all samples, in a few words. The one that is held to the tolerance comes last."""
        return f"{self.title} {self.show(self.mean)}"

    def figures(self) -> dict[str, float]:
        """What it adds to its output's entry in `--json`."""
        return {}
