import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import qcore
from qcore_raw import dumps


@dataclass(frozen=True)
class RawReader:
    """Samples as a device dumps them: bare values with no header, one or more samples in a file."""

    dtype: Literal["float32", "float16", "int32", "int16", "uint8"] = "float32"

    def read(self, source: Any, request: qcore.ReadRequest) -> Iterator[Any]:
        """Yield one sample at a time. qcore converts, checks and batches them."""
        kind, *others = request.graph.inputs.values()
        shape = [size for size in (kind.shape or ())[1:] if isinstance(size, int)]
        if others or kind.shape is None or len(shape) != len(kind.shape) - 1:
            raise qcore.InputError("raw dumps have no shape, so the model needs one input, with only its batch open")
        request.sources += dumps(source)
        request.notes.append(f"raw dumps: {self.dtype}, {shape} each")
        for file in dumps(source):
            if file.stat().st_size % (math.prod(shape) * np.dtype(self.dtype).itemsize):
                raise qcore.InputError(f'"{file}" does not hold whole samples of {self.dtype} {shape}')
            yield from np.fromfile(file, self.dtype).reshape(-1, *shape)
