"""Reading files as people save them, and knowing which were read."""

from __future__ import annotations

import io
import json
import os
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from qcore.errors import InputError, suggest

__all__ = ["read_text", "read_toml", "relative_name"]


def read_text(path: Path, what: str) -> str:
    """A text file in Unicode, with or without a BOM, and with any line ends. `what` names it in errors."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        neighbours = [file.name for file in path.parent.glob(f"*{path.suffix}")]
        hint = suggest(path.name, neighbours) if neighbours else ""
        raise InputError(f'the {what} "{path}" does not exist{hint}') from None
    except OSError as error:
        raise InputError(f'the {what} "{path}" cannot be read: {error.strerror}') from error
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:  # recipes of the first release may be in Windows-1252, and must still open
        text = raw.decode("cp1252", errors="replace")
    return io.StringIO(text, newline=None).read()


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """A TOML file, read as `read_text` reads."""
    text = read_text(path, what)
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    try:  # the first release also took Python's True, which no TOML library does
        return tomllib.loads(re.sub(r"(?i)=\s*(true|false)\b", lambda found: found[0].lower(), text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'the {what} "{path}" is not valid TOML: {error}') from error


def relative_name(name: str) -> PurePosixPath:
    """A file's name from a stored list, which must not lead out of its folder on any system."""
    parts = PureWindowsPath(name)  # it knows both separators, and drives
    if parts.anchor or not parts.parts or ".." in parts.parts:
        raise InputError(f'the file name "{name}" leads out of its folder')
    return PurePosixPath(name)


def files_in(folder: Path) -> list[Path]:
    """The files below a folder, at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_file())


def sources_of(given: object, named: Iterable[Path]) -> list[Path]:
    """What counts as read, besides the files that a frontend or reader has `named`, of the path that it was given."""
    if not (isinstance(given, str | os.PathLike) and os.path.lexists(path := Path(given).expanduser())):
        return []
    if any(Path(file).absolute().is_relative_to(path.absolute()) for file in named):
        return []
    return [path] if path.is_file() else files_in(path)
