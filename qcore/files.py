"""Reading files as people save them, and writing so that an interrupted run leaves what was there before."""

from __future__ import annotations

import io
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qcore.errors import InputError, suggest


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


def model_files(path: Path) -> list[Path]:
    """A model, and the file of weights that goes with it under either of the usual names."""
    weights = path.with_name(f"{path.name}.data"), path.with_suffix(".bin")
    return [file for file in dict.fromkeys([path, *weights]) if file.is_file()]


def files_in(folder: Path) -> list[Path]:
    """The files below a folder, at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_file())


def check_writable(path: str | os.PathLike[str], inputs: Iterable[Path] = (), *, folder: bool = False) -> Path:
    """Refuse an output path that cannot be written, or that is one of the `inputs` under any name."""
    path = Path(path).expanduser()
    if path.exists() and path.is_dir() != folder:
        found, wanted = ("a file", "folder") if folder else ("a folder", "file")
        raise InputError(f'the output "{path}" is {found}; give a {wanted} name')
    if not path.parent.is_dir():
        raise InputError(f'the folder "{path.parent}" of the output does not exist')
    if not os.access(path.parent, os.W_OK):
        raise InputError(f'the folder "{path.parent}" of the output is not writable')
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f'the output "{path}" is an input of this run, which is never changed; choose another name')
    return path


@contextmanager
def atomic_write(path: str | os.PathLike[str], inputs: Iterable[Path] = (), *, folder: bool = False) -> Iterator[Path]:
    """Yield a path of the same name in a scratch folder. On success, all files in that folder move beside `path`.

    With `folder`, the path is an empty folder, and its files join any others that `path` holds.
    """
    inputs = tuple(inputs)
    path = check_writable(path, inputs, folder=folder).absolute()
    with tempfile.TemporaryDirectory(prefix=".qcore-", dir=path.parent) as scratch:
        main = Path(scratch, path.name)
        if folder:
            main.mkdir()
        yield main
        # The main file goes last, so that it never points at side files that are not there yet.
        written = sorted(files_in(Path(scratch)), key=lambda file: file == main)
        destinations = [path.parent / file.relative_to(scratch) for file in written]
        for destination in destinations:
            destination.parent.mkdir(parents=True, exist_ok=True)
            check_writable(destination, inputs)
        for file, destination in zip(written, destinations, strict=True):
            file.replace(destination)
