"""Keeping the torch modes of whoever calls qcore out of its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

#: Below `torch.backends`, what may compute float32 in TF32 or bfloat16 since torch 2.9.
_KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32, with no autocast or TF32, and outside inference mode. It is also a decorator."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # passes need gradients
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        changes = []
        for read, write, exact in _switches():
            with suppress(RuntimeError):  # torch does not answer an older switch once a newer one contradicts it
                changes.append((write, exact, read()))
        for write, _, earlier in reversed(changes):  # so the older ones, which also set the newer, are restored first
            stack.callback(write, earlier)
        for write, exact, _ in changes:
            write(exact)
        yield


@contextmanager
def quick_products() -> Iterator[None]:
    """Let matrix products round their factors to bfloat16, where the hardware gains by it.

    That noise is 50 dB down, far below a 4-bit weight's. On AMD's CPUs it also picks kernels that are twice as fast.
    """
    with full_precision():  # it restores every switch
        torch.set_float32_matmul_precision("medium")
        yield


def _switches() -> Iterator[tuple[Callable[[], Any], Callable[[Any], None], Any]]:
    """How to read and write each of torch's switches, and its value for exact float32."""
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    attributes: list[tuple[Any, str, Any]] = [(torch.backends.cudnn, "allow_tf32", False)]
    if hasattr(torch.backends, "fp32_precision"):
        attributes += [(attrgetter(name)(torch.backends), "fp32_precision", "ieee") for name in _KERNELS]
    for owner, name, exact in attributes:
        yield partial(getattr, owner, name), partial(setattr, owner, name), exact
