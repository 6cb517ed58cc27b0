"""Where a file loses the float model, for files whose tensors have the model's names, as qcore's do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import torch

import qcore
from qcore.accuracy import compare_layer
from qcore_litert.lowering.interface import INNER
from qcore_litert.verify.reading import Array, LiteFile

#: Rounding alone leaves a value far above this.
_LOST_DB = 10.0


def first_lost(
    file: LiteFile, executor: qcore.Executor, feed: Mapping[str, torch.Tensor], values: Mapping[int, Array]
) -> tuple[int, float] | None:
    """The earliest tensor that is lost, with all between it and an output, and its SQNR.

    A pass that rescales channels changes a value too, but the next layer undoes that, and so it is not named.
    """
    graph = executor.graph
    names = {index: file.name(index).removesuffix(INNER) for index in values}
    names = {index: name for index, name in names.items() if (op := graph.producer(name)) and graph.owner(op) is graph}
    with torch.no_grad():
        expected = executor.run(feed, set(names.values()))
    ratios = {
        index: ratio
        for index, name in names.items()
        if (ratio := _sqnr(expected[name], torch.tensor(file.decode(index, values[index])))) is not None
    }
    suspects, first = {int(index) for index in file.main.outputs if index in ratios}, None
    for operator in reversed(file.operators):
        for index in suspects.intersection(map(int, operator.outputs)):
            if ratios.get(index, -math.inf) < _LOST_DB:
                suspects.update(map(int, operator.inputs))
                first = (index, ratios[index]) if index in ratios else first
    return first


def _sqnr(expected: torch.Tensor, found: torch.Tensor) -> float | None:
    """In the order of axes that fits best; None if none does, or there is no signal."""
    expected, found = expected.squeeze(), found.squeeze()
    layouts = (found.permute(order) for order in itertools.permutations(range(found.ndim)))
    fitting = [layout for layout in layouts if layout.shape == expected.shape]
    if not (fitting and expected.any() and expected.isfinite().all()):
        return None
    return compare_layer(expected, *fitting).decibels
