"""Joining tensors, taking them apart, and changing their shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from qcore_fxfront.lowering.rewriting import fixed, onnx, rewrites


def _of_one_type(parts: Sequence[Tensor]) -> list[Tensor]:
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    return [part if part.dtype == dtype else part.to(dtype) for part in parts]


@rewrites("cat", "concat", "concatenate")
def concatenate(parts: Sequence[Tensor], dim: int) -> Tensor:
    """torch lets an empty vector join tensors of any rank."""
    parts = _of_one_type(parts)
    return torch.cat([part for part in parts if list(map(fixed, part.shape)) != [0]] or parts, dim)


@rewrites("stack")
def stack(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.stack(_of_one_type(parts), dim)


@rewrites("split", "split_with_sizes", "unsafe_split")
def split(x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    """The exporter makes a sequence of the parts, which no integer runtime takes."""
    return _slices(x, x.split(sizes, dim), dim)


@rewrites("chunk")
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return _slices(x, x.chunk(chunks, dim), dim)


def _slices(x: Tensor, parts: Sequence[Tensor], dim: int) -> list[Tensor]:
    start, slices = 0, []
    for part in parts:
        slices.append(torch.ops.aten.slice(x, dim, start, start := start + part.shape[dim]))
    return slices


@rewrites("unbind")
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rewrites("index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """One tensor of indices makes a Gather, whose table can be quantized."""
    (axis, chosen), *others = [(axis, item) for axis, item in enumerate(indices) if item is not None]
    if others or chosen.dtype not in (torch.int64, torch.int32) or x.is_complex():
        return NotImplemented
    return onnx("Gather", x, chosen, shape=[*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :]], axis=axis)


@rewrites("squeeze")
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """ONNX fails on an axis that is not 1, and without axes it would drop a batch of 1."""
    given = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for axis in sorted({axis % x.ndim for axis in given if x.ndim and fixed(x.shape[axis]) == 1}, reverse=True):
        x = x.squeeze(axis)
    return x
