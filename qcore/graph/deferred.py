"""A constant that stays on disk, in the type that it has there, until something computes with it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qcore.graph.tensors import raw_bytes

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad", "is_cpu", "is_meta")
#: What a tensor can answer without its values.
_METADATA = frozenset(
    {
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.element_size),
    }
)
#: Rows are chosen before they are widened.
_SELECTING = (Tensor.__getitem__, Tensor.index_select)


def reads_only_metadata(function: object) -> bool:
    """Whether a function of torch needs no more of a tensor than its shape, type and device."""
    return function in _METADATA


class Deferred(Tensor):
    """It passes for a tensor of `dtype`. Each torch call on it reads it anew and gives a plain tensor.

    So it takes no memory, and code that uses it several times should hold on to `value.clone()` or `stored(value)`.
    """

    read: Callable[[], Tensor]
    _source: _Source

    @classmethod
    def of(cls, shape: Sequence[int], read: Callable[[], Tensor], dtype: torch.dtype = torch.float32) -> Deferred:
        """`read` gives the values in any type. They may be mapped read-only."""
        made = torch.empty((), dtype=dtype).expand(tuple(shape)).as_subclass(cls)
        made.read, made._source = read, _Source(read)
        return made

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        if reads_only_metadata(function):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords or {})
        if function in _SELECTING and isinstance(first := arguments[0], Deferred):
            return function(first.read(), *arguments[1:], **keywords or {}).to(first.dtype, copy=True)
        arguments, keywords = tree_map_only(Deferred, Deferred.load, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def load(self, device: torch.device | None = None) -> Tensor:
        """A plain tensor. It is widened only once it is on the device."""
        return self.read().to(device).to(self.dtype, copy=True)

    def t(self) -> Tensor:
        return rearranged(self, Tensor.t)

    def data_ptr(self) -> int:
        """Equal for the tensors that are views of one, as an address is."""
        return id(self._source)

    def aminmax(self) -> Any:  # type: ignore[override]
        if self._source.bounds is None:
            self._source.bounds = self._source.read().aminmax()
        return tuple(bound.to(self.dtype) for bound in self._source.bounds)

    def digest(self) -> bytes:
        """Of the values as they are stored, which all its views share."""
        if not self._source.digest:
            self._source.digest = hashlib.sha256(raw_bytes(self._source.read())).digest()
        return self._source.digest

    def equal(self, other: Tensor) -> bool:
        return self.shape == other.shape and self.read().equal(stored(other))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.load().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<Deferred {list(self.shape)}>"


class _Source:
    """What a deferred tensor shares with its views."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read
        self.bounds: Any = None
        self.digest = b""


def stored(tensor: Tensor) -> Tensor:
    """A plain tensor, in the type that it has on disk if it was deferred. Never write to it."""
    return tensor.read() if isinstance(tensor, Deferred) else tensor


def rearranged(tensor: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    """The same elements in another shape or order. A deferred tensor stays so."""
    if not isinstance(tensor, Deferred):
        return arrange(tensor)
    shape = arrange(torch.empty(tensor.shape, device="meta")).shape
    view = Deferred.of(shape, lambda: arrange(tensor.read()), tensor.dtype)
    view._source = tensor._source
    return view
