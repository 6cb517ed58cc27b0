"""Weights that several layers share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from qcore import Layer, Operation, Quantizer
from qcore.graph import release

#: A head that is tied to a table is large and slow to tune, and with more bits than this it adds little error.
COARSE_HEAD_BITS = 5


class _Use(NamedTuple):
    operation: Operation
    quantizer: Quantizer
    weight: Tensor
    is_table: bool


def _equal_weights(layers: Iterable[Layer]) -> list[list[_Use]]:
    """The uses of each weight in one format. They are found by content, as exporters often store a transposed copy."""
    candidates: dict[object, list[list[_Use]]] = defaultdict(list)
    for layer in layers:
        if quantizer := layer.quantizer:
            weight = layer.weight
            groups = candidates[weight.numel(), float(weight.aminmax()[1]), replace(quantizer.spec, axis=0)]
            forms = [weight, weight.t()] if weight.ndim == 2 else [weight]
            group = next((group for group in groups if any(map(group[0].weight.equal, forms))), None)
            if group is None:
                group = []
                groups.append(group)
            group.append(_Use(layer.operation, quantizer, weight, is_table=not layer.input))
            release(weight, group[0].weight)
    return [group for groups in candidates.values() for group in groups]


def _is_transposed(use: _Use, owner: _Use) -> bool | None:
    """Whether a use takes the owner's codes transposed, or as they are. None if it cannot take them."""
    spec, own = use.quantizer.spec, owner.quantizer.spec
    if use.is_table and own.bits > COARSE_HEAD_BITS:
        return None
    if spec == own and use.weight.equal(owner.weight):
        return False
    crosswise = use.is_table and use.weight.ndim == 2 and spec.axis % 2 != own.axis % 2
    return True if crosswise and use.weight.equal(owner.weight.t()) else None


class Ties:
    """Weights that several operations share, which a file can store once only while their codes are equal.

    Such a weight belongs to the first layer that multiplies by it. Nobody changes it unless all uses can follow.
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        #: For the quantizer of each owner, those of the other uses, and whether each lies transposed.
        self._followers: dict[Quantizer, dict[Quantizer, bool | None]] = {}
        self._sharers: dict[Operation, list[Operation]] = defaultdict(list)
        for uses in _equal_weights(layers):
            owner, *others = sorted(uses, key=lambda use: use.is_table)
            followers = {use.quantizer: _is_transposed(use, owner) for use in others}
            if not owner.is_table and None not in followers.values():
                self._followers[owner.quantizer] = followers
                self._sharers[owner.operation] += [use.operation for use in others]
            release(*(use.weight for use in uses))

    def reach(self, operations: Sequence[Operation]) -> list[Operation]:
        """Some operations, and those that change when their weights do."""
        return [*operations, *(sharer for operation in operations for sharer in self._sharers.get(operation, ()))]

    def may_change(self, quantizer: Quantizer) -> bool:
        """Whether this use of a weight may choose its codes."""
        return quantizer in self._followers

    def is_tied(self, quantizer: Quantizer) -> bool:
        """Whether other uses take the codes that are chosen for this one."""
        return bool(self._followers.get(quantizer))

    def assign(self, quantizer: Quantizer, chosen: Quantizer) -> None:
        """Give all the uses of a weight the grid and codes that were chosen for its owner."""
        parts = [None if part is None else part.cpu() for part in (chosen.scale, chosen.zero_point, chosen.codes)]
        for use, transposed in ({quantizer: False} | self._followers.get(quantizer, {})).items():
            own = [part.t() if transposed and part is not None else part for part in parts]
            use.scale, use.zero_point, use.codes = own
