"""What a long run keeps in the user's cache unasked, so that the same command goes on where it was stopped."""

from __future__ import annotations

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.graph.deferred import Deferred
from qcore.graph.graph import Graph
from qcore.graph.paging import release
from qcore.pipeline.records import cache_folder
from qcore.plugin.registry import CORE

log = logging.getLogger(__name__)

#: A run that ends sooner leaves nothing behind.
_LONG_SECONDS = 30.0
#: What an abandoned run has left is removed after this time.
_STALE_SECONDS = 14 * 24 * 3600


class Checkpoints:
    """A pass asks for a `folder`, reads what is there, and gives `save` each step's writer.

    They change when a run ends, and never what it computes.
    """

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._folders: list[Path] = []
        self._waiting: dict[Path, Callable[[], object]] = {}
        self._has_failed = False

    def folder(self, *identity: object) -> Path:
        """`identity` is all that the work depends on. The folder may not exist."""
        folder = cache_folder() / "checkpoints" / digest_of([metadata.version(CORE), *identity])[:32]
        self._folders.append(folder)
        return folder

    def save(self, file: Path, write: Callable[[], object]) -> None:
        """Have this file written, and those before it, once the run has become long. A full disk does not stop it."""
        if self._has_failed:
            return
        self._waiting[file] = write
        try:
            while self._waiting and time.monotonic() - self._start >= _LONG_SECONDS:
                self._waiting.pop(next(iter(self._waiting)))()
        except (OSError, InputError) as error:
            log.warning("This run keeps no more checkpoints, and could not go on if it were stopped: %s", error)
            self._has_failed, self._waiting = True, {}

    def remove(self) -> None:
        """Once the file is written."""
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        self._folders, self._waiting = [], {}
        with suppress(OSError):
            for other in (cache_folder() / "checkpoints").iterdir():
                if time.time() - other.stat().st_mtime > _STALE_SECONDS:
                    shutil.rmtree(other)


def graph_parts(graph: Graph) -> Iterator[object]:
    """For `digest_of`: all that the float model's outputs depend on."""
    for operation in graph.walk():
        yield operation
        yield from (part for item in sorted(operation.attributes.items()) for part in item if not operation.bodies)
    yield from (part for item in graph.constants.items() for part in item)
    if graph.annotations.untraced_by:  # its config says what the code between the layers does
        yield from (content for content in graph.attachments.values() if isinstance(content, bytes))


def digest_of(parts: Iterable[object]) -> str:
    """A hash of tensors by their content, and of anything else by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Deferred):
            digest.update(repr(part.shape).encode() + part.digest())
        elif isinstance(part, Tensor):
            digest.update(repr((part.dtype, part.shape)).encode())
            digest.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            release(part)
        else:
            digest.update(repr(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()
