"""Setting samples apart for the final measurement, and mixing the rest.

Both go by what the samples hold and never by where they stand, so their order cannot change a result.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from qcore.execute.samples import Batch, Divisible, Samples, spread
from qcore.execute.screening import Piece

#: Of fewer different samples than this, none can be spared.
_FEWEST_TO_SPARE = 16
#: A quarter is set apart until that makes the usual number, and an eighth of a large set, up to the most.
_USUAL_UNTOUCHED, _MOST_UNTOUCHED = 32, 128
#: Samples share a feed only within a stretch of about this many, so that the first feeds are a fair choice.
_STRETCH = 32


def count_to_spare(distinct: int) -> int:
    """How many of so many different samples to set apart."""
    if distinct < _FEWEST_TO_SPARE:
        return 0
    return min(distinct // 4, max(_USUAL_UNTOUCHED, distinct // 8), _MOST_UNTOUCHED)


def set_apart(
    samples: Samples, pieces: Sequence[Piece], odd: Collection[int], enough: Callable[[int], int]
) -> tuple[Samples, Samples]:
    """The samples to work with, mixed, and the untouched ones, in their order. `enough` may lower their number."""
    copies: dict[bytes, list[Piece]] = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.peak, piece.digest)):
        copies[piece.digest].append(piece)
    distinct = sum(group[0].batch.size for group in copies.values())
    count = enough(count_to_spare(distinct)) * len(copies) // distinct
    chosen = _choose(list(copies.values()), odd, count)

    untouched = [piece for piece in pieces if piece.digest in chosen]
    rest = sorted((piece for piece in pieces if piece.digest not in chosen), key=lambda piece: piece.digest)
    return _in_feeds(samples, _stretches(rest)), _in_feeds(samples, _stretches(untouched))


def _choose(groups: list[list[Piece]], odd: Collection[int], count: int) -> set[bytes]:
    """The digests of `count` samples, spread from small to large. Each group holds the copies of one, in that order.

    The largest stays, as the ranges must hold it. So does one with many copies, which would crowd out the others.
    """
    if not count:
        return set()
    most_copies = 2 * statistics.median(map(len, groups))
    candidates = [group[0] for group in groups[:-1] if len(group) <= most_copies]
    return {candidates[index].digest for index in spread(len(candidates), count)}


def _stretches(pieces: list[Piece]) -> list[list[Piece]]:
    room = max((piece.room for piece in pieces), default=1)
    length = max(_STRETCH // room, 1) * room
    return [pieces[start : start + length] for start in range(0, len(pieces), length)]


def _in_feeds(samples: Samples, stretches: Iterable[list[Piece]]) -> Samples:
    """The pieces of each stretch, joined as far as their shapes allow."""
    batches, numbers = [], []
    for stretch in stretches:
        families: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in stretch:
            families[piece.kin].append(piece)
        for family in families.values():
            room = max(piece.room for piece in family)
            for start in range(0, len(family), room):
                members = family[start : start + room]
                batches.append(_joined([piece.batch for piece in members]))
                numbers.append([number for piece in members for number in piece.numbers])
    return Samples(batches, samples.notes, samples.sources, numbers)


def _joined(batches: list[Batch]) -> Batch:
    first, *others = batches
    return first.joined(others) if others and isinstance(first, Divisible) else first
