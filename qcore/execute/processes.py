"""The processes that share one job's samples."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from qcore.errors import InputError, first_line

T = TypeVar("T")
S = TypeVar("S", bound=Sequence[Any])


def _leave() -> None:
    """Left running, gloo's threads may abort the process as it ends, and so hide its exit status."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


class ProcessGroup:
    """Every process runs the same passes on the same model and can read all the samples, so a pass need not know of it.

    One that wants to split its work takes `share` of the samples and then merges. All processes must make the same
    calls in the same order. In a group of one, which `ProcessGroup()` is, each call changes nothing.

    The processes talk through gloo. They merge their ranges, Hessians and gradients, so a training step sees one batch
    from each. Each repeats small passes such as bias correction, and only the first writes files.
    """

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    @classmethod
    def join(cls) -> ProcessGroup:
        """All the processes of torch.distributed, which is set up from torchrun's variables if it is not yet."""
        if not distributed.is_available():
            raise InputError("this build of torch has no torch.distributed")
        try:
            if distributed.is_initialized():  # perhaps for GPUs alone, where gloo takes tensors of any device
                return cls(distributed.get_rank(), distributed.get_world_size(), distributed.new_group(backend="gloo"))
            distributed.init_process_group("gloo")
            atexit.register(_leave)
        except ValueError as error:
            raise InputError(f"a distributed run must be started by torchrun: {first_line(error)}") from error
        # Without a reference to the default group, which would keep its threads running past `_leave`.
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files and shows progress."""
        return self.rank == 0

    def share(self, items: S) -> S:
        """This process's part of a sequence. It may be empty."""
        return items if self.size == 1 else cast(S, items[self.rank :: self.size])

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. Keep its tensors on the CPU."""
        values = [value] * self.size
        self._call(distributed.all_gather_object, values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value, for whatever rests on a clock, a file or the last bit of a sum."""
        values = [value if self.leads else None]
        self._call(distributed.broadcast_object_list, values, 0)
        return cast(T, values[0])

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Replace the content of each tensor with its sum over all processes."""
        for tensor in tensors if self.size > 1 else ():
            with torch.no_grad():
                total = tensor.cpu().contiguous()
                self._call(distributed.all_reduce, total)
                tensor.copy_(total)

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            if self.size > 1:
                collective(*arguments, group=self._group)
        except RuntimeError as error:
            raise ConnectionAbortedError(f"process {self.rank} stops, as another of the {self.size} has") from error
