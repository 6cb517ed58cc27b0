"""The type, shape and size of every value, as seen on a few samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.execute.executor import Executor
from qcore.graph.operation import Operation, ValueInfo


def probe(executor: Executor, batches: Iterable[tuple[Mapping[str, Any], int]]) -> dict[str, ValueInfo]:
    """Run feeds, each given with its number of samples. A value in a branch that none takes is left out."""
    constants = executor.graph.constants
    value_info = {
        name: ValueInfo(tensor.dtype, tuple(tensor.shape), tensor.numel(), True) for name, tensor in constants.items()
    }
    for feed, size in batches:

        def watch(operation: Operation, inputs: list[Any], outputs: list[Any], size: int = size) -> None:
            for name, value in zip((*operation.inputs, *operation.outputs), (*inputs, *outputs), strict=False):
                if isinstance(value, Tensor):
                    peak = value_info[name].peak if name in value_info else 0.0
                    if operation.kind == "Add" and value.is_floating_point() and value.numel():
                        peak = max(peak, float(value.abs().amax().nan_to_num(math.inf, math.inf)))
                    elements = value.numel() / (1 if name in constants else size)
                    value_info[name] = ValueInfo(value.dtype, tuple(value.shape), elements, name in constants, peak)

        with torch.no_grad():
            executor.run(feed, watch=watch)
    return value_info
