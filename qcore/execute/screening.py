"""Samples that would mislead: one far larger than the rest, all alike, or an input that is always zero."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, compress

import torch
from torch import Tensor

from qcore.errors import listing
from qcore.execute.samples import Batch, Feed, Samples
from qcore.graph.tensors import raw_bytes

#: A sample is odd if its peak is this many times the one that nine in ten stay under.
_ODD_RATIO = 20.0
#: From this ratio on it is unusual, and calibration must not pass it over.
_UNUSUAL_RATIO = 1.25
#: Fewer samples than this say nothing about what is usual.
_FEWEST_TO_COMPARE = 10
#: From this size a value is a mask's, and not data.
_MASK = 1e18


@dataclass
class Screening:
    warnings: list[str] = field(default_factory=list)
    #: The numbers of the odd samples.
    odd: set[int] = field(default_factory=set)
    #: Those of the unusual ones.
    unusual: set[int] = field(default_factory=set)
    #: The float inputs that are zero throughout, though the samples differ in others.
    always_zero: list[str] = field(default_factory=list)


def screen(samples: Samples) -> Screening:
    peaks: dict[str, list[Tensor]] = defaultdict(list)
    distinct: set[bytes] = set()
    for feed, size in zip(samples, samples.sizes, strict=True):
        tensors = {name: value for name, value in feed.items() if isinstance(value, Tensor) and value.numel()}
        for name, value in tensors.items():
            if value.is_floating_point() and "mask" not in name.casefold():
                peaks[name].append(_peaks(_rows(value, size)))
        if len(distinct) < 2:
            distinct |= _fingerprints(feed, size)
    found, by_input = Screening(), {name: torch.cat(parts) for name, parts in peaks.items()}
    if len(distinct) < 2:
        zeros = by_input and not any(sizes.any() for sizes in by_input.values())
        alike = f"all samples are {'zero' if zeros else 'the same'}"
        cause = "there is only one sample" if samples.size == 1 else alike
        warning = f"{cause}, so ranges and figures say nothing about other inputs; give a few hundred real ones"
        return Screening([warning])
    found.always_zero = [name for name, sizes in by_input.items() if not sizes.any()]
    for name in found.always_zero:
        found.warnings.append(
            f'the input "{name}" is zero in every sample, so nothing computed from it gets a static range; if it is '
            "a state, give samples from the middle of a stream"
        )
    for name, sizes in by_input.items():
        if len(sizes) != samples.size:  # the input is empty in some
            continue
        usual = float(sizes.kthvalue(len(sizes) - len(sizes) // 10).values)
        found.unusual.update(compress(chain(*samples.numbers), (sizes > _UNUSUAL_RATIO * usual).tolist()))
        odd = list(compress(chain(*samples.numbers), (sizes > _ODD_RATIO * usual).tolist()))
        if odd and usual and samples.size >= _FEWEST_TO_COMPARE:
            found.odd.update(odd)
            found.warnings.append(
                f'sample {listing(map(str, odd))} reaches {float(sizes.max()):.3g} in "{name}", where the others stay '
                f"near {usual:.3g}; it may not be preprocessed as they are"
            )
    return found


def _rows(value: Tensor, size: int) -> Tensor:
    """One row for each sample. A value without a batch axis is that of all."""
    if value.ndim and len(value) >= size and (len(value) == size or size > 1):
        return value[:size].reshape(size, -1)
    return value.reshape(1, -1).expand(size, -1)


def _peaks(rows: Tensor) -> Tensor:
    peaks = torch.maximum(rows.amax(1), -rows.amin(1)).float()
    return peaks if (peaks < _MASK).all() else rows.float().abs().where(rows.float().abs() < _MASK, 0).amax(1)


def _fingerprints(feed: Feed, size: int) -> set[bytes]:
    digests = [hashlib.sha256() for _ in range(size)]
    for value in feed.values():
        for index, digest in enumerate(digests):
            if isinstance(value, Tensor):
                digest.update(raw_bytes(_rows(value, size)[index]) if value.numel() else b"")
            else:
                digest.update(repr(value[index] if len(value) == size else value).encode())
    return {digest.digest() for digest in digests}


@dataclass(frozen=True, eq=False)
class _Patched:
    """A batch in which the odd samples are replaced by another, so that it keeps its shape."""

    batch: Batch
    rows: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.batch.size

    def read(self) -> Feed:
        feed = self.batch.read()
        for name, value in feed.items():
            if getattr(value, "ndim", 0) and len(value) >= self.size:
                feed[name] = value[[self.rows[row % self.size] for row in range(len(value))]]
        return feed


def without_odd(samples: Samples, odd: set[int]) -> Samples:
    """The samples that set the ranges."""
    batches, numbers = [], []
    for batch, own in zip(samples.batches, samples.numbers, strict=True):
        usual = [row for row, number in enumerate(own) if number not in odd]
        if not usual:
            continue
        if len(usual) < batch.size:
            batch = _Patched(batch, tuple(row if row in usual else usual[0] for row in range(batch.size)))
        batches.append(batch)
        numbers.append(own)
    return Samples(batches, samples.notes, samples.sources, numbers)
