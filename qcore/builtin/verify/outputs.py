"""How close each output of a file is to the original's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from qcore.builtin.accuracy.fidelity import Fidelity
from qcore.errors import InputError
from qcore.graph.tensors import to_torch

_NOT_SCORES = re.compile("embed|hidden|pool|feat|box", re.IGNORECASE)


def _holds_scores(name: str, value: Tensor) -> bool:
    """Whether the largest value along the last axis picks a class. Only its name tells an embedding from scores."""
    shaped = value.ndim == 2 or (value.ndim > 2 and "logit" in name.casefold())
    return value.is_floating_point() and shaped and value.shape[-1] > 1 and not _NOT_SCORES.search(name)


def compare_outputs(runs: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """JSON data for each tensor output, from the original's and the file's outputs on each feed."""
    measures: dict[str, Fidelity] = {}
    votes: dict[str, tuple[int, int]] = {}
    for expected, given in runs:
        for name, reference in expected.items():
            if not isinstance(reference, Tensor):
                continue
            if name not in given:
                raise InputError(f'the quantized model gave no output "{name}"')
            found = to_torch(given[name])
            measures.setdefault(name, Fidelity()).add(reference, found)
            if reference.ndim > 2 and reference.shape[2:].numel() == 1:  # scores straight from a pooled Conv
                reference, found = reference.flatten(1), found.flatten(1)
            if _holds_scores(name, reference) and reference.numel():
                same = int((reference.argmax(-1) == found.argmax(-1)).sum()) if found.shape == reference.shape else 0
                agreed, count = votes.get(name, (0, 0))
                votes[name] = agreed + same, count + reference.shape[:-1].numel()
    outputs: list[dict[str, Any]] = []
    for name, measure in measures.items():
        figures = {"agreement": round(measure.agreement, 4)}
        if measure.is_float:
            figures = {"sqnr_db": round(measure.sqnr, 2), "worst_part_db": round(measure.worst, 2)}
        if name in votes:
            figures["top1_agreement"] = round(votes[name][0] / votes[name][1], 4)
        outputs.append({"name": name, **figures})
    return outputs
