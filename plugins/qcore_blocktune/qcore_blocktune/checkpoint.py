"""A folder with one file for each finished block, from which a killed run goes on."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import qcore
from qcore import InputError
from qcore.pipeline import digest_of, graph_parts

#: Earlier formats have the same layout. Their releases set no samples apart, and prepared some models in other ways.
FORMAT = 3
#: Options that say where and for how long a pass works, and not what it computes.
_CIRCUMSTANCES = ("checkpoint", "cache", "cache_limit", "time_limit")
#: Passes that only move the ranges of activations, under which finished blocks still serve. So a recipe may gain one.
_RANGE_PASSES = ("ranges-by-effect",)
_OTHER = {"data": "other data", "recipe": "another recipe or options", "model": "another model"}
_ADVICE = "empty that folder or choose another"


def check_folder(folder: Path) -> None:
    path = folder.expanduser().absolute()
    nearest = next(part for part in (path, *path.parents) if part.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f'the checkpoint folder "{folder}" cannot be made: "{nearest}" is no writable folder')


class Checkpoint:
    """The files of one pass. Each names the model, data and recipe that it belongs to, so none can be mixed in."""

    def __init__(self, folder: Path | None, name: str, job: qcore.Job, options: Mapping[str, Any]) -> None:
        """Without a folder, they are among those that the job keeps unasked."""
        self.name, self._unasked = name, None if folder else job.checkpoints
        # In this order, since other data or another recipe may also have transformed the model in another way.
        self.origin = {
            "data": digest_of(part for feed in job.given or job.samples for item in feed.items() for part in item),
            "recipe": digest_of([_settings(job, options)]),
            "model": digest_of([*graph_parts(job.graph), *((port, q.spec) for port, q in job.config.items())]),
        }
        if folder is None:
            self.folder = job.checkpoints.folder(name, self.origin)
            return
        check_folder(folder)
        self.folder = folder.expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._path(0).exists() and (header := _read(self._path(0))[0])["format"] < FORMAT:
            self._take_over(job, header)

    def _take_over(self, job: qcore.Job, header: Mapping[str, Any]) -> None:
        """Go on from an earlier release's blocks, or beside them if they do not fit this run."""
        if not self._differences(header):
            job.untouched = qcore.Samples()  # those blocks were tuned on them
            return
        job.warnings.append(
            f'the checkpoint "{self.folder}" is from an earlier release, and holds codes for other weights or '
            f'samples; {self.name} starts again in its subfolder "retuned"'
        )
        self.folder /= "retuned"
        self.folder.mkdir(exist_ok=True)

    def _differences(self, header: Mapping[str, Any]) -> list[str]:
        return [part for part, digest in self.origin.items() if header["origin"][part] != digest]

    def _path(self, index: int) -> Path:
        return self.folder / f"{self.name}-{index:05}.npz"

    def save(self, index: int, record: Mapping[str, Any], changed: Mapping[Any, Tensor | None]) -> None:
        """Keep a block's entry in the report, and the tensors that it changed, each under a tuple."""
        if self._unasked:
            self._unasked.save(self._path(index), partial(self._write, index, record, changed))
        else:
            self._write(index, record, changed)

    def _write(self, index: int, record: Mapping[str, Any], changed: Mapping[Any, Tensor | None]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        header = {"format": FORMAT, "origin": self.origin, "record": record, "keys": list(changed)}
        arrays: dict[str, Any] = {str(n): t.cpu().numpy() for n, t in enumerate(changed.values()) if t is not None}
        with qcore.FilePlan(force=True).write(self._path(index)) as scratch:
            np.savez(scratch, header=np.array(json.dumps(header)), **arrays)

    def finished(self) -> Iterator[tuple[dict[str, Any], dict[Any, Any]]]:
        """What was saved for the first blocks, up to the first that is missing."""
        index = 0
        while self._path(index).exists():
            header, changed = _read(self._path(index))
            if differences := self._differences(header):
                raise InputError(f'the checkpoint "{self.folder}" was made with {_OTHER[differences[0]]}; {_ADVICE}')
            yield header["record"], changed
            index += 1


def _read(path: Path) -> tuple[dict[str, Any], dict[Any, Any]]:
    """A file's header, and its tensors."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            header = json.loads(stored["header"].item())
            tensors = {int(name): torch.from_numpy(stored[name]) for name in stored.files if name != "header"}
        if header["format"] in range(1, FORMAT + 1):
            return header, {tuple(key): tensors.get(n) for n, key in enumerate(header["keys"])}
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f'the checkpoint file "{path}" is damaged; delete it to go on from that block') from error
    raise InputError(f'the checkpoint "{path.parent}" has format {header["format"]}, not {FORMAT}; {_ADVICE}')


def _settings(job: qcore.Job, options: Mapping[str, Any]) -> str:
    """What shaped the config so far. Later passes may differ: a finished `gptq` serves any `blocktune`."""
    recipe = {key: value for key, value in job.recipe.to_dict().items() if key not in ("by_task", "lossy")}
    earlier = [name for name in job.history if name not in _RANGE_PASSES]
    # Checkpoints that are older than the option "samples" must still match.
    options = {key: value for key, value in options.items() if (key, value) != ("samples", None)}
    passes = [(name, recipe["passes"].get(name, {})) for name in earlier] + [("", options)]
    recipe["passes"] = [(name, {k: v for k, v in own.items() if k not in _CIRCUMSTANCES}) for name, own in passes]
    return json.dumps([job.backend, recipe], sort_keys=True, default=str)
