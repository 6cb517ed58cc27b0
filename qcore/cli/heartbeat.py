"""Signs of life from a long run whose progress bars are off."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: A run that ends sooner says nothing.
QUIET_SECONDS = 30.0


class _Stages(logging.Handler):
    """Keeps the line of each pass, and writes them all once the run has become a long one."""

    def __init__(self) -> None:
        super().__init__()
        self._start, self._waiting, self._is_long = time.monotonic(), list[str](), False

    def emit(self, record: logging.LogRecord) -> None:
        self._waiting.append(f"[{time.monotonic() - self._start:4.0f} s] {record.getMessage()}")
        if self._is_long:
            self.speak()

    def speak(self) -> None:
        self._is_long = True
        while self._waiting:
            print(self._waiting.pop(0), file=sys.stderr, flush=True)


@contextmanager
def heartbeat() -> Iterator[None]:
    """Off a terminal, log a line for each pass of a run that takes long."""
    log = logging.getLogger("qcore.pipeline.job")
    if sys.stderr.isatty() or log.isEnabledFor(logging.INFO):
        yield
        return
    stages = _Stages()
    timer = threading.Timer(QUIET_SECONDS, stages.speak)
    log.addHandler(stages)
    log.setLevel(logging.INFO)
    log.propagate = False
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        log.removeHandler(stages)
        log.setLevel(logging.NOTSET)
        log.propagate = True
