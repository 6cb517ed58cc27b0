"""Replacing an output by a new one, in such an order that a kill never leaves a mix of the two.

`moves` gives each new file's place, and `old` the files that must be gone afterwards.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from qcore import scratch
from qcore.pipeline import records


def replace_files(output: Path, moves: Mapping[Path, Path], old: set[Path]) -> None:
    """A file and its side files. Where a place is a link, its target is written."""
    with suppress(OSError):  # without a cache, the next export to this name needs `force`
        records.append(records.record_of(output, folder=False), records.record_lines(moves, output.parent))
    if len({*old, *moves.values()}) > 1:
        # While its side files change no old model must load, but its name stands there, to show whose they are.
        first = next(iter(moves))
        (empty := first.with_name(f".{first.name}.empty")).touch()
        scratch.move(empty, output.resolve())
    for file in old - set(moves.values()):
        file.unlink()
    for file, place in reversed(list(moves.items())):  # the main file last
        scratch.move(file, place.resolve())


def replace_folder(new: Path, output: Path, moves: Mapping[Path, Path], old: set[Path]) -> None:
    """A folder, which keeps the user's own files."""
    lines = records.record_lines(moves, output)
    records.append(records.record_of(new, folder=True), lines)
    if not must_stay(output.resolve()) and _swap_whole(new, output, old):
        return
    record = records.record_of(output, folder=True)
    if record.is_symlink():
        record.unlink()
    records.append(record, lines)  # until the end it lists old files and new, so that a second try knows them all
    for file in sorted(old, key=lambda file: -file.stat().st_size):  # the weights first, and last to come back
        file.unlink()
    for file in sorted(moves, key=lambda file: file.stat().st_size):
        scratch.move(file, moves[file])
    scratch.move(records.record_of(new, folder=True), record)


def must_stay(folder: Path) -> bool:
    """Whether a folder cannot be renamed, or the shell that started the run would be left in the old one."""
    if not folder.exists():
        return False
    return Path.cwd().is_relative_to(folder) or os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)


def _swap_whole(new: Path, output: Path, old: set[Path]) -> bool:
    """Link the user's files into the new folder, and swap that in. False where they or the disk do not allow it."""
    entries = output.iterdir() if output.exists() else ()
    kept = [entry for entry in entries if entry.name != records.FOLDER_RECORD and not _is_all_old(entry, old)]
    if any(entry.is_dir() and not entry.is_symlink() for entry in kept):
        return False
    try:
        for entry in kept:
            os.link(entry, new / entry.name, follow_symlinks=False)
        scratch.swap(new, output.resolve())
    except (OSError, NotImplementedError):
        return False
    return True


def _is_all_old(entry: Path, old: set[Path]) -> bool:
    if entry.is_symlink() or not entry.is_dir():
        return entry in old
    return any(entry.iterdir()) and all(_is_all_old(inner, old) for inner in entry.iterdir())
