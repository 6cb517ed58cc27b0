"""What the declared shapes of a model's inputs say about batches."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence

import torch

from qcore.graph.operation import ValueType

Dims = Sequence[int | str | None]

_BATCH = 8
#: Activations grow with the input, so large samples and long sequences go in smaller batches.
_BATCH_BYTES = 6 << 20
_BATCH_TOKENS = 512
#: Short names for a batch, which count only on the first axis.
_BATCH_NAME = re.compile(r"n|b|bs|bsz", re.IGNORECASE)
#: Names of axes that lie within one sample.
_INNER_NAME = re.compile(r"[tlhc]|.*(time|seq|len|frames|tokens|steps|height|channels).*", re.IGNORECASE)


def fits(shape: Sequence[int], dims: Dims, *, but: int | None = None) -> bool:
    """Whether a shape is as declared, on every axis `but` one."""
    return len(shape) == len(dims) and all(
        axis == but or size == dim or not isinstance(dim, int)
        for axis, (size, dim) in enumerate(zip(shape, dims, strict=True))
    )


def batch_symbol(declared: Mapping[str, Dims]) -> str | None:
    """The symbol that is called a batch, or else the first that leads a shape."""
    symbols = [dim for dims in declared.values() for dim in dims if isinstance(dim, str)]
    leading = [dims[0] for dims in declared.values() if dims and isinstance(dims[0], str)]
    return next(iter([name for name in symbols if name.casefold().startswith("batch")] + leading), None)


def batch_axis(dims: Dims, symbol: str | None) -> int:
    return dims.index(symbol) if symbol and symbol in dims else 0


def lacks_batch(dims: Dims, *, only_input: bool, stacked: bool = False) -> bool:
    """Whether a shape is that of one whole sample, such as a waveform [T], features [T, F] or an image [3, H, W].

    `stacked` says that the data has an axis more, which then counts the samples unless the shape shows a batch.
    """
    if not 1 <= len(dims) <= 3 or any("batch" in str(dim).casefold() for dim in dims):
        return False
    first = dims[0]
    if isinstance(first, str) and _INNER_NAME.fullmatch(first):
        return True
    if len(dims) == 1:
        return first != 1 and (only_input or stacked)
    if len(dims) == 3 and first == 3:
        return True
    if (isinstance(first, int) and first <= _BATCH) or _BATCH_NAME.fullmatch(str(first)):
        return False
    # An image's height and width are both fixed or both open, unlike the batch and the points of a point cloud.
    is_image = len(dims) == 3 and dims[2] == 3 and isinstance(first, int) == isinstance(dims[1], int)
    return is_image or (stacked and len(dims) == 2)


def pools_first_axis(dims: Dims, outputs: Collection[ValueType], *, stacked: bool) -> bool:
    """Whether an input's open first axis reaches no output, as the points of a cloud do not.

    An output may be declared with the batch of the example that it was exported with. So unless the data is a stack,
    only vectors count.
    """
    if not dims or isinstance(dims[0], int) or "batch" in str(dims[0]).casefold() or not outputs:
        return False
    shapes = [kind.shape for kind in outputs]
    if not all(shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes):
        return False
    return stacked or all(shape and len(shape) == 1 and shape != (1,) for shape in shapes)


def leading_input(declared: Mapping[str, Dims], symbol: str | None) -> str | None:
    """The input whose batch axis counts the samples. State and settings rank below it."""

    def doubt(name: str) -> tuple[bool, ...]:
        dims = declared[name]
        return symbol is None or symbol not in dims, len(dims) < 2, isinstance(dims[0], int) and dims[0] != 1

    return min((name for name, dims in declared.items() if dims), key=doubt, default=None)


def default_batch(samples: Mapping[str, Sequence[int]], inputs: Mapping[str, ValueType]) -> int:
    """How many samples of these shapes go in a batch."""
    nbytes = sum(math.prod(shape) * (inputs[name].dtype or torch.float32).itemsize for name, shape in samples.items())
    ids = (torch.int32, torch.int64)
    tokens = max((s[0] for name, s in samples.items() if len(s) == 1 and inputs[name].dtype in ids), default=1)
    return max(1, min(_BATCH, _BATCH_BYTES // max(nbytes, 1), _BATCH_TOKENS // max(tokens, 1)))


def mismatch(name: str, dims: Dims, shape: Sequence[int], where: str) -> str:
    """The sentence for a wrong shape."""
    wanted = ", ".join("?" if dim is None else str(dim) for dim in dims)
    message = f'input "{name}" takes [{wanted}], but {where} has {list(shape)}'
    if len(dims) >= 3 and len(shape) >= 3:
        first, middle, last = shape[-3:]
        if last <= 4 and last == dims[-3] and fits((last, first, middle), dims[-3:]):
            return f"{message}; it looks channels-last, so transpose it or pass an image folder"
        if first <= 4 and first == dims[-1] and fits((middle, last, first), dims[-3:]):
            return f"{message}; it looks channels-first, so transpose it or pass an image folder"
    return message
