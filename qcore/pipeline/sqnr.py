"""The signal-to-noise ratio, which is measured of every output, and on which a recipe sets its floor."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qcore.pipeline.metric import Claim, Example, Metric
from qcore.pipeline.variation import CONSTANT, Variation, standard_error_db

#: Reported for equal values, so that every figure is finite.
EXACT_DB = 200.0
#: Slices whose power is this far below that of all the others are another kind of quantity: scores beside boxes.
_GAP = 400.0
#: Anything this far below the rest is rounding residue.
_RESIDUE = 1e-12
#: With fewer samples, a slice may vary far less than the others by chance.
_FEWEST_FOR_VARYING_PARTS = 8
#: Fewer samples may round to the same value by chance.
_FEWEST_FOR_STUCK = 4
#: Values from this size up are a mask's, if a gap parts them from all the others.
_MASK = 5000.0
#: The squares of many errors of this size still sum to a float32.
_LARGEST_ERROR = 1e15
#: A class has vanished if it keeps less than this share of its places, of which it had at least so many.
VANISHED_SHARE, FEWEST_TO_VANISH = 0.25, 256
#: A label that is rarer than this may be a speck that was a close call.
_RARE_LABEL = 1e-3


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return EXACT_DB
    return max(-EXACT_DB, min(EXACT_DB, 10 * math.log10(signal / noise))) if signal / noise > 0 else -EXACT_DB


def _unmasked(reference: Tensor, found: Tensor) -> Tensor:
    """Leave out what says nothing about noise: NaN, infinity, and a mask's value that both runs have."""
    sizes = reference.float().abs()
    real = sizes < 1e18
    if (huge := real & (sizes >= _MASK)).any():
        rest = sizes.where(real & ~huge, 0).max()
        if rest > 0 and sizes[huge].min() > rest * _GAP**0.5:
            real &= ~huge | ~((reference.float() - found).abs() < 1e-3 * sizes)
    return real


def _signal_and_error(reference: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """Both are zero where the reference holds a mask's value, and the error is finite."""
    reference, found = reference.float(), found.float()
    if reference.numel() and not reference.abs().max() < _MASK:
        real = _unmasked(reference, found)
        reference, found = reference.where(real, 0), found.where(real, 0)
    return reference, (found - reference).nan_to_num_(_LARGEST_ERROR).clamp_(-_LARGEST_ERROR, _LARGEST_ERROR)


def _are_alike(one: Tensor, other: Tensor) -> bool:
    """But for the rounding that another place in a batch may bring."""
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-6, atol=0)


def _count_labels(labels: Tensor) -> dict[int, int]:
    values, counts = labels.long().unique(return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _share(signal: float, noise: float) -> float:
    if not signal:
        return math.inf if noise else 0.0
    return noise / signal


class _Part(NamedTuple):
    """Some slices along one axis."""

    axis: int
    chosen: Tensor
    signal: float
    noise: float


def _small_parts(axis: int, signal: Tensor, noise: Tensor, among: Tensor) -> Iterator[_Part]:
    """The slices `among` which a gap parts from all those with more signal."""
    levels = signal[among & (signal > signal.max() * _RESIDUE)].sort().values
    for level in levels[:-1][levels[1:] > levels[:-1] * _GAP]:
        chosen = among & (signal <= level)
        yield _Part(axis, chosen, float(signal[chosen].sum()), float(noise[chosen].sum()))


@dataclass
class Sqnr(Metric):
    """The signal-to-noise ratio against float: of the whole, of what varies, of small parts, of the typical sample.

    What varies is the output less each element's mean over the samples, so an offset is no signal. An output that is
    the same for all samples is taken whole.

    A small-valued part is a set of slices along one axis that lie, or vary, 26 dB or more below all the others.
    Probabilities that sum to 1 are taken whole. A mask's values, such as −10,000, are left out.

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

    def __post_init__(self) -> None:
        self.signal = self.noise = self._overlap = 0.0
        self.is_float = True
        #: The number of elements seen.
        self.count = self.equal = 0
        #: Whether it has NaN or infinity where the float model has a number.
        self.has_nan = False
        #: For integers: how often the float model gives each, and how often the other one gives it in the same place.
        self.labels: Counter[int] = Counter()
        self.kept: Counter[int] = Counter()
        #: False where its offset counts as signal, and what varies is not looked at.
        self.centred = True
        #: False where what varies is measured, but only the whole is held to the floor.
        self.floors_varying = True
        self._variation = Variation()
        #: What the other model has given, for as long as that is the same for every sample.
        self._constant: Tensor | None = None
        #: Of what may be scores over classes: all rows, and those whose largest value stays in its place.
        self.rows = self.same_top = 0
        #: Over the samples, the sums of products of their signal and noise.
        self._products = torch.zeros(2, 2, dtype=torch.float64)
        #: For each axis that may hold parts: signal and noise of each slice. None until a tensor shows its axes.
        self._slices: dict[int, Tensor] | None = None

    @classmethod
    def whole(cls) -> Self:
        """One that looks for no small-valued parts, which is quicker."""
        sqnr = cls()
        sqnr._slices = {}
        return sqnr

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        return (Claim(name, 0.0) for name in example.values)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        unmasked, signal, noise = self._sum_up(reference, found)
        if not self.is_float:
            self.labels.update(_count_labels(reference))
            if reference.shape == found.shape:
                self.kept.update(_count_labels(reference.long()[reference == found]))
            return
        share = _share(signal, noise)
        self._compare_with_earlier(found)
        self.errors[sample] = math.inf if math.isnan(share) else share
        if self.centred:
            self._variation.add(unmasked, noise)
        self._count_top_choices(reference, found)

    def _compare_with_earlier(self, found: Tensor | None) -> None:
        earlier = self._constant
        if not self.errors:
            self._constant = None if found is None else found.detach().clone()
        elif earlier is not None and (found is None or not _are_alike(earlier, found)):
            self._constant = None

    def error(self, reference: Tensor, found: Tensor) -> float:
        return self.whole().accumulate(reference, found)

    def accumulate(self, reference: Tensor, found: Tensor) -> float:
        """Add two tensors, of any number of samples, to the sums. Returns their own share of noise.

        Unlike `add` it does not look for what varies between samples, so it suits the values inside a model.
        """
        _, signal, noise = self._sum_up(reference, found)
        return _share(signal, noise)

    def _sum_up(self, reference: Tensor, found: Tensor) -> tuple[Tensor, float, float]:
        """Returns the reference without a mask's values, its energy, and that of the error."""
        self.is_float = reference.is_floating_point()
        if reference.shape != found.shape:  # a selection came out differently: all of the signal is lost
            found = torch.zeros_like(reference)
        reference, found = reference.detach().cpu(), found.detach().cpu()
        self.count += reference.numel()
        if not self.is_float:
            self.equal += int((reference == found).sum())
            return reference, 0.0, 0.0
        reference, error = _signal_and_error(reference, found)
        powers = torch.stack([reference, error]).square_()
        samples = len(reference) if reference.ndim > 1 and reference.numel() else 1
        rows = powers.reshape(2, samples, -1).sum(2).double()
        signal, noise = rows.sum(1).tolist()
        if noise > _LARGEST_ERROR:
            self.has_nan |= bool(((error != 0) & ~found.isfinite()).any())
        self.signal += signal
        self.noise += noise
        self._overlap += float(torch.dot(reference.flatten(), error.flatten()))
        self._products = self._products + rows @ rows.T
        self._add_slices(reference, powers)
        return reference, signal, noise

    def _add_slices(self, reference: Tensor, powers: Tensor) -> None:
        """An axis is given up as soon as its length varies."""
        first_axis = 1 if reference.ndim > 1 else 0
        axes = range(first_axis, reference.ndim) if self._slices is None else list(self._slices)
        earlier, self._slices = self._slices or {}, {}
        for axis in axes:
            if axis >= reference.ndim or reference.shape[axis] <= 1 or not reference.numel():
                continue
            sums = powers.movedim(axis + 1, 1).unsqueeze(-1).sum(list(range(2, powers.ndim + 1))).double()
            # Probabilities are all one kind of quantity, however small some are.
            are_shares = bool(((reference.sum(axis) - 1).abs() < 1e-2).all())
            if not are_shares and earlier.get(axis, sums).shape == sums.shape:
                self._slices[axis] = sums + earlier.get(axis, 0)

    def _count_top_choices(self, reference: Tensor, found: Tensor) -> None:
        if reference.ndim > 2 and reference.shape[2:].numel() == 1:  # scores straight from a pooled Conv
            reference, found = reference.flatten(1), found.flatten(1)
        if reference.ndim == 2 and reference.shape[1] > 1:
            self.rows += len(reference)
            if reference.shape == found.shape:
                self.same_top += int((reference.argmax(1) == found.argmax(1)).sum())

    def merge(self, other: Self) -> None:
        if other.errors:
            self._compare_with_earlier(other._constant)
        super().merge(other)
        self.is_float &= other.is_float
        self.signal += other.signal
        self.noise += other.noise
        self.count += other.count
        self._overlap += other._overlap
        self.has_nan |= other.has_nan
        self.equal += other.equal
        self.labels += other.labels
        self.kept += other.kept
        self.rows += other.rows
        self.same_top += other.same_top
        self._variation.merge(other._variation)
        self._products = self._products + other._products
        if self._slices is None:
            self._slices = other._slices
        elif other._slices is not None:
            both = ((axis, sums, other._slices[axis]) for axis, sums in self._slices.items() if axis in other._slices)
            self._slices = {axis: ours + theirs for axis, ours, theirs in both if ours.shape == theirs.shape}

    def show(self, error: float) -> str:
        return f"{decibels(1, error):.1f} dB"

    def describe(self) -> str:
        """The ratio of the whole, and the lowest of the others if a reader would miss it."""
        lowest, part = self.lowest
        if part == "whole":
            return f"SQNR {lowest:.1f} dB"
        where = {"small": "its small-valued part", "varying": "what varies", "typical": "the typical sample"}
        return f"SQNR {self.overall:.1f} dB, {lowest:.1f} dB in {where[part]}"

    @property
    def lowest(self) -> tuple[float, str]:
        """The lowest ratio, and what it is of: "small", "varying" or "typical"; or "whole", if that is within 1 dB."""
        parts = {self.worst: "small", self._floored: "varying", self.typical: "typical"}
        lowest = min(parts)
        return lowest, "whole" if lowest > self.overall - 1 else parts[lowest]

    @property
    def overall(self) -> float:
        """The ratio of the whole, in dB."""
        return decibels(self.signal, self.noise)

    @property
    def varies(self) -> bool:
        """Whether the float value is known to differ between the samples."""
        return self._variation.energy > self.signal * CONSTANT

    @property
    def is_stuck(self) -> bool:
        """Whether the other model gives the same for all samples, though the float model does not."""
        return self._constant is not None and len(self.errors) >= _FEWEST_FOR_STUCK and self.varies

    @property
    def _varying_signal(self) -> float:
        return min(self._variation.energy, self.signal) if self.varies else self.signal

    @property
    def varying(self) -> float:
        """The ratio of what varies between the samples to all of the noise, in dB. A constant has about 0."""
        return decibels(self._varying_signal, self.noise)

    @property
    def _floored_signal(self) -> float:
        return self._varying_signal if self.floors_varying else self.signal

    @property
    def _floored(self) -> float:
        return decibels(self._floored_signal, self.noise)

    @property
    def worst(self) -> float:
        """The lowest ratio of the whole, of what varies, and of the small-valued parts, in dB."""
        return min([self._floored, *(decibels(part.signal, part.noise) for part in self._parts())])

    @property
    def typical(self) -> float:
        """The median sample's ratio, in dB. One loud sample cannot hide the others from it."""
        return decibels(1, statistics.median(self.errors.values()) if self.errors else 0)

    @property
    def share(self) -> float:
        """The noise as a share of the signal."""
        return _share(self.signal, self.noise)

    @property
    def cosine(self) -> float | None:
        """Between all the float values and all the others; None if either are all zero."""
        powers = self.signal * (self.signal + 2 * self._overlap + self.noise)
        return max(-1.0, min((self.signal + self._overlap) / math.sqrt(powers), 1.0)) if powers > 0 else None

    @property
    def uncertainty_db(self) -> float:
        """The standard error of `overall` or of `varying`, whichever is larger, from how much the samples differ."""
        whole = standard_error_db(torch.tensor([self.signal, self.noise], dtype=torch.float64), self._products)
        return max(whole, self._variation.uncertainty_db) if self.varies and self.floors_varying else whole

    @property
    def agreement(self) -> float:
        """For integers: the share that is equal."""
        return self.equal / self.count if self.count else 1.0

    @property
    def vanished_label(self) -> int | None:
        """For integers: one that is all but gone. A small class changes too few of them to show in `agreement`."""
        fewest = max(FEWEST_TO_VANISH, self.count * _RARE_LABEL)
        common = (label for label, count in self.labels.items() if count >= fewest)
        return next((label for label in common if self.kept[label] < self.labels[label] * VANISHED_SHARE), None)

    @property
    def top1_agreement(self) -> float | None:
        """For a matrix: the share of the rows whose largest value stays in its place."""
        return self.same_top / self.rows if self.rows else None

    def _parts(self) -> Iterator[_Part]:
        for axis, (signal, noise) in (self._slices or {}).items():
            yield from _small_parts(axis, signal, noise, among=torch.ones_like(signal, dtype=torch.bool))
            varying = self._variation.by_slice(axis)
            if varying is not None and len(self.errors) >= _FEWEST_FOR_VARYING_PARTS:
                yield from _small_parts(axis, varying, noise, among=varying > signal * CONSTANT)

    def importance(self, value: Tensor) -> Tensor:
        """For each element, one over the signal of the smallest part that it belongs to."""
        weights = value.new_full((), 1 / self._floored_signal if self.signal else 0.0)
        for axis, chosen, signal, _ in self._parts():
            shaped = chosen.reshape(-1, *[1] * (value.ndim - axis - 1)).to(value.device)
            if len(chosen) == value.shape[axis]:
                weights = torch.maximum(weights, shaped * (1 / signal))
        return weights
