"""What a run is doing, and how far it has come. A terminal shows it as bars; `status` gives it as a line."""

from __future__ import annotations

import io
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

#: Every bar that is shown or counted, oldest first. One that is closed says so by `disable`.
_bars: weakref.WeakValueDictionary[int, tqdm[Any]] = weakref.WeakValueDictionary()
_is_counted = False


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


@dataclass(frozen=True)
class Status:
    text: str
    #: The seconds that the present task still needs, if they can be told.
    left: float | None = None


def bar(items: Iterable[T], description: str, *, quiet: bool = False, **style: Any) -> tqdm[T]:
    """Iterate behind a bar, which is drawn only if stderr is a terminal."""
    is_drawn = sys.stderr is not None and sys.stderr.isatty()
    file = sys.stderr if is_drawn else _Nowhere()
    made = tqdm(
        items, desc=description, file=file, disable=quiet or not (is_drawn or _is_counted), leave=False, **style
    )
    _bars[id(made)] = made
    return made


@contextmanager
def working_on(name: str, *, quiet: bool = False) -> Iterator[None]:
    """Name a stretch of work, which may have bars of its own."""
    with bar(iter(()), name, quiet=quiet, bar_format="{desc} [{elapsed}]", delay=0.5, miniters=0):
        yield


@contextmanager
def counting() -> Iterator[None]:
    """Keep count off a terminal too, for `status`."""
    global _is_counted
    before, _is_counted = _is_counted, True
    try:
        yield
    finally:
        _is_counted = before


def announce(line: str) -> None:
    """Say something at once, where a command is showing its progress."""
    if _is_counted:
        tqdm.write(line, file=sys.stderr)


def _open_bars() -> list[tqdm[Any]]:
    bars = (reference() for reference in _bars.valuerefs())
    return [item for item in bars if item is not None and not item.disable]


def redraw() -> None:
    """Keep the clocks running while a single step takes long."""
    for item in _open_bars():
        item.update(0)


def status() -> Status | None:
    """The stage, and the share done and the time left of its outermost task. None between stages."""
    names = []
    for item in _open_bars():
        names.append(item.desc)
        if item.total:
            text = f"{': '.join(names)} {item.n / item.total:.0%}"
            if not item.n:
                return Status(text)
            left = item.format_dict["elapsed"] * (item.total - item.n) / item.n
            return Status(f"{text}, about {duration(left)} left", left)
    return Status(": ".join(names)) if names else None


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
