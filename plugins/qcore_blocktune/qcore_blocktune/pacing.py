"""Learning rates from how strongly the loss feels each parameter.

Adam moves every parameter by its rate, whether the gradient is signal or noise, so over a run each one wanders by about
its rate times the root of the steps. Models differ a hundredfold in what that costs. So the rates are those at which
such a wandering, tried out on one batch, adds a set share to the loss.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

#: The share of the loss that the wandering may add, before the gradients pull it back. At 0.1 it ate all the gain
#: on EfficientNet-Lite0.
_WANDERING = 0.03
#: The first size of a trial, the factor to the next, and the most trials.
_FIRST, _FACTOR, _TRIALS = 0.003, 3.0, 5
#: No parameter goes further than this: a logarithm, or a share of a channel's size.
_FURTHEST = 0.05


def measured_reaches(tensors: Sequence[Tensor], loss_of: Callable[[], Tensor]) -> list[float]:
    """For tensors that are all zero, how far the elements of each may wander."""
    with torch.enable_grad():
        loss = loss_of()
        if not (tensors and loss.requires_grad and loss.isfinite() and loss > 0):
            return [_FIRST] * len(tensors)
        gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
    # Where the gradients are larger the steps are shorter, so that each parameter adds the same.
    finite = [gradient.nan_to_num(0, 0, 0) for gradient in gradients]
    sizes = torch.tensor([float(gradient.double().square().mean().sqrt()) for gradient in finite])
    shares = (sizes[sizes > 0].median() / sizes).nan_to_num(1, 1).clamp(max=_FACTOR).tolist()
    base, size, growth = float(loss.detach()), _FIRST / _FACTOR, 0.0
    for _ in range(_TRIALS):
        size *= _FACTOR
        growth = _loss_after(tensors, [size * share for share in shares], loss_of) / base - 1
        if not growth < 1 / 2:  # well clear of the change that any new rounding brings
            break
    reach = size * math.sqrt(_WANDERING / max(growth, _WANDERING)) if math.isfinite(growth) else 0.0
    return [min(reach * share, _FURTHEST) for share in shares]


@torch.no_grad()
def _loss_after(tensors: Sequence[Tensor], sizes: Sequence[float], loss_of: Callable[[], Tensor]) -> float:
    """The loss with each element moved by its size, in a random direction."""
    generator = torch.Generator().manual_seed(0)
    for tensor, size in zip(tensors, sizes, strict=True):
        tensor.copy_(torch.randint(2, tensor.shape, generator=generator) * 2 * size - size)
    loss = float(loss_of())
    for tensor in tensors:
        tensor.zero_()
    return loss
