"""Samples from Python: a function, arrays, or a list, dataset, DataLoader or generator, which is read once."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, RandomSampler

from qcore.data.batches import reassemble
from qcore.data.chunks import Origin
from qcore.data.intake import Intake
from qcore.data.naming import flatten
from qcore.errors import InputError
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples, spread
from qcore.plugin.usercode import describe, load_function, source_file

#: An iterable of unknown length that goes on for longer than this is taken to be endless.
MOST_ITEMS = 100_000
#: A spread of samples is drawn from at least this many of a loader's batches, where it has them.
_SPREAD_BATCHES = 32


@dataclass(frozen=True)
class FunctionReader:
    """`FILE.py:function` or `module:function`, which returns or yields the samples.

    The function takes no arguments, and may give any form that another reader takes.
    """

    def read(self, source: str, request: ReadRequest) -> Any:
        function = load_function(source)
        module = sys.modules.get(source.rpartition(":")[0])
        if file := source_file(source) or getattr(module, "__file__", None):
            request.sources.append(Path(file))
        try:
            data = function()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f'calling "{source}" failed with {describe(error)}') from error
        if data is None:
            raise InputError(f'"{source}" returned nothing; it must return or yield the samples')
        return data


@dataclass(frozen=True)
class IterableReader:
    """Arrays with samples along the first axis, or any iterable of samples or batches.

    Items may be tensors, arrays, tuples or mappings, nested or not; a Hugging Face `BatchEncoding` is a mapping. An
    iterable is read once, so a generator or a loader that shuffles is fine. `collate_fn` is applied to each item, and
    `steps` is the most that are read. Without `steps` or `samples`, an iterable of unknown length may give 100,000
    batches at most.
    """

    def read(self, source: Any, request: ReadRequest) -> Samples:
        if isinstance(source, Samples):
            return reassemble(source, request.limit, request.batch_size)
        if _is_arrays(source, request):
            intake = Intake(request)
            intake.add(flatten(source, intake.inputs), Origin(), "samples")
        else:
            intake = Intake(request, iterable=True)
            _read_items(intake, source)
        spent = "; a generator can be read only once" if hasattr(source, "__next__") else ""
        return intake.samples(f"the data has no samples{spent}")


def _is_arrays(data: Any, request: ReadRequest) -> bool:
    """Whether the data is arrays of samples, and not a collection of items. One array cannot feed several inputs."""
    if isinstance(data, tuple) and data and all(isinstance(item, Tensor | np.ndarray) for item in data):
        labelled = len(data) == 2 and data[1].ndim == 1 < data[0].ndim and len(data[0]) == len(data[1])
        return (len(request.graph.inputs) > 1 or labelled) and not (request.collate_fn or request.steps)
    return isinstance(data, Mapping | Tensor | np.ndarray)


def _read_items(intake: Intake, data: Any) -> None:
    request, length = intake.request, _length(data)
    limit, steps, collate_fn = request.limit, request.steps, request.collate_fn
    indexed = length is not None and isinstance(data, Sequence | Dataset) and not isinstance(data, IterableDataset)
    if not indexed and not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
        raise InputError(f"the data is of type {type(data).__name__}; pass a path, arrays, or an iterable of samples")
    length = length if length is None or steps is None else min(length, steps)
    # What has no known end cannot be spread over, and the start of a shuffled loader is a spread already.
    from_start = steps is None and (length is None or isinstance(getattr(data, "sampler", None), RandomSampler))
    # The items to keep, once the first has shown their size, each with the number of its first sample.
    wanted: dict[int, int] = {}

    def items() -> Iterator[tuple[int, Any]]:
        try:
            for index, item in enumerate(itertools.islice(range(length or 0) if indexed else data, steps)):
                if not wanted or index in wanted:
                    item = data[index] if indexed else item
                    yield index, collate_fn(item) if collate_fn else item
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"reading the data failed after {intake.size} samples with {describe(error)}") from error

    for index, item in items():
        intake.add(flatten(item, intake.inputs), Origin(first=wanted.get(index, intake.size)), "batch", keep=True)
        if limit and from_start and intake.size >= limit:
            intake.notes.append(f"used the first {limit} samples")
            break
        if limit and length and not from_start and index == 0 and intake.size:
            enough = max(_SPREAD_BATCHES, -(-limit // intake.size) * (1 if intake.size == 1 else 4))
            wanted.update((chosen, chosen * intake.size) for chosen in spread(length, enough))
        if length is None and steps is None and limit is None and index >= MOST_ITEMS:
            raise InputError(f"the data has over {MOST_ITEMS:,} batches and may be endless; pass steps= or samples=")


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):  # a DataLoader has `__len__` even when its dataset does not
        return None
