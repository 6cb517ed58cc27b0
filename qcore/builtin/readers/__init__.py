"""Samples: from files, folders and iterables to checked feeds that can be read again."""

import os

from qcore.builtin.usercode import is_reference
from qcore.plugin.entries import ReaderEntry
from qcore.plugin.hookspecs import hookimpl


def _is_function(source: object) -> float:
    return 0.9 if isinstance(source, str) and is_reference(source) and not os.path.lexists(source) else 0.0


def _is_path(source: object) -> float:
    """It takes any path that nothing else wants, so as to say what is wrong with it."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    return 0.5 if str(source).casefold().endswith((".npz", ".npy")) else 0.1


def _is_object(source: object) -> float:
    return 0.0 if isinstance(source, str | os.PathLike) else 0.1


@hookimpl
def qcore_readers() -> list[ReaderEntry]:
    return [
        ReaderEntry("function", f"{__name__}.reading:FunctionReader", _is_function),
        ReaderEntry("files", f"{__name__}.reading:FileReader", _is_path),
        ReaderEntry("objects", f"{__name__}.reading:ObjectReader", _is_object),
    ]
