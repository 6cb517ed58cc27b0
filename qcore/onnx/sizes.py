"""Arithmetic on the sizes of axes, which may be symbolic."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import count, zip_longest

#: A size: a number, a symbol, or a product such as "12*s0*s1". Equal symbols are equal at run time.
Size = int | str
Sizes = tuple[Size, ...]

_MOST_FACTORS = 64
_FORM = re.compile(r"s?\d+(\*s\d+)*")


def is_size(size: Size | None) -> bool:
    return _FORM.fullmatch(str(size)) is not None


def _factors(sizes: Iterable[Size]) -> tuple[int, Counter[str]]:
    parts = [part for size in sizes for part in str(size).split("*")]
    return math.prod(int(part) for part in parts if part[0] != "s"), Counter(part for part in parts if part[0] == "s")


def product(sizes: Iterable[Size], divisors: Iterable[Size] = ()) -> Size | None:
    """The product of `sizes` over that of `divisors`, if it is known to be whole."""
    (number, symbols), (divisor, cancelled) = _factors(sizes), _factors(divisors)
    if divisor == 0 or number % divisor or cancelled - symbols or symbols.total() > _MOST_FACTORS:
        return None
    number, names = number // divisor, sorted((symbols - cancelled).elements())
    if not names or number == 0:
        return number if abs(number) < 2**63 else None
    return "*".join(names if number == 1 else [str(number), *names]) if number > 0 else None


class Symbols:
    """Makes symbols, and remembers which of them broadcast to which."""

    def __init__(self) -> None:
        self._numbers = count()
        self._covers: dict[Size, set[Size]] = {}
        self._joined: dict[frozenset[Size], str] = {}

    def new(self, *, broadcasts_to: Size | None = None) -> str:
        symbol = f"s{next(self._numbers)}"
        if broadcasts_to is not None:
            self._covers.setdefault(broadcasts_to, set()).add(symbol)
        return symbol

    def broadcast(self, one: Sizes, other: Sizes) -> Sizes:
        return tuple(self._join(a, b) for a, b in zip_longest(one[::-1], other[::-1], fillvalue=1))[::-1]

    def _join(self, one: Size, other: Size) -> Size:
        for a, b in ((one, other), (other, one)):
            if b in (1, a) or (isinstance(a, int) and a != 1) or b in self._covers.get(a, ()):
                return a
        # Either of two symbols may be 1 at run time, so the result is neither.
        if (pair := frozenset((one, other))) not in self._joined:
            self._joined[pair] = self.new()
            self._covers[self._joined[pair]] = set(pair)
        return self._joined[pair]
