"""Scratch folders, and moving what was written there into place."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qcore.errors import first_line

__all__ = ["scratch_folder"]

_PREFIX = ".qcore-partial-"
#: A write that failed with less room than this has filled the disk, whatever its library makes of that.
_FULL_BYTES = 1 << 20
#: From Linux's renameat2(2).
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def scratch_folder(parent: Path | None = None, *, subject: Path | None = None) -> Iterator[Path]:
    """An empty folder, by default in the system's temporary one. If the process is killed, the next call removes it.

    A failure to write there is raised as an OSError that names the `subject`, or else the parent.
    """
    parent = parent or Path(tempfile.gettempdir())
    clear_killed_runs(parent)
    # Once the lock is released, another run may take it and remove the folder at the same time.
    temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
    with temporary as root, ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the disk has no locks
            stack.enter_context(FileLock(Path(root, "lock")))
        stack.enter_context(_naming(subject or parent, Path(root)))
        (folder := Path(root, "files")).mkdir()
        yield folder


@contextmanager
def _naming(subject: Path, root: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename and root.name not in str(error.filename):
            raise
        if shutil.disk_usage(root).free < _FULL_BYTES:
            raise OSError(errno.ENOSPC, "the disk is full", str(subject)) from error
        if type(error) is not OSError:
            raise
        cause = error.strerror or f"{first_line(error)}; the disk or its quota may be full"
        raise OSError(error.errno, f"writing failed ({cause})", str(subject)) from error


def clear_killed_runs(parent: Path) -> None:
    """Remove the scratch folders that nobody has locked."""
    for root in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError, NotImplementedError):  # it is in use, or the disk has no locks
            if any(path.is_dir() for path in root.iterdir()):  # or else it may be about to be locked
                with FileLock(root / "lock", timeout=0):
                    _put_back(root)
                shutil.rmtree(root)


def _put_back(root: Path) -> None:
    """Undo the first half of a `swap` that never got to the second."""
    for folder in root.glob("old/*"):
        if not os.path.lexists(place := root.with_name(folder.name)):
            folder.rename(place)


def move(file: Path, place: Path) -> None:
    """Put a file in place in one step, from any disk."""
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with scratch_folder(place.parent, subject=place) as near:
            shutil.copyfile(file, near / place.name).replace(place)


def swap(new: Path, place: Path) -> None:
    """Move a folder from a scratch folder beside `place` to there. What was there goes with the scratch folder."""
    if not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        new.rename(place)
        return
    shutil.copymode(place, new)
    if _exchange(new, place):
        return
    root = new.parent.parent
    (root / "old").mkdir()
    try:
        place.rename(root / "old" / place.name)
        new.rename(place)
    finally:
        _put_back(root)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which only Linux can do, and not on every disk."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
