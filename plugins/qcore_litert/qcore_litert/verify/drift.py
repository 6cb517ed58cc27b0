"""Where a file loses the float model, for files whose tensors have the model's names, as qcore's do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
import torch

import qcore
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
        if (ratio := _sqnr(expected[name].double().numpy(), file.decode(index, values[index]))) is not None
    }
    suspects, first = {int(index) for index in file.main.outputs if index in ratios}, None
    for operator in reversed(file.operators):
        for index in suspects.intersection(map(int, operator.outputs)):
            if ratios.get(index, -math.inf) < _LOST_DB:
                suspects.update(map(int, operator.inputs))
                first = (index, ratios[index]) if index in ratios else first
    return first


def _sqnr(expected: Array, found: Array) -> float | None:
    """In the order of axes that fits best; None if none does, or there is no signal."""
    expected, found, signal = expected.squeeze(), found.squeeze(), float(np.square(expected).sum())
    if not 0 < signal < math.inf:
        return None
    layouts = (found.transpose(order) for order in itertools.permutations(range(found.ndim)))
    noises = [float(np.square(expected - other).sum()) for other in layouts if other.shape == expected.shape]
    if not noises:
        return None
    return 10 * math.log10(signal / max(min(noises), 1e-30)) if math.isfinite(min(noises)) else -math.inf
