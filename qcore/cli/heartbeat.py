"""Signs of life from a long run: running clocks on a terminal, and a few lines in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from qcore import progress

#: A run that ends sooner says nothing off a terminal. It is also the least time between two lines.
QUIET_SECONDS = 10.0
#: Lines come more seldom as a run goes on, but never further apart than this.
_LONGEST_SILENCE = 300.0
_BEAT_SECONDS = 1.0


class Log:
    """Decides when a line is due."""

    def __init__(self) -> None:
        self._due, self._has_spoken = QUIET_SECONDS, False

    def line(self, elapsed: float, status: progress.Status) -> str | None:
        will_be_long = not self._has_spoken and (status.left or 0) > 2 * QUIET_SECONDS
        if elapsed < self._due and not will_be_long:
            return None
        self._due, self._has_spoken = elapsed + min(max(QUIET_SECONDS, elapsed / 3), _LONGEST_SILENCE), True
        return f"[{elapsed:4.0f} s] {status.text}"


@contextmanager
def beating() -> Iterator[None]:
    """Show the progress of all that runs inside."""
    start, log, stream, ended = time.monotonic(), Log(), sys.stderr, threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            if stream.isatty():
                progress.redraw()
            elif (status := progress.status()) and (line := log.line(time.monotonic() - start, status)):
                print(line, file=stream, flush=True)

    thread = threading.Thread(target=beat, daemon=True)
    with progress.counting():
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
