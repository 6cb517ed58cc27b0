"""What a pass may change about a layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

import qcore
from qcore import Operation, Quantizer
from qcore.graph import release

#: Scales stay large enough for a bias to take no more codes than this, of the 2³¹ that int32 has.
_BIAS_CODES = 2.0**29
#: A head that is tied to a table is large and slow to tune, and with more bits than this it adds little error.
_COARSE_HEAD_BITS = 5


class _Use(NamedTuple):
    operation: Operation
    quantizer: Quantizer
    weight: Tensor
    is_table: bool


def _equal_weights(job: qcore.Job) -> list[list[_Use]]:
    """The uses of each weight in one format. They are found by content, as exporters often store a transposed copy."""
    layouts = job.executor(quantized=False).weights
    candidates: dict[object, list[list[_Use]]] = defaultdict(list)
    for operation in job.layers():
        for layout in layouts(operation):
            if quantizer := job.config.input(operation, layout.index):
                weight = job.graph.constants[operation.inputs[layout.index]]
                groups = candidates[weight.numel(), float(weight.amax()), replace(quantizer.spec, axis=0)]
                forms = [weight, weight.t()] if weight.ndim == 2 else [weight]
                group = next((group for group in groups if any(map(group[0].weight.equal, forms))), None)
                if group is None:
                    groups.append(group := [])
                group.append(_Use(operation, quantizer, weight, layout.data is None))
                release(weight, group[0].weight)
    return [group for groups in candidates.values() for group in groups]


def _turned(use: _Use, owner: _Use) -> bool | None:
    """Whether a use takes the owner's codes transposed, or as they are. None if it cannot take them."""
    spec, own = use.quantizer.spec, owner.quantizer.spec
    if use.is_table and own.bits > _COARSE_HEAD_BITS:
        return None
    if spec == own and use.weight.equal(owner.weight):
        return False
    crosswise = use.is_table and use.weight.ndim == 2 and spec.axis % 2 != own.axis % 2
    return True if crosswise and use.weight.equal(owner.weight.t()) else None


class Ties:
    """Weights that several operations share, which a file can store once only while their codes are equal.

    Such a weight belongs to the first layer that multiplies by it. Nobody changes it unless all uses can follow.
    """

    def __init__(self, job: qcore.Job) -> None:
        #: For the quantizer of each owner, those of the other uses, and whether each lies transposed.
        self._followers: dict[Quantizer, dict[Quantizer, bool | None]] = {}
        self._sharers: dict[Operation, list[Operation]] = defaultdict(list)
        for uses in _equal_weights(job):
            owner, *others = sorted(uses, key=lambda use: use.is_table)
            followers = {use.quantizer: _turned(use, owner) for use in others}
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

    def followers(self, quantizer: Quantizer) -> list[Quantizer]:
        return list(self._followers.get(quantizer, ()))

    def assign(self, quantizer: Quantizer, chosen: Quantizer) -> None:
        """Give all the uses of a weight the grid and codes that were chosen for its owner."""
        parts = [None if part is None else part.cpu() for part in (chosen.scale, chosen.zero_point, chosen.codes)]
        for use, turned in ({quantizer: False} | self._followers.get(quantizer, {})).items():
            use.scale, use.zero_point, use.codes = (part.t() if turned and part is not None else part for part in parts)


def takes_correction(job: qcore.Job, operation: Operation, layout: qcore.WeightInput) -> bool:
    """Whether a layer has a place for a shift of each channel: a constant bias, or none yet."""
    graph = job.graph
    gives_codes = job.config.mode(graph, operation) == "integer" and operation.kind not in job.target.float_output
    if gives_codes and layout.bias is None:
        return False  # an Add between a kernel and its Q would take the layer off an NPU
    stored = "" if layout.bias is None else operation.input(layout.bias)
    has_place = layout.output_axis is not None and (not stored or stored in job.graph.constants)
    return has_place and not job.target.fixed_graph


def least_scale(job: qcore.Job, operation: Operation, layout: qcore.WeightInput) -> Tensor | None:
    """The weight scales below which a layer's bias would outgrow its integers."""
    quantizer, step = job.config.input(operation, layout.index), job.config.bias_scale(operation, layout)
    bias = None if layout.bias is None else job.graph.constant(operation, layout.bias)
    if quantizer is None or quantizer.scale is None or step is None or bias is None:
        return None
    least = quantizer.scale * (bias.abs() / (step * _BIAS_CODES))
    return least if least.ndim == quantizer.scale.ndim else least.max()
