"""The type, shape and size of every value, as seen on a few samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation, ValueInfo

#: The size of an axis that nothing fixes. Strides of up to 128 divide it.
_ANY_SIZE = 128


def made_up_feed(graph: Graph) -> dict[str, Tensor]:
    """One sample of seeded noise. Placement asks only for the types and shapes of values, so any numbers will do."""
    generator, feed = torch.Generator().manual_seed(0), {}
    for name, kind in graph.inputs.items():
        dims = graph.annotations.fixed_shapes.get(name, kind.shape)
        if kind.dtype is None or dims is None:
            raise InputError(f'no sample can be made up for "{name}", which is {kind}; give one with --data')
        shape = [size if isinstance(size, int) else _ANY_SIZE if axis else 1 for axis, size in enumerate(dims)]
        values = torch.rand(shape, generator=generator) if kind.dtype.is_floating_point else torch.ones(shape)
        feed[name] = values.to(kind.dtype)
    return feed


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
