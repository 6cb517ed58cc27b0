"""The built-in readers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qcore.builtin import usercode
from qcore.builtin.readers.batches import Batch, Span, choose, cut
from qcore.builtin.readers.blocks import Origin
from qcore.builtin.readers.checking import check
from qcore.builtin.readers.folders import read_path, refuse_image_options
from qcore.builtin.readers.intake import Intake
from qcore.builtin.readers.iterables import read_iterable
from qcore.builtin.readers.naming import flatten
from qcore.errors import InputError
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples

_FIXED = "the model takes batches of exactly"


@dataclass(frozen=True)
class FunctionReader:
    """`FILE.py:function` or `module:function`, which returns or yields the samples."""

    def read(self, source: str, request: ReadRequest) -> Any:
        request.sources += filter(None, [usercode.source_file(source)])
        return _call(source)


@dataclass(frozen=True)
class FileReader:
    """An .npz or .npy file, or a folder of those, of ONNX test data or of images."""

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        _refuse_iterable_options(request.collate_fn, request.steps)
        intake = Intake(dict(request.graph.inputs), request.limit)
        read_path(intake, Path(source).expanduser(), request.images)
        return _checked(intake, request, f'"{source}" has no samples')


@dataclass(frozen=True)
class ObjectReader:
    """Arrays with samples along the first axis, or any iterable of samples or batches."""

    def read(self, source: Any, request: ReadRequest) -> Samples:
        if isinstance(source, Samples):
            return _recut(source, request.limit, request.batch_size)
        refuse_image_options(request.images)
        intake, collate_fn, steps = Intake(dict(request.graph.inputs), request.limit), request.collate_fn, request.steps
        if _is_arrays(source, len(intake.inputs)) and not (isinstance(source, tuple) and (collate_fn or steps)):
            _refuse_iterable_options(collate_fn, steps)
            intake.add(flatten(source, intake.inputs), Origin(), "samples")
        else:
            read_iterable(intake, source, collate_fn, steps)
        spent = "; a generator can be read only once" if hasattr(source, "__next__") else ""
        return _checked(intake, request, f"the data has no samples{spent}")


def _checked(intake: Intake, request: ReadRequest, if_empty: str) -> Samples:
    if not intake.blocks:
        raise InputError(if_empty)
    spans = [Span(block, 0, block.size) for block in intake.blocks]
    samples = _assemble(spans, request.limit, request.batch_size, intake.notes, intake.sources)
    for span in _spans(samples):
        check(span, samples.notes)
    return Samples(samples.batches, samples.notes, samples.sources)


def _spans(samples: Samples) -> list[Span]:
    """Empty for the batches of another reader, which cannot be cut anew."""
    return [span for batch in samples.batches if isinstance(batch, Batch) for span in batch.spans]


def _call(reference: str) -> Any:
    function = usercode.load_function(reference)
    try:
        data = function()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f'calling "{reference}" failed with {usercode.describe(error)}') from error
    if data is None:
        raise InputError(f'"{reference}" returned nothing; it must return or yield the samples')
    return data


def _is_arrays(data: Any, inputs: int) -> bool:
    """Whether the data is arrays of samples, and not a collection of items. One array cannot feed several inputs."""
    if isinstance(data, tuple) and data and all(isinstance(item, Tensor | np.ndarray) for item in data):
        labelled = len(data) == 2 and data[1].ndim == 1 < data[0].ndim and len(data[0]) == len(data[1])
        return inputs > 1 or labelled
    return isinstance(data, Mapping | Tensor | np.ndarray)


def _refuse_iterable_options(collate_fn: Callable[[Any], Any] | None, steps: int | None) -> None:
    if collate_fn or steps:
        option = "collate_fn" if collate_fn else "steps"
        raise InputError(f"{option} applies only to an iterable of samples, not to a path or arrays")


def _recut(samples: Samples, limit: int | None, batch_size: int | None) -> Samples:
    spans = _spans(samples)
    if not spans or (batch_size is None and (limit is None or limit >= samples.size)):
        return samples
    notes = [note for note in samples.notes if not note.startswith(_FIXED)]
    return _assemble(spans, limit, batch_size, notes, samples.sources)


def _assemble(
    spans: list[Span],
    limit: int | None,
    batch_size: int | None,
    notes: list[str],
    sources: Iterable[Path],
) -> Samples:
    total = sum(span.size for span in spans)
    if limit and limit > total:
        notes.append(f"there are only {total} samples, fewer than the {limit} asked for")
    batches = list(cut(choose(spans, limit) if limit else spans, batch_size))
    return Samples(batches, notes + _on_fixed_size(batches, batch_size), sources)


def _on_fixed_size(batches: list[Batch], batch_size: int | None) -> list[str]:
    block, repeats = batches[0].spans[0].block, sum(batch.filling for batch in batches)
    notes = []
    if block.fixed and batch_size not in (None, block.batch):
        notes.append(f"{_FIXED} {block.batch}, so the batch size of {batch_size} was not used")
    if repeats:
        notes.append(f"{_FIXED} {block.batch}, so the remainder was filled by repeating samples ({repeats} in all)")
    return notes
