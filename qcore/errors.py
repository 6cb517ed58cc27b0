"""The error that a user can act on, and the wording shared by its messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

__all__ = ["InputError", "first_line", "listing", "suggest"]


class InputError(ValueError):
    """A model, sample, recipe or option is wrong. The message names the cause; the command line exits with 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown name: the nearest known one, or the few there are."""
    names = sorted(set(known))
    folded = {candidate.casefold(): candidate for candidate in names}
    if close := difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.55 if len(names) <= 12 else 0.0):
        return f'; did you mean "{folded[close[0]]}"?'
    return f"; choose from {', '.join(names)}" if names else "; there are none to choose from"


def check_counts(**counts: int) -> None:
    """Refuse an option that counts something and is below 1."""
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to end a sentence of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch and ONNX Runtime say so only in the text of a general error."""
    signs = ("can't allocate memory", "out of memory", "not enough memory", "bad_alloc", "failed to allocate")
    return isinstance(error, MemoryError) or any(sign in str(error).casefold() for sign in signs)
