"""What is checked once model and samples are read, so that a run which cannot succeed ends before any work."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from qcore.errors import InputError
from qcore.graph import paging
from qcore.graph.tensors import digest
from qcore.pipeline.job import Job
from qcore.pipeline.request import Request
from qcore.plugin import options


def check_finite(job: Job) -> None:
    """Refuse NaN in any tensor, and infinity in a layer's weight. A mask may be infinite, and a fill value NaN."""
    graph, executor = job.graph, job.executor(quantized=False)
    layouts = ((layer, layout) for layer in set(job.layers()) - job.excluded() for layout in executor.weights(layer))
    multiplied = {layer.inputs[layout.index] for layer, layout in layouts if layout.data is not None}
    for name, tensor in graph.constants.items():
        is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.itemsize > 1
        if not is_float or tensor.numel() < 2:
            continue
        bounds = torch.stack(tensor.aminmax())
        paging.release(tensor)
        if bounds.isnan().any() or (name in multiplied and bounds.isinf().any()):
            readers = graph.consumers(name)
            owner = f' of "{readers[0].name}"' if readers else ""
            raise InputError(f'the weight "{name}"{owner} holds NaN or infinity; its training may have diverged')


def named_paths(request: Request, job: Job) -> list[Path]:
    """What the arguments and the recipe name. In an option only a file counts, as a pass may write to a folder."""
    values = [value for settings in job.recipe.passes.values() for value in settings.values()]
    for choice in filter(None, [job.backend, request.frontend, request.reader, *job.recipe.judge.values()]):
        name, settings = options.parse(choice)
        values += [name, *settings.values()]
    files = [path for path in _existing(values) if path.is_file()]
    return [*_existing([request.model, request.data, request.labels, *request.custom_ops]), *job.recipe.sources, *files]


def _existing(values: Iterable[Any]) -> list[Path]:
    paths = []
    for value in values:
        with suppress(OSError, RuntimeError):  # text that is too long for a path, or starts as "~nobody" does
            if isinstance(value, str | os.PathLike) and value and Path(value).expanduser().exists():
                paths.append(Path(value).expanduser().absolute())
    return paths


def check_same_work(job: Job) -> None:
    """Make sure that each process was given the same model, recipe and samples."""
    ends = [*job.data[:1], *job.data[-1:]] if job.data else []
    work = {
        "model": (
            [(operation.name, operation.kind) for operation in job.graph.walk()],
            [digest(tensor[(slice(4),) * tensor.ndim]) for tensor in job.graph.constants.values()],
        ),
        "recipe and backend": (job.pending, job.recipe.to_dict(), job.backend),
        "samples, in the same order": (
            job.data.sizes if job.data else [],
            [digest(value) for feed in ends for value in feed.values() if isinstance(value, torch.Tensor)],
        ),
    }
    first, *others = job.team.gather(work)
    for part in work:
        if any(other[part] != first[part] for other in others):
            raise InputError(f"every process must be given the same {part}; qcore shares the samples out itself")
