"""Running a file in a runtime that may not be installed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import qcore

Feeds = Iterable[Mapping[str, Any]]
Outputs = list[dict[str, Any]]

#: ONNX Runtime and OpenVINO report their use when they are imported, unless these are set.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def require(module: str, purpose: str) -> Any:
    """Import a vendor's package."""
    if not is_installed(module):
        raise qcore.InputError(f'{purpose} needs a package that is missing: "pip install {module.replace("_", "-")}"')
    added = {key: value for key, value in _NO_TELEMETRY.items() if key not in os.environ}
    os.environ.update(added)
    try:
        return import_module(module)
    finally:
        if "CI" in added:  # it means more than this to other tools
            del os.environ["CI"]


@contextmanager
def failures_of(runtime: str, path: Path) -> Iterator[None]:
    """Runtimes raise all kinds of exception over a file that they cannot take."""
    try:
        yield
    except qcore.InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[-400:] or type(error).__name__
        raise qcore.InputError(f'{runtime} cannot take "{path.name}": {cause}') from error


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value for name, value in feed.items()}


def as_tensor(value: Any) -> Any:
    """A copy, as runtimes reuse their buffers. Strings and sequences stay as they are."""
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else value


def run_as_written(path: Path, feeds: Feeds) -> Outputs:
    """ONNX Runtime with its optimizer off, whose own kernels and their faults would say nothing of another chip."""
    session = qcore.Session(path, optimize=False)
    return [session.run(feed) for feed in feeds]
