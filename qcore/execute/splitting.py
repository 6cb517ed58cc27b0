"""Setting samples apart for the final measurement, and mixing the rest.

Both go by what the samples hold and never by where they stand, so their order cannot change a result.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from qcore.execute.samples import Batch, Divisible, Samples, spread
from qcore.execute.screening import Piece

#: Of fewer different samples than this, none can be spared.
_FEWEST_TO_SPARE = 16
#: One in four is set apart until that makes the usual number, and an eighth of a large set, up to the most.
ONE_IN, _USUAL_UNTOUCHED, _MOST_UNTOUCHED = 4, 32, 128
#: Samples share a feed only within a stretch of about this many, so that the first feeds are a fair choice.
_STRETCH = 32
#: The most odd samples that are held out on purpose.
_ODD_HELD_OUT = 4


def count_to_spare(distinct: int) -> int:
    """How many of so many different samples to set apart."""
    if distinct < _FEWEST_TO_SPARE:
        return 0
    return min(distinct // ONE_IN, max(_USUAL_UNTOUCHED, distinct // 8), _MOST_UNTOUCHED)


def choose_untouched(pieces: Sequence[Piece], enough: Callable[[int], int]) -> set[bytes]:
    """The digests of the samples to set apart, spread from small to large. `enough` may lower their number.

    The largest stays, as the ranges must hold it. So does one with many copies, which would crowd out the others.
    """
    copies = Counter(piece.digest for piece in pieces)
    by_size = sorted({piece.digest: piece for piece in pieces}.values(), key=lambda piece: (piece.peak, piece.digest))
    distinct = sum(piece.batch.size for piece in by_size)
    count = enough(count_to_spare(distinct)) * len(by_size) // distinct
    if not count:
        return set()
    most_copies = 2 * statistics.median(copies.values())
    candidates = [piece for piece in by_size[:-1] if copies[piece.digest] <= most_copies]
    odd, usual = [piece for piece in candidates if piece.is_odd], [piece for piece in candidates if not piece.is_odd]
    odd_count = min(math.ceil(count * len(odd) / max(len(candidates), 1)), count - 1)  # they are judged, however few
    chosen = [odd[index] for index in spread(len(odd), odd_count)] if odd_count else []
    chosen += [usual[index] for index in spread(len(usual), count - odd_count)]
    return {piece.digest for piece in chosen}


def in_order(samples: Samples, pieces: list[Piece]) -> Samples:
    """Some pieces of the samples, in new feeds. Copies are left out, as they would pass for more evidence."""
    firsts = [piece for piece, earlier in _earlier_copies(pieces).items() if not earlier]
    return _in_feeds(samples, _stretches(firsts))


def mixed(samples: Samples, pieces: Iterable[Piece]) -> Samples:
    """Some pieces in new feeds, shuffled by their digests, with copies last so that the first feeds differ.

    The largest odd ones follow the first feed, to be held out.
    """
    earlier = _earlier_copies(pieces)
    shuffled = sorted(earlier, key=lambda piece: (earlier[piece], piece.digest))
    odd = sorted((piece for piece in shuffled if piece.is_odd), key=lambda piece: -piece.peak)[:_ODD_HELD_OUT]
    rest = [piece for piece in shuffled if piece not in odd]
    lead = rest[0].room if odd and rest else 0
    return _in_feeds(samples, [rest[:lead], odd, *_stretches(rest[lead:])])


def _earlier_copies(pieces: Iterable[Piece]) -> dict[Piece, int]:
    """For each piece, how many before it hold the same."""
    seen, earlier = Counter[bytes](), {}
    for piece in pieces:
        earlier[piece] = seen[piece.digest]
        seen[piece.digest] += 1
    return earlier


def _stretches(pieces: list[Piece]) -> list[list[Piece]]:
    room = max((piece.room for piece in pieces), default=1)
    length = max(_STRETCH // room, 1) * room
    return [pieces[start : start + length] for start in range(0, len(pieces), length)]


def _in_feeds(samples: Samples, stretches: Iterable[list[Piece]]) -> Samples:
    """The pieces of each stretch, joined as far as their shapes allow.

    An odd one has a feed to itself, or it would set the dynamic ranges of its neighbours.
    """
    batches, numbers = [], []
    for stretch in stretches:
        families: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in stretch:
            families[piece if piece.is_odd or piece.kin is None else piece.kin].append(piece)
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
