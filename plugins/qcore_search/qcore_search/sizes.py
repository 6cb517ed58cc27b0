"""The most accurate file of at most a given size."""

from __future__ import annotations

import math
import re
from numbers import Real

import qcore
from qcore.accuracy import FormatSearch
from qcore_search.bounds import BoundNotMet
from qcore_search.exported import size_of
from qcore_search.variants import Variants

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
#: Sizes are estimated without a file's own overhead, so the budget is corrected by what an export shows, this often.
_CORRECTIONS = 4


def parse_size(size: str | float) -> int:
    """Bytes, from a number or from a text such as "91.7MB", where MB is 10⁶ and MiB is 2²⁰."""
    if isinstance(size, Real) and 1 <= float(size) < math.inf:
        return int(float(size))
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmg]i?)?b?\s*", str(size).casefold())
    if not found or not float(found[1]):
        raise qcore.InputError(f'"{size}" is no size; write it as in 91.7MB, 500kB or 2GiB')
    return round(float(found[1]) * _UNITS[found[2] or ""])


def fit_size(
    variants: Variants, search: FormatSearch, most: int, ending: str
) -> tuple[qcore.Result, dict[str, str], int]:
    """The result, the step of each operation that changed, and the size. Only the last choice is tuned."""
    extra: float = most - size_of(variants.quick(search, [], "calibrate"), ending)
    fitting, smallest = None, search.cheapest()
    tried = []
    for _ in range(_CORRECTIONS):
        choice = search.within(extra)
        if choice.cost in tried:
            break
        tried.append(choice.cost)
        spare = most - size_of(variants.quick(search, search.rules(choice, reason), "calibrate"), ending)
        if spare >= 0 and (fitting is None or choice.noise < fitting.noise):
            fitting = choice
        extra = search.extra_bytes(choice) + (spare if spare >= 0 else 2 * spare)
    choice = fitting or smallest
    while True:
        result = variants.exact(search.rules(choice, reason))
        if (size := size_of(result, ending)) <= most:
            return result, search.changes(choice), size
        if choice.cost <= smallest.cost:
            message = f"the bound of {most:,} bytes cannot be met: the smallest file has {size:,}"
            raise BoundNotMet(message, result, size)
        # Tuning may add biases.
        choice = search.within(search.extra_bytes(choice) - 2 * (size - most))


def reason(step: str) -> str:
    return f"the search chose {step}"
