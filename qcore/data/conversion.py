"""Giving values the type that an input takes, and finding those that cannot have it."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from qcore.graph.operation import ValueType


@cache
def is_text(kind: ValueType) -> bool:
    element: int = onnx.TypeProto.FromString(kind.opaque or b"").tensor_type.elem_type
    return element == int(onnx.TensorProto.STRING)


def is_container(kind: ValueType) -> bool:
    """Whether the input is a sequence, a map or an optional, whose value is passed on as it is."""
    return kind.opaque is not None and not is_text(kind)


def convert(value: Any, kind: ValueType) -> Any:
    if is_text(kind):
        return (np.char.decode(value, errors="replace") if value.dtype.kind == "S" else value).astype(object)
    return value.to(kind.dtype or value.dtype).contiguous() if isinstance(value, Tensor) else value


def type_name(value: Any) -> str:
    """What a value holds, or what a `ValueType` takes."""
    if isinstance(value, ValueType) and is_text(value):
        return "text"
    if isinstance(value, np.ndarray) and value.dtype.kind in "USTO":
        strings = value.dtype.kind != "O" or all(isinstance(item, str) for item in value.flat)
        return "text" if strings else "Python objects"
    return str(value.dtype or "numbers").removeprefix("torch.")


def wrong_type(value: Any, kind: ValueType) -> str | None:
    """The end of a sentence, if no value of this type can feed the input."""
    found = type_name(value)
    if is_text(kind) or not isinstance(value, Tensor):
        return None if found == "text" and is_text(kind) else found
    if kind.dtype and value.is_complex() and not kind.dtype.is_complex:
        return found
    if kind.dtype and kind.dtype.is_floating_point and value.dtype == torch.uint8:
        return (
            "uint8; if these are raw pixels, scale them as the model expects and store floats, or pass an image folder"
        )
    return None


def first_nan(value: Tensor) -> tuple[int, ...] | None:
    if not (value.is_floating_point() or value.is_complex()):
        return None
    # A sum is far quicker than a mask, and is NaN whenever an element is.
    return _first(value.isnan()) if value.itemsize == 1 or value.sum().isnan() else None


def first_loss(value: Tensor, dtype: torch.dtype) -> tuple[int, ...] | None:
    """Where a conversion changes a value by more than a float's rounding."""
    result = value.to(dtype)
    if dtype.is_complex:
        return None
    if dtype.is_floating_point:
        # The lowest float is a mask, which means the same as the -inf that it becomes.
        masked = value <= torch.finfo(torch.float32).min if value.dtype in (torch.float32, torch.float64) else False
        return _first(~result.double().isfinite() & value.double().isfinite() & ~torch.as_tensor(masked))
    return _first((result.to(value.dtype) != value) | (result.double() != value.double()))


def _first(mask: Tensor) -> tuple[int, ...] | None:
    if not mask.any():
        return None
    return tuple(map(int, np.unravel_index(int(mask.flatten().byte().argmax()), mask.shape)))
