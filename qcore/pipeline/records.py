"""Knowing files again: those that an export wrote, and those that a saved run was made from.

A record has a line for each file of an export, with its SHA-256 and its name. A folder carries its own. That of a
single file, which has no room for one, is in the user's cache. Without a record, a file is never replaced unasked.
"""

from __future__ import annotations

import hashlib
import os
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from qcore.errors import InputError
from qcore.files import relative_name
from qcore.graph.writing import is_sealed

FOLDER_RECORD = ".qcore-files"
RUN_MANIFEST = "run.json"
#: How much of a file's start tells it from others of its size.
_PIECE = 1 << 16


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qcore")  # noqa: PTH111  (no error)


def record_of(output: Path, *, folder: bool) -> Path:
    if folder:
        return output / FOLDER_RECORD
    return cache_folder() / "exports" / hashlib.sha256(os.fsencode(output.name)).hexdigest()


def record_lines(moves: Mapping[Path, Path], home: Path) -> str:
    """The lines for new files, by the places below `home` that they will move to."""
    names = {file: quote(os.fsencode(place.relative_to(home).as_posix())) for file, place in moves.items()}
    return "".join(f"{_digest(file)}  {name}\n" for file, name in names.items())


def append(record: Path, lines: str) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    with record.open("a", encoding="ascii") as file:
        file.write(lines)


def listed_files(output: Path, *, folder: bool) -> dict[Path, set[str]]:
    """The files that earlier exports to this output wrote, each with the digests that it has had."""
    record, home = record_of(output, folder=folder), output if folder else output.parent
    digests = defaultdict(set)
    with suppress(OSError):
        for line in record.read_text(encoding="ascii", errors="replace").splitlines():
            digest, _, name = line.partition("  ")
            with suppress(InputError):  # a line that was cut short, or is none of ours
                digests[home / relative_name(unquote(name, errors="surrogateescape"))].add(digest)
    return digests


def written_by_qcore(output: Path, *, folder: bool) -> set[Path]:
    """Those of the listed files that are still as they were written, or an empty file."""
    listed = listed_files(output, folder=folder)
    files = {file for file, digests in listed.items() if file.is_file() and _digest(file) in digests}
    if folder:
        return files
    if not output.is_file():  # the side files may serve a model that was renamed
        return set()
    if not output.stat().st_size or is_sealed(output) or holds_run(output):
        files.add(output)
    return files if output in files else set()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def holds_run(path: Path) -> bool:
    return path.is_file() and zipfile.is_zipfile(path) and zipfile.Path(path, RUN_MANIFEST).exists()


def content_stamp(path: Path) -> str:
    """What a saved run keeps of a file that it was made from. It gives away neither its name nor its place."""
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_PIECE)).hexdigest()[:16]}"


def name_stamp(name: str, size: int) -> str:
    """All that a run of format 2 knows of such a file."""
    return f"{size}:{name}"


def stamps_of(path: Path) -> set[str]:
    """Each way in which a saved run may know a file."""
    return {content_stamp(path), name_stamp(path.name, path.stat().st_size)}
