"""Places for a tracker's scalars and covariances, beside TensorBoard or in place of it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

import qcore
from qcore_analyze.saturation.spectrum import Saturation
from qcore_analyze.tables import csv_bytes


def writable_path(path: str | os.PathLike[str]) -> Path:
    """Refuses a bad path now, and not after an epoch."""
    path = Path(path).expanduser()
    with qcore.FilePlan(force=True).write(path):
        return path


class _FileWriter:
    """Keeps rows until `flush`, which the tracker calls after each period."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = writable_path(path)
        self._rows: list[tuple[int, str, float]] = []

    def add_scalar(self, tag: str, value: float, step: int = 0) -> None:
        self._rows.append((int(step), tag, float(value)))


class CsvWriter(_FileWriter):
    """The columns step, tag and value. The first period replaces the file, and each later one is one append."""

    _begun = False

    def flush(self) -> None:
        if self._begun:
            with self.path.open("ab") as file:
                file.write(csv_bytes(self._rows))
        else:
            with qcore.FilePlan(force=True).write(self.path) as scratch:
                scratch.write_bytes(csv_bytes([("step", "tag", "value"), *self._rows]))
        self._begun, self._rows = True, []


class NpzWriter(_FileWriter):
    """The arrays step, tag and value, of equal length and with no pickle. Each period replaces the file."""

    def flush(self) -> None:
        steps, tags, values = zip(*self._rows, strict=True) if self._rows else ((), (), ())
        with qcore.FilePlan(force=True).write(self.path) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, step=np.array(steps, np.int64), tag=np.array(tags, str), value=np.array(values))


class CovarianceWriter:
    """For each period a file step-{step}.npz in a folder, with each covariance as the array {mode}-{layer}.

    It turns the tracker's `covariance` on. Beyond `max_width`, the array indices-{mode}-{layer} names the features.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise qcore.InputError(f'cannot make the folder "{self.folder}": {error.strerror}') from error
        writable_path(self.folder / "step-0.npz")

    def add_records(self, records: Sequence[Saturation], step: int) -> None:
        arrays: dict[str, Any] = {}
        for record in records:
            if record.covariance is None:
                raise qcore.InputError(f'the record of "{record.layer}" has no covariance; pass covariance=True')
            arrays[f"{record.mode}-{record.layer}"] = record.covariance
            if record.indices is not None:
                arrays[f"indices-{record.mode}-{record.layer}"] = record.indices
        if arrays:
            with qcore.FilePlan(force=True).write(self.folder / f"step-{int(step)}.npz") as scratch:
                np.savez(scratch, **arrays)


class ConsoleWriter:
    """One line for each scalar, on a stream: by default the standard output."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream

    def add_scalar(self, tag: str, value: float, step: int = 0) -> None:
        (self._stream or sys.stdout).write(f"{step:>6}  {value:>10.5g}  {tag}\n")

    def flush(self) -> None:
        (self._stream or sys.stdout).flush()
