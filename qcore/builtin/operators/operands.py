"""How kernels read their arguments: tensors on mixed devices, and values that are an attribute or an input."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from qcore.execute.windows import Window

P = ParamSpec("P")
R = TypeVar("R")

#: Many lists of integers were attributes in old opsets and are inputs in new ones.
Ints = Tensor | Sequence[int]


def ints(value: Ints | None) -> list[int]:
    if isinstance(value, Tensor):
        return [int(item) for item in value.reshape(-1).tolist()]
    return list(value or ())


def number(value: Tensor) -> Any:
    """A CPU scalar as a Python number, for which torch has faster loops; else, or if it is learnt, the tensor."""
    return value.item() if value.ndim == 0 and value.is_cpu and not value.requires_grad else value


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """`values` shaped to broadcast from axis 1 of `like` on."""
    return values.reshape(*values.shape, *[1] * (like.ndim - 1 - values.ndim))


def same_device(kernel: Callable[P, R]) -> Callable[P, R]:
    """Move a kernel's CPU inputs to the device of its others. Shapes, and all made from them, start on the CPU."""

    @wraps(kernel)
    def moved(*inputs: P.args, **attributes: P.kwargs) -> R:
        for other in inputs:
            if isinstance(other, Tensor) and not other.is_cpu:
                placed: Any = [item.to(other.device) if isinstance(item, Tensor) else item for item in inputs]
                return kernel(*placed, **attributes)
        return kernel(*inputs, **attributes)

    return moved


def check_known(attributes: Mapping[str, Any], known: Iterable[str]) -> None:
    if unknown := attributes.keys() - set(known):
        raise NotImplementedError(f"the attributes {unknown}")


def sliding_window(kernel: Sequence[int], attributes: Mapping[str, Any]) -> Window:
    """The window of a convolution or pool, from the attributes that its kernel does not name."""
    check_known(attributes, ("auto_pad", "dilations", "kernel_shape", "pads", "strides"))
    return Window.from_attributes(kernel, attributes)


def spatial_rank(x: Tensor) -> int:
    """The number of axes that a window slides over."""
    if not 1 <= x.ndim - 2 <= 3:
        raise NotImplementedError("torch has windows of one to three axes")
    return x.ndim - 2
