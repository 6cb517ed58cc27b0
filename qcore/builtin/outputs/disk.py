"""Scratch folders, moving files out of them, and the marks by which an export's side files are known again."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qcore.files import files_in

_SCRATCH = ".qcore-partial-"
#: The extended attribute by which a side file names its main output. Python has these only on Linux.
_MARK = "user.qcore.output"


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder that is locked while in use. One that nobody has locked is a killed run's, and is removed."""
    for other in parent.glob(f"{_SCRATCH}*/files"):
        with suppress(OSError, NotImplementedError):  # it is in use, or the disk has no locks
            with FileLock(other.with_name("lock"), timeout=0):
                shutil.rmtree(other)
            shutil.rmtree(other.parent)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=parent) as root, ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(Path(root, "lock")))
        (folder := Path(root, "files")).mkdir()
        yield folder


def move(file: Path, place: Path) -> None:
    """Put a file in place in one step. Where that is a link, its target is replaced."""
    place = place.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    if file.stat().st_dev == place.parent.stat().st_dev:
        file.replace(place)
    else:  # a link leads to another disk
        with scratch_folder(place.parent) as near:
            shutil.copyfile(file, near / place.name).replace(place)


def mark(file: Path, output: Path) -> None:
    with suppress(AttributeError, OSError):
        os.setxattr(file, _MARK, _label(file, output))


def marked(output: Path) -> set[Path]:
    """The files that were written along with an output, and have not been changed since."""
    found = set()
    for file in files_in(output) if output.is_dir() else output.parent.iterdir():
        with suppress(AttributeError, OSError):
            if os.getxattr(file, _MARK) == _label(file, output):
                found.add(file)
    return found


def _label(file: Path, output: Path) -> bytes:
    """It no longer fits a file that was edited, or a copy under another name."""
    return os.fsencode(f"{output.absolute().name}/{file.name}/{file.stat().st_mtime_ns}")
