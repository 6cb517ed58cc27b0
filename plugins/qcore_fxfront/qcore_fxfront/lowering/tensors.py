"""Joining tensors, taking them apart, and changing their shape or type."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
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
    edges = accumulate((part.shape[dim] for part in parts), initial=0)
    return [torch.ops.aten.slice(x, dim, start, end) for start, end in pairwise(edges)]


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


@rewrites("view")
def view(x: Tensor, shape: Any) -> Any:
    """torch 2.9 and 2.10 trace no `contiguous` where the strides need none, and a rewrite may change the strides."""
    return NotImplemented if isinstance(shape, torch.dtype) else x.reshape(shape)


@rewrites("floor", "ceil", "trunc")
def to_whole(x: Tensor) -> Any:
    """ONNX rounds no integers."""
    return NotImplemented if x.is_floating_point() else x.clone()


@rewrites("pow")
def power(base: Any, exponent: Any) -> Any:
    """In torch 2.9 and 2.10 the exporter gives a number the type of its exponent, even a whole one."""
    if isinstance(base, float) and isinstance(exponent, Tensor) and not exponent.is_floating_point():
        return base ** exponent.to(torch.get_default_dtype())
    return NotImplemented


@rewrites("copy_")
def copy_into(x: Tensor, source: Any, non_blocking: bool) -> Any:
    """torch 2.9 and 2.10 may pass over our translation of `copy`, and theirs does not broadcast."""
    return x.copy_(source.expand_as(x)) if isinstance(source, Tensor) else NotImplemented
