"""Checking the values of samples, before any long work."""

from __future__ import annotations

from torch import Tensor

from qcore.builtin.readers import conversion
from qcore.builtin.readers.batches import Span
from qcore.errors import InputError


def check(span: Span, notes: list[str]) -> None:
    """Refuse a wrong type, a NaN, or a value that the input's type cannot hold. Infinities pass: masks have them."""
    block = span.block

    def sample(name: str, index: tuple[int, ...] = ()) -> str:
        return block.origin.sample(span.start + (index[block.axes[name]] if index and name in block.axes else 0))

    for name, value in block.read(span.start, span.stop).items():
        kind = block.inputs[name]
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
