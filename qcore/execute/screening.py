"""What each sample holds, and which would mislead: one far larger than the rest, copies, or a constant zero."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcore.errors import listing
from qcore.execute.padding import without_padding
from qcore.execute.samples import Batch, Divisible, Feed, Samples, spread
from qcore.graph.tensors import raw_bytes

#: A sample is odd if its peak is this many times the one that nine in ten stay under.
_ODD_RATIO = 10.0
#: From this ratio on it is unusual, and calibration must not pass it over.
_UNUSUAL_RATIO = 1.25
#: Fewer samples than this say nothing about what is usual.
_FEWEST_TO_COMPARE = 10
#: With this many different samples, copies among them do no harm.
_ENOUGH_DISTINCT = 100
#: Pictures show one scene if a pixel varies between them by less than this share of how the pixels of one vary.
_ONE_SCENE = 0.01
#: So many pixels of each tell that.
_GLIMPSED = 128
#: From this size a value is a mask's, and not data.
_MASK = 1e18


@dataclass(eq=False)
class Piece:
    """One sample, or a feed that cannot be divided."""

    batch: Batch
    numbers: Sequence[int]
    #: Equal for pieces that hold the same, however they are padded.
    digest: bytes
    #: The largest magnitude in each float input that holds data.
    peaks: dict[str, float]
    #: Pieces of one kin can share a feed, `room` of them at most.
    kin: Hashable = None
    room: int = 1
    #: Whether it is many times larger than the rest.
    is_odd: bool = False
    #: A few of its values, if its one input is a picture.
    glimpse: Tensor | None = None

    @property
    def peak(self) -> float:
        return max(self.peaks.values(), default=0.0)


@dataclass
class Screening:
    pieces: list[Piece] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The numbers of the odd samples.
    odd: set[int] = field(default_factory=set)
    #: Those of the unusual ones.
    unusual: set[int] = field(default_factory=set)
    #: The float inputs that are zero throughout, though the samples differ in others.
    always_zero: list[str] = field(default_factory=list)


def screen(samples: Samples, *, divide: bool = True) -> Screening:
    """Read every sample once. Without `divide`, each feed stays one piece."""
    found = Screening(list(_pieces(samples, divide)))
    names = dict.fromkeys(name for piece in found.pieces for name in piece.peaks)
    peaks = {name: [piece.peaks.get(name, 0.0) for piece in found.pieces] for name in names}
    if len({piece.digest for piece in found.pieces}) < 2 and _rows_are_alike(found.pieces[0].batch):
        zeros = peaks and not any(map(any, peaks.values()))
        alike = f"all samples are {'zero' if zeros else 'the same'}"
        cause = "there is only one sample" if samples.size == 1 else alike
        found.warnings.append(
            f"{cause}, so ranges and figures say nothing about other inputs; give a few hundred real ones"
        )
        return found
    distinct = sum({piece.digest: piece.batch.size for piece in found.pieces}.values())
    if distinct < min(samples.size / 2, _ENOUGH_DISTINCT):
        found.warnings.append(
            f"only {distinct} of the {samples.size} samples differ, and copies add nothing; give a few hundred"
        )
    elif _show_one_scene(found.pieces):
        found.warnings.append(
            "the samples hardly differ, like the frames of one scene, so ranges and figures say little about other "
            "inputs; give varied ones"
        )
    found.always_zero = [name for name, sizes in peaks.items() if not any(sizes)]
    for name in found.always_zero:
        found.warnings.append(
            f'the input "{name}" is zero in every sample, so nothing computed from it gets a static range; if it is '
            "a state, give samples from the middle of a stream"
        )
    for name, sizes in peaks.items():
        usual = sorted(sizes)[len(sizes) - len(sizes) // 10 - 1]
        found.unusual.update(_numbers_above(found.pieces, name, _UNUSUAL_RATIO * usual))
        odd = _numbers_above(found.pieces, name, _ODD_RATIO * usual)
        if odd and usual and len(sizes) >= _FEWEST_TO_COMPARE:
            found.odd.update(odd)
            found.warnings.append(
                f'sample {listing(map(str, odd))} reaches {max(sizes):.3g} in "{name}", where the others stay '
                f"near {usual:.3g}; the ranges must hold it too, so remove it if it is not preprocessed as they are"
            )
    for piece in found.pieces:
        piece.is_odd = not found.odd.isdisjoint(piece.numbers)
    return found


def _numbers_above(pieces: list[Piece], name: str, bound: float) -> list[int]:
    return sorted(number for piece in pieces if piece.peaks.get(name, 0.0) > bound for number in piece.numbers)


def _pieces(samples: Samples, divide: bool) -> Iterator[Piece]:
    for batch, numbers in zip(samples.batches, samples.numbers, strict=True):
        if divide and isinstance(batch, Divisible) and batch.kin is not None:
            for (single, feed), number in zip(batch.divided(), numbers, strict=True):
                yield Piece(
                    single, [number], _digest(feed), _peaks(feed), batch.kin, batch.room, glimpse=_glimpse(feed)
                )
        else:
            feed = batch.read()
            yield Piece(batch, numbers, _digest(feed), _peaks(feed), glimpse=_glimpse(feed))


def _rows_are_alike(batch: Batch) -> bool:
    if batch.size == 1:
        return True
    values = [value for value in batch.read().values() if getattr(value, "ndim", 0) and len(value) >= batch.size]
    return all((value == value[:1]).all() for value in values)


def _glimpse(feed: Feed) -> Tensor | None:
    picture, *others = feed.values()
    if others or not isinstance(picture, Tensor) or picture.ndim != 4 or picture.numel() < _GLIMPSED:
        return None
    return picture.flatten()[spread(picture.numel(), _GLIMPSED)].float().cpu()


def _show_one_scene(pieces: list[Piece]) -> bool:
    glimpses = [piece.glimpse for piece in pieces if piece.glimpse is not None]
    if len(glimpses) < max(len(pieces), _FEWEST_TO_COMPARE):
        return False
    values = torch.stack(glimpses)
    return bool(values.var(0).mean() < _ONE_SCENE * values.var(1).mean())


def _real_part(feed: Feed, value: Tensor) -> Tensor:
    """An input without its padding. One of two axes has a value for each token, and no channels."""
    return without_padding(feed, value if value.ndim > 2 else value[..., None])


def _peaks(feed: Feed) -> dict[str, float]:
    peaks = {}
    for name, value in feed.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel() and "mask" not in name.casefold():
            real = _real_part(feed, value).float()
            low, high = torch.aminmax(real)
            peaks[name] = max(-float(low), float(high))
            if peaks[name] >= _MASK:
                sizes = real.abs()
                peaks[name] = float(sizes.where(sizes < _MASK, 0).max())
    return peaks


def _digest(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    for value in feed.values():
        for part in value if isinstance(value, list) else [value]:
            if not isinstance(part, Tensor):
                digest.update(repr(part.tolist() if hasattr(part, "tolist") else part).encode())
            elif part.numel():
                digest.update(raw_bytes(_real_part(feed, part)))
    return digest.digest()
