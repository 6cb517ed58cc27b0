"""Saying where in the user's code something failed, and what to do about it."""

from __future__ import annotations

import inspect
import io
import linecache
import logging
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import torch

import qcore

_OURS = tuple(Path(file).parent for file in (torch.__file__, inspect.getfile(qcore), __file__))
_STANDARD = Path(sysconfig.get_path("stdlib"))
_ON_DATA = (
    "Python cannot branch or loop on a tensor's values in a captured graph. "
    "Use torch.where or torch.cond, or quantize the submodules on either side of this line"
)
_ADVICE = {
    "data-dependent": _ON_DATA,
    "numpy": "A graph holds only torch operations. Write this step in torch, or move it out of the module",
    "data pointer": "This reads a tensor's memory. Write this step in torch, or move it out of the module",
}


@contextmanager
def quiet() -> Iterator[None]:
    """torch's exporters log, warn and print of much that has no bearing here, such as torchvision being absent."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200].rstrip('.')}" if lines else type(error).__name__


def place(frames: list[tuple[str, int]]) -> str:
    """The innermost frame that is neither torch's, Python's nor ours."""
    for file, line in reversed(frames):
        if is_users(file):
            code = linecache.getline(file, line).strip()
            return f" at {file}:{line}" + (f", `{code}`" if code else "")
    return ""


@cache
def is_users(file: str) -> bool:
    path = Path(file)
    standard = path.is_relative_to(_STANDARD) and "site-packages" not in path.parts
    return not standard and not file.startswith(("<eval", "<frozen")) and not any(map(path.is_relative_to, _OURS))


def defined_at(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return place([(code.co_filename, code.co_firstlineno)]) if code else ""


def raised_at(error: BaseException) -> str:
    return place([(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)])


def traced_at(node: torch.fx.Node) -> str:
    found = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return place([(file, int(line)) for file, line in found])


class UnsupportedError(qcore.InputError):
    """torch.export, or the exporter behind it, cannot take a module. Tracing may."""


def not_captured(name: str, error: Exception) -> UnsupportedError:
    where = raised_at(error)
    advice = next((text for sign, text in _ADVICE.items() if sign in str(error).casefold()), None)
    advice = advice or "Rewrite that step so that torch.export can trace it, or quantize the submodules around it"
    if "site-packages" in where:
        advice = "Quantize the submodules around that step, or give an ONNX file from that library's own export"
    return UnsupportedError(f"{name} cannot be captured{where}. {advice}. ({summary(error)})")
