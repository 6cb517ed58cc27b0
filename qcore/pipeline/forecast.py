"""The first line of a long run: about how long it will take, and how much disk it needs. Nothing depends on it."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import torch

from qcore import progress
from qcore.pipeline.records import cache_folder

if TYPE_CHECKING:
    from qcore.pipeline.job import Job

#: A run of fewer seconds is not announced.
_WORTH_SAYING = 20.0
#: About how often the whole model is run to check it, and on how many tokens.
_CHECKS, _CHECKED_TOKENS = 5, 2048
#: What coding and writing a weight takes, in multiply-adds.
_WRITING = 500
_SIDE = 768


@dataclass(frozen=True)
class ModelSize:
    """Of a model whose layers each multiply every token."""

    weights: int
    #: For one token.
    products: float
    #: The most inputs of any layer.
    width: int
    #: In all the samples.
    tokens: int


@dataclass(frozen=True)
class Effort:
    """What a pass will take."""

    #: Its time, counted in the multiply-adds that a large matrix product does meanwhile.
    products: float = 0
    #: The bytes of temporary files, and of checkpoints.
    scratch: float = 0
    checkpoints: float = 0


@runtime_checkable
class Estimating(Protocol):
    """A pass that takes long on a large model."""

    def estimate(self, job: Job, size: ModelSize) -> Effort:
        """It is asked before the model has been run."""


def announce(job: Job, passes: Iterable[str], subject: str = "") -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    size = _size_of(job)
    efforts = [step.estimate(job, size) for step in map(job.build_pass, passes) if isinstance(step, Estimating)]
    products = sum(effort.products for effort in efforts) + size.weights * _WRITING
    products += _CHECKS * min(size.tokens, _CHECKED_TOKENS) * size.products
    if not job.recipe.quantizes or (seconds := products / _products_per_second(job.device)) < _WORTH_SAYING:
        return
    scratch, kept = sum(effort.scratch for effort in efforts), sum(effort.checkpoints for effort in efforts)
    places = {f"in {tempfile.gettempdir()}": scratch / 1e9, f"of checkpoints in {cache_folder()}": kept / 1e9}
    needs = " and ".join(f"{gigabytes:.1f} GB {place}" for place, gigabytes in places.items() if round(gigabytes, 1))
    disk = f", and beside the output {needs}" if needs else ""
    subject = subject or f"{size.weights / 1e6:,.0f} million weights"
    progress.announce(f"{subject}: about {progress.duration(seconds)}{disk}")


def _size_of(job: Job) -> ModelSize:
    layers = [layer for layer in job.executor(quantized=False).layers() if layer.input]
    products = 0.0
    for layer in layers:
        products += layer.weight.numel() * layer.operation.attributes.get("choices", layer.groups) / layer.groups
    width = max((layer.input_channels // layer.groups for layer in layers), default=0)
    first = next(iter(job.data[0].values())) if job.data else None
    is_text = job.data and first is not None and first.ndim == 2
    tokens = job.data.size * first.shape[1] if job.data and first is not None and is_text else 0
    return ModelSize(job.graph.weight_bytes() // 4, products, width, tokens)


def _products_per_second(device: torch.device | None) -> float:
    matrix, times = torch.ones(_SIDE, _SIDE, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return _SIDE**3 / min(times)
