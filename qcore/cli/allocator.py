"""Tuning the allocator and the garbage collector. Only a program may: a library would tune its caller too."""

from __future__ import annotations

import atexit
import ctypes
import gc
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """glibc hands each batch's activations back to the system, and faulting them in again takes a tenth of a sweep."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)


def collect_seldom() -> None:
    """torch has a million objects, and walking them again and again, at import and at exit, takes half a second."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
