"""Loading a function that the user names, as `FILE.py:function` or `module:function`."""

from __future__ import annotations

import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from qcore.errors import InputError, first_line, suggest


def is_reference(text: str) -> bool:
    """Whether the text has the form of a reference, as opposed to a path."""
    where, _, name = text.rpartition(":")
    return _is_dotted(name) and (where.endswith(".py") or _is_dotted(where))


def source_file(reference: str) -> Path | None:
    """The file of a `FILE.py:function` reference."""
    where = reference.rpartition(":")[0]
    return Path(where).expanduser() if where.endswith(".py") else None


def load_function(reference: str) -> Callable[..., Any]:
    """Run the file or import the module, and return its function. A file can import the modules beside it."""
    if not is_reference(reference):
        raise InputError(f'"{reference}" names no function; write FILE.py:function or module:function')
    where, _, name = reference.rpartition(":")
    file = source_file(reference)
    if file and not file.is_file():
        raise InputError(f'the file "{file}" does not exist')
    try:
        found: Any = _run_file(file.resolve()) if file else _import(where)
    except (Exception, SystemExit) as error:  # a script that parses its own arguments exits
        raise InputError(f'loading "{where}" failed with {describe(error)}') from error
    for part in name.split("."):
        if not hasattr(found, part):
            known = (key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key, None)))
            raise InputError(f'"{where}" has no function "{name}"{suggest(part, known)}')
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f'"{name}" in "{where}" is of type {type(found).__name__}, not a function')
    function: Callable[..., Any] = found
    return function


def describe(error: BaseException) -> str:
    """An exception from the user's code, short enough to end a sentence."""
    name, text = type(error).__name__, first_line(error)
    return name if text == name else f"{name}: {text}"


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _search_too(folder: Path) -> None:
    # It stays on the path, since the function may import when called; and last, so that it hides no package.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import(name: str) -> ModuleType:
    _search_too(Path.cwd())  # a console script, unlike `python -m`, does not look there
    return importlib.import_module(name)


def _run_file(file: Path) -> ModuleType:
    # Under its own name a file such as "torch.py" would replace a real module.
    name = f"_qcore_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    module = ModuleType(name)
    module.__file__ = str(file)
    _search_too(file.parent)
    sys.modules[name] = module  # dataclasses and a DataLoader's workers look it up
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
