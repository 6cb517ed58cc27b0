"""How close an output is to its float self, in a way that also sees its small-valued part."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.accuracy.discrete import held_values
from qcore.data.padding import without_padding
from qcore.execute.executor import Executor
from qcore.execute.processes import ProcessGroup
from qcore.graph.graph import Graph

#: Reported for equal values, so that every figure is finite.
EXACT_DB = 200.0
#: Slices whose power is this far below that of all the others are another kind of quantity: scores beside boxes.
_GAP = 400.0
#: Anything this far below the rest is rounding residue.
_RESIDUE = 1e-12
#: Values from this size up are a mask's, if a gap parts them from all the others.
_MASK = 5000.0
#: The squares of many errors of this size still sum to a float32.
_LARGEST_ERROR = 1e15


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
    if reference.shape != found.shape:  # a selection came out differently: all of the signal is lost
        found = torch.zeros_like(reference)
    reference, found = reference.float(), found.float()
    if reference.numel() and not reference.abs().max() < _MASK:
        real = _unmasked(reference, found)
        reference, found = reference.where(real, 0), found.where(real, 0)
    return reference, (found - reference).nan_to_num_(_LARGEST_ERROR).clamp_(-_LARGEST_ERROR, _LARGEST_ERROR)


class Fidelity:
    """Sums of signal and noise for one value, over any number of batches. Without `parts` it is quicker."""

    def __init__(self, *, parts: bool = True) -> None:
        self.signal = self.noise = self._overlap = 0.0
        self.is_float = True
        #: The number of elements seen.
        self.count = self._equal = 0
        #: Over the samples, the sums of products of their signal and noise.
        self._products = torch.zeros(2, 2, dtype=torch.float64)
        #: For each axis that may hold parts: signal and noise of each slice.
        self._slices: dict[int, Tensor] | None = None if parts else {}

    def add(self, reference: Tensor, found: Tensor) -> None:
        self.is_float = reference.is_floating_point()
        if reference.shape != found.shape:
            found = torch.zeros_like(reference)
        reference, found = reference.detach().cpu(), found.detach().cpu()
        self.count += reference.numel()
        if not self.is_float:
            self._equal += int((reference == found).sum())
            return
        reference, error = _signal_and_error(reference, found)
        self._overlap += float(torch.dot(reference.flatten(), error.flatten()))
        powers = torch.stack([reference, error]).square_()
        rows = powers.reshape(2, len(reference) if reference.ndim > 1 and reference.numel() else 1, -1).sum(2).double()
        signal, noise = rows.sum(1).tolist()
        self.signal, self.noise, self._products = (
            self.signal + signal,
            self.noise + noise,
            self._products + rows @ rows.T,
        )
        axes = range(reference.ndim > 1, reference.ndim) if self._slices is None else list(self._slices)
        earlier, self._slices = self._slices or {}, {}
        for axis in (
            axis for axis in axes if axis < reference.ndim and reference.shape[axis] > 1 and reference.numel()
        ):
            sums = powers.movedim(axis + 1, 1).unsqueeze(-1).sum(list(range(2, powers.ndim + 1))).double()
            # Probabilities are all one kind of quantity, however small some are.
            shares = bool(((reference.sum(axis) - 1).abs() < 1e-2).all())
            if not shares and earlier.get(axis, sums).shape == sums.shape:
                self._slices[axis] = sums + earlier.get(axis, 0)

    def merge(self, other: Fidelity) -> None:
        """Take in what another has measured of the same value."""
        self.is_float &= other.is_float
        self.signal, self.noise = self.signal + other.signal, self.noise + other.noise
        self._overlap += other._overlap
        self.count, self._equal = self.count + other.count, self._equal + other._equal
        self._products = self._products + other._products
        if self._slices is None or other._slices is None:
            self._slices = other._slices if self._slices is None else self._slices
        else:
            both = ((axis, sums, other._slices[axis]) for axis, sums in self._slices.items() if axis in other._slices)
            self._slices = {axis: ours + theirs for axis, ours, theirs in both if ours.shape == theirs.shape}

    @property
    def sqnr(self) -> float:
        """The signal-to-noise ratio of the whole, in dB."""
        return decibels(self.signal, self.noise)

    @property
    def share(self) -> float:
        """The noise as a share of the signal."""
        if not self.signal:
            return math.inf if self.noise else 0.0
        return self.noise / self.signal

    @property
    def cosine(self) -> float | None:
        """Between all the float values and all the others; None if either are all zero."""
        powers = self.signal * (self.signal + 2 * self._overlap + self.noise)
        return max(-1.0, min((self.signal + self._overlap) / math.sqrt(powers), 1.0)) if powers > 0 else None

    @property
    def uncertainty(self) -> float:
        """The standard error of `sqnr`, in dB, from how much the samples differ."""
        if not (self.signal and self.noise):
            return 0.0
        slope = torch.tensor([1 / self.signal, -1 / self.noise], dtype=torch.float64)
        return 10 / math.log(10) * math.sqrt(max(float(slope @ self._products @ slope), 0))

    @property
    def agreement(self) -> float:
        """For integers: the share that is equal."""
        return self._equal / self.count if self.count else 1.0

    def parts(self) -> list[tuple[int, Tensor, float, float]]:
        """The small-valued parts: an axis, which of its slices, and their signal and noise."""
        found = []
        for axis, (signal, noise) in (self._slices or {}).items():
            levels = signal[signal > signal.max() * _RESIDUE].sort().values
            for level in levels[:-1][levels[1:] > levels[:-1] * _GAP]:
                chosen = signal <= level
                found.append((axis, chosen, float(signal[chosen].sum()), float(noise[chosen].sum())))
        return found

    @property
    def worst(self) -> float:
        """The lowest ratio of the whole and of its small-valued parts, in dB."""
        return min([self.sqnr, *(decibels(signal, noise) for _, _, signal, noise in self.parts())])

    def importance(self, value: Tensor) -> Tensor:
        """For each element, one over the signal of the smallest part that it belongs to."""
        weights = value.new_full((), 1 / self.signal if self.signal else 0.0)
        for axis, chosen, signal, _ in self.parts():
            shaped = chosen.reshape(-1, *[1] * (value.ndim - axis - 1)).to(value.device)
            if len(chosen) == value.shape[axis]:
                weights = torch.maximum(weights, shaped * (1 / signal))
        return weights


def compare(
    reference: Executor,
    other: Executor,
    feeds: Iterable[Mapping[str, Any]],
    names: Iterable[str] | None = None,
    *,
    team: ProcessGroup | None = None,
) -> dict[str, Fidelity]:
    """Run two executors side by side, and measure the outputs or the named values.

    The second is given the first's `held_values`, without which the two would not be computing the same thing.
    With a `team`, each process gives its own feeds and gets the measures of all.
    """
    measures = {name: Fidelity() for name in (reference.graph.outputs if names is None else names)}
    wanted = with_held_values(reference.graph, measures)
    with torch.no_grad(), other.frozen():
        for feed in feeds:
            expected = reference.run(feed, wanted)
            found = run_beside(other, feed, expected, measures)
            for name, fidelity in measures.items():
                sides = [value if isinstance(value, list) else [value] for value in (expected[name], found[name])]
                for pair in zip(*sides, strict=False):
                    if isinstance(pair[0], Tensor):
                        fidelity.add(*(without_padding(feed, side) for side in pair))
    measures, *others = (team or ProcessGroup()).gather(measures)
    for theirs in others:
        for name, fidelity in measures.items():
            fidelity.merge(theirs[name])
    return measures


def with_held_values(graph: Graph, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*names, *held_values(graph)]))


def run_beside(
    executor: Executor, feed: Mapping[str, Any], expected: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """The named values, given the held ones among the float model's `expected`."""
    held = {name: value for name, value in expected.items() if name not in names and executor.graph.producer(name)}
    return executor.run({**feed, **held}, names)
