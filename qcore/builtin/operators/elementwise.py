"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from qcore.builtin.operators.operands import number, same_device
from qcore.graph.tensors import TORCH_TYPES

_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64)


def _computable(x: Tensor) -> Tensor:
    """torch stores unsigned integers wider than a byte, but has almost no arithmetic for them."""
    if x.dtype not in _STORAGE_ONLY:
        return x
    wide = x.long()
    if x.dtype == torch.uint64 and (wide < 0).any():
        raise NotImplementedError("an integer past 63 bits")
    return wide


def unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """torch's built-ins have no signature to match attributes against, and turn some integers into floats."""

    def kernel(x: Tensor) -> Tensor:
        return function(_computable(x)).to(x.dtype)

    return kernel


def _arithmetic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Folds any number of inputs into the type of the first."""

    @same_device
    def kernel(*inputs: Tensor) -> Tensor:
        return reduce(function, map(_computable, inputs)).to(inputs[0].dtype)

    return kernel


def _comparison(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    @same_device
    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return function(_computable(a), _computable(b))

    return kernel


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.is_floating_point():
        return base.pow(number(exponent))
    return base.double().pow(exponent) if exponent.is_floating_point() else base.pow(exponent)


abs_ = unary(torch.abs)
acos = unary(torch.acos)
acosh = unary(torch.acosh)
asin = unary(torch.asin)
asinh = unary(torch.asinh)
atan = unary(torch.atan)
atanh = unary(torch.atanh)
bitwise_not = unary(torch.bitwise_not)
ceil = unary(torch.ceil)
cos = unary(torch.cos)
cosh = unary(torch.cosh)
erf = unary(torch.erf)
exp = unary(torch.exp)
floor = unary(torch.floor)
log = unary(torch.log)
neg = unary(torch.neg)
not_ = unary(torch.logical_not)
reciprocal = unary(torch.reciprocal)
round_ = unary(torch.round)
sign = unary(torch.sign)
sin = unary(torch.sin)
sinh = unary(torch.sinh)
sqrt = unary(torch.sqrt)
tan = unary(torch.tan)

add = _arithmetic(torch.add)
sub = _arithmetic(torch.sub)
mul = _arithmetic(torch.mul)
div = _arithmetic(_divide)
pow_ = _arithmetic(_power)
max_ = _arithmetic(torch.maximum)
min_ = _arithmetic(torch.minimum)
and_ = _arithmetic(torch.bitwise_and)
or_ = _arithmetic(torch.bitwise_or)
xor = _arithmetic(torch.bitwise_xor)

equal = _comparison(torch.eq)
greater = _comparison(torch.gt)
greater_or_equal = _comparison(torch.ge)
less = _comparison(torch.lt)
less_or_equal = _comparison(torch.le)


def mean(*inputs: Tensor) -> Tensor:
    return add(*inputs) / len(inputs)


@same_device
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return (torch.fmod if fmod else torch.remainder)(_computable(a), _computable(b)).to(a.dtype)


def is_nan(x: Tensor) -> Tensor:
    return x.isnan()


def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@same_device
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, TORCH_TYPES.get(to))


def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, like.dtype if isinstance(like, Tensor) else None)


def _convert(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or (dtype.is_floating_point and dtype.itemsize == 1):
        raise NotImplementedError("a type that torch lacks, or an 8-bit float, which it saturates differently")
    return x.to(dtype)
