"""Reading files as people save them, and knowing which were read."""

from __future__ import annotations

import io
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from qcore.damage import missing
from qcore.errors import InputError

__all__ = ["read_lines", "read_text", "read_toml", "relative_name"]


def read_lines(path: Path, what: str, longest: int = -1) -> Iterator[tuple[int, str]]:
    """The lines of a text file, each with its number. One of over `longest` characters comes in several pieces.

    The file is UTF-8, or UTF-16 or UTF-32 with a BOM, with any line ends. `what` names it in errors.
    """
    subject, number = f'the {what} "{path}"', 1
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4))
            stream = io.TextIOWrapper(raw, encoding if encoding in ("utf-16", "utf-32") else "utf-8-sig")
            try:
                for line in iter(partial(stream.readline, longest), ""):
                    if "\0" in line:
                        raise InputError(
                            f"{subject} has a NUL in line {number}, as binary data or UTF-16 without a BOM does; "
                            "remove it, or save the file as UTF-8"
                        )
                    yield number, line
                    number += line.endswith("\n")
            except UnicodeDecodeError as error:
                raise InputError(f"{subject} {_undecodable(error, number, raw.tell())}") from error
    except FileNotFoundError:
        raise missing(path, what) from None
    except OSError as error:
        raise InputError(f"{subject} cannot be read: {error.strerror}") from error


def _undecodable(error: UnicodeDecodeError, line: int, end: int) -> str:
    """The place and the cure. The error is about a piece of the file that begins in `line` and ends at byte `end`."""
    before = error.object[: error.start].decode(error.encoding)
    line += len(re.findall(r"\r\n?|\n", before))
    place = f"line {line}, at byte {end - len(error.object) + error.start + 1:,}"
    if error.reason in ("unexpected end of data", "truncated data"):
        return f"ends inside a character in {place}; cut it at the end of a line"
    return (
        f"is not valid {error.encoding.upper()} in {place} (0x{error.object[error.start]:02X}); "
        "repair that place, or save the file as UTF-8 if it is in another encoding"
    )


def read_text(path: Path, what: str) -> str:
    """A whole text file, read as `read_lines` reads."""
    return "".join(line for _, line in read_lines(path, what))


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """A TOML file, read as `read_lines` reads."""
    try:
        return tomllib.loads(read_text(path, what))
    except tomllib.TOMLDecodeError as error:
        is_value = "Invalid value" in str(error)
        cure = '; text goes in "straight quotes", and true and false in lower case' if is_value else ""
        raise InputError(f'the {what} "{path}" is not valid TOML: {error}{cure}') from error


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
