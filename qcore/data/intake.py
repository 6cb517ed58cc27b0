"""What every built-in reader does: gather arrays, and turn them into checked samples."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qcore.data import conversion
from qcore.data.arrays import Array, stored
from qcore.data.batches import Span, assemble, spans_of
from qcore.data.chunks import Chunk, Form, Origin, arrange
from qcore.data.naming import Key, match
from qcore.errors import InputError, listing
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.execute.store import Store
from qcore.folders import list_files
from qcore.graph.operation import ValueType

#: The bytes of copied samples that stay in memory. The rest wait on disk.
_MEMORY = 32 << 20


class Intake:
    """The samples of one source. The keywords say which of the request's options apply to it."""

    def __init__(self, request: ReadRequest, *, images: bool = False, iterable: bool = False) -> None:
        if not images and request.images:
            if replace(request.images, input_shape=None) != type(request.images)():
                raise InputError(
                    "the image options (mean, std, bgr, resize) apply only to an image folder; "
                    "other data must be preprocessed already"
                )
            if request.images.input_shape:  # it still fixes the sizes of a file that needs them
                request.notes.append("The input shape resizes only images, so these samples keep their own sizes.")
        if not iterable and (request.collate_fn or request.steps):
            option = "collate_fn" if request.collate_fn else "steps"
            raise InputError(f"{option} applies only to an iterable of samples, not to a path or arrays")
        self.request, self.inputs = request, dict(request.graph.inputs)
        self.chunks: list[Chunk] = []
        self.size = 0
        self.notes: list[str] = []
        self.store = Store(_MEMORY)

    def files(self, source: str | os.PathLike[str], kind: re.Pattern[str]) -> list[Path]:
        """The files to read, which no output may then replace."""
        files = list_files(Path(source).expanduser(), kind, self.notes)
        self.request.sources += files
        return files

    def only_input(self, what: str) -> tuple[str, ValueType]:
        """The name and type of the model's input, for data that can feed only one."""
        if len(self.inputs) != 1:
            raise InputError(
                f"{what} feed a model with one input, but this takes {listing(self.inputs)}; "
                "give what it reads, such as text, or else .npz files or FILE.py:function"
            )
        return next(iter(self.inputs.items()))

    def add(self, leaves: Mapping[Key, Array], origin: Origin, form: Form, *, keep: bool = False) -> None:
        """Take the samples in some arrays; with `keep`, a copy of them."""
        arrays = match(leaves, self.inputs, str(origin), self.notes)
        if keep:
            arrays = {name: stored(array, self.store) for name, array in arrays.items()}
        for chunk in arrange(arrays, self.request.graph, origin, form):
            self.chunks.append(chunk)
            self.size += chunk.size

    def samples(self, if_empty: str) -> Samples:
        """As many of the samples as were asked for, in batches, each checked."""
        if not self.chunks:
            raise InputError(if_empty)
        spans = [Span(chunk, 0, chunk.size) for chunk in self.chunks]
        samples = assemble(spans, self.request.limit, self.request.batch_size, self.notes)
        for span in spans_of(samples):
            _check(span, samples.notes)
        return Samples(samples.batches, samples.notes)


def _check(span: Span, notes: list[str]) -> None:
    """Refuse a wrong type, a NaN, or a value that the input's type cannot hold. Infinities pass: masks have them."""
    chunk = span.chunk

    def sample(name: str, index: tuple[int, ...] = ()) -> str:
        return chunk.origin.sample(span.start + (index[chunk.axes[name]] if index and name in chunk.axes else 0))

    for name, value in chunk.read(span.start, span.stop).items():
        kind = chunk.inputs[name]
        if conversion.is_container(kind):
            continue
        takes = f'input "{name}" takes {conversion.type_name(kind)}'
        if found := conversion.wrong_type(value, kind):
            raise InputError(f"{takes}, but {sample(name)} has {found}")
        if not isinstance(value, Tensor):
            continue
        if (index := conversion.first_nan(value)) is not None:
            raise InputError(f'{sample(name, index)} has NaN in "{name}"; remove or repair that sample')
        if kind.dtype not in (None, value.dtype):
            if (index := conversion.first_loss(value, kind.dtype)) is not None:
                found = f"the {conversion.type_name(value)} value {value[index].item():.10g}"
                raise InputError(f"{takes}, which cannot hold {found} in {sample(name, index)}")
            notes.append(f'converted "{name}" from {conversion.type_name(value)} to {conversion.type_name(kind)}')
