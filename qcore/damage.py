"""What to tell the user about a file that is missing, that its library cannot read, or whose library is missing."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qcore.errors import InputError, first_line

#: A Git LFS pointer has about 130 bytes.
_POINTER_BYTES = 200


def missing(path: Path, what: str) -> InputError:
    """The error for a path that does not exist, with the nearest name that does."""
    message = f'the {what} "{path}" does not exist'
    if path.is_symlink():
        return InputError(f'{message}; it is a broken link to "{path.readlink()}"')
    with suppress(OSError):
        names = {item.name.casefold(): item for item in sorted(path.parent.iterdir())}
        if close := difflib.get_close_matches(path.name.casefold(), names, n=1):
            return InputError(f'{message}; did you mean "{names[close[0]]}"?')
    return InputError(message)


def damaged(path: Path, kind: str) -> str:
    """What is wrong with a file that is not of its `kind`, to follow its name."""
    if not path.stat().st_size:
        return "is empty"
    if is_pointer(path):
        return f'is a Git LFS pointer, and not yet {kind}; run "git lfs pull"'
    return f"is truncated, or is not {kind}"


def is_pointer(path: Path) -> bool:
    """Whether Git LFS left the file in place of the real one."""
    return path.stat().st_size < _POINTER_BYTES and path.read_bytes().startswith(b"version https://git-lfs")


def pointer_hint(size: int) -> str:
    return '; it is as small as a Git LFS pointer, so try "git lfs pull"' if 0 < size < _POINTER_BYTES else ""


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a file into a sentence that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries' exceptions share no base class
        if isinstance(error, OSError) and error.errno:
            raise InputError(f'"{path}" cannot be read: {error.strerror or first_line(error)}') from error
        raise InputError(f'"{path}" {damaged(path, kind)}') from error


def require(module: str, extra: str) -> Any:
    """An optional library, which one of the extras of qcore-ptq installs."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # soundfile raises the latter without its C library
        package = "pyyaml" if module == "yaml" else module.partition(".")[0]
        raise InputError(
            f'reading this data needs "pip install {package}", or the extra "{extra}" ({first_line(error)})'
        ) from error
