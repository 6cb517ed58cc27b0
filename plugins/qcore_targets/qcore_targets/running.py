"""Running a file in a runtime that may not be installed."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import qcore
from qcore.onnx import Session

Feeds = Iterable[Mapping[str, Any]]
Outputs = list[dict[str, Any]]
Shapes = Mapping[str, Sequence[int | str | None] | None]

#: ONNX Runtime and OpenVINO report their use when they are imported, unless these are set.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
_COLOURS = re.compile("\x1b\\[[0-9;]*m")


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def check_installed(module: str, purpose: str) -> None:
    if not is_installed(module):
        raise qcore.InputError(f'{purpose} needs a package that is missing: "pip install {module.replace("_", "-")}"')


def require(module: str, purpose: str) -> Any:
    """Import a vendor's package."""
    check_installed(module, purpose)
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
        cause = _last_words(str(error)) or type(error).__name__
        raise qcore.InputError(f'{runtime} cannot take "{path.name}": {cause}') from error


def _last_words(text: str) -> str:
    return " ".join(text.split())[-400:]


def as_arrays(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value for name, value in feed.items()}


def as_tensor(value: Any) -> Any:
    """A copy, as runtimes reuse their buffers. Strings and sequences stay as they are."""
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" else value


def run_as_written(path: Path, feeds: Feeds) -> Outputs:
    """ONNX Runtime with its optimizer off, whose own kernels and their faults would say nothing of another chip."""
    session = Session(path, optimize=False)
    shapes = {given.name: given.shape for given in session.native.get_inputs()}
    return sample_by_sample(lambda samples: list(map(session.run, samples)), shapes, feeds)


def sample_by_sample(run: Callable[[Feeds], Outputs], shapes: Shapes, feeds: Feeds) -> Outputs:
    """The outputs of each feed, from a file whose inputs have these shapes, which may fix the batch at 1."""
    groups = [_single_samples(feed, shapes) for feed in feeds]
    results = iter(run([sample for group in groups for sample in group]))
    return [_joined([next(results) for _ in group]) for group in groups]


def _single_samples(feed: Mapping[str, Any], shapes: Shapes) -> list[Mapping[str, Any]]:
    parts = {}
    for name, value in feed.items():
        sizes = zip(shapes.get(name) or (), value.shape, strict=False)
        if axes := [axis for axis, (fixed, given) in enumerate(sizes) if fixed == 1 != given]:
            parts[name] = torch.as_tensor(value).split(1, axes[0])
    samples = zip(*parts.values(), strict=True)
    return [{**feed, **dict(zip(parts, sample, strict=True))} for sample in samples] or [feed]


def _joined(outputs: Outputs) -> dict[str, Any]:
    if len(outputs) == 1:
        return outputs[0]
    axes = {name: value.shape.index(1) if 1 in value.shape else 0 for name, value in outputs[0].items()}
    return {name: torch.cat([torch.atleast_1d(one[name]) for one in outputs], axis) for name, axis in axes.items()}


@dataclass(frozen=True)
class Worker:
    """One of the scripts in `workers`, under an interpreter that has the vendor's package."""

    runtime: str
    script: str
    python: str

    def call(self, request: Mapping[str, Any], folder: Path, result: str) -> str:
        """Run it in a folder, where it must leave the file `result`. Returns what it printed."""
        script = Path(__file__).with_name("workers") / f"{self.script}.py"
        done = subprocess.run(
            [self.python, script, json.dumps(request)],
            cwd=folder,
            env=_NO_TELEMETRY | os.environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        log = _COLOURS.sub("", done.stdout.decode(errors="replace"))
        if done.returncode or not (folder / result).exists():
            raise qcore.InputError(f"{self.runtime} failed: {_last_words(log)}")
        return log

    def run(
        self, request: Mapping[str, Any], feeds: Feeds, inputs: Sequence[str], outputs: Sequence[str]
    ) -> tuple[Outputs, str]:
        """The outputs of each feed, and what the script printed. The arrays pass by their position."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, count = Path(scratch), 0
            for arrays in map(as_arrays, feeds):
                np.savez(folder / f"in{count}.npz", *(arrays[name] for name in inputs))
                count += 1
            log = self.call({**request, "count": count}, folder, f"out{count - 1}.npz")
            results = []
            for index in range(count):
                with np.load(folder / f"out{index}.npz") as found:
                    if len(found) != len(outputs):
                        raise qcore.InputError(f"{self.runtime} did not give every output: {_last_words(log)}")
                    results.append(dict(zip(outputs, map(as_tensor, found.values()), strict=True)))
        return results, log
