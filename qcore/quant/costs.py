"""Estimated running times, from shapes alone, so that no choice depends on the machine that makes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qcore.graph.operation import Operation, ValueInfo
from qcore.plugin.entries import WeightInput
from qcore.quant.config import Mode
from qcore.quant.spec import QuantSpec


@dataclass(frozen=True)
class Work:
    """What an operation does for one sample."""

    kind: str
    #: Elements read and written.
    inputs: float
    outputs: float
    #: A layer's output channels, the products summed for each output, and all its weights.
    channels: int = 0
    depth: int = 0
    weights: int = 0
    groups: int = 1
    #: The positions of a convolution's kernel.
    taps: int = 1

    @property
    def products(self) -> float:
        return self.outputs * self.depth

    @property
    def is_depthwise(self) -> bool:
        return self.kind == "Conv" and self.groups == self.channels > 1

    def padding(self, lanes: int) -> float:
        """How much work is done for each that is needed, when a layer's channels are filled up to whole vectors."""
        width = self.channels if self.is_depthwise else self.channels // self.groups
        return math.ceil(width / lanes) * lanes / width


def measure_work(operation: Operation, layouts: list[WeightInput], value_info: Mapping[str, ValueInfo]) -> Work:
    """An operation that no sample reached counts as one row of a layer, or as nothing."""
    inputs, outputs = (
        sum(value_info[name].elements for name in names if name in value_info and not value_info[name].constant)
        for names in (operation.inputs, operation.outputs)
    )
    if not layouts or layouts[0].data is None:
        return Work(operation.kind, inputs, outputs)
    shapes = [value_info[operation.inputs[layout.index]].shape for layout in layouts]
    channels, weights = shapes[0][layouts[0].axis] * layouts[0].channel_groups, sum(map(math.prod, shapes))
    depth = weights // channels
    if len(layouts) > 1 and (data := value_info.get(operation.inputs[0])):  # a recurrent layer's gates are its outputs
        outputs = data.elements / max(data.shape[-1], 1) * channels
    groups, taps = operation.attributes.get("group", 1), math.prod(shapes[0][2:]) if "Conv" in operation.kind else 1
    return Work(operation.kind, inputs or depth, outputs or channels, channels, depth, weights, groups, taps)


@dataclass(frozen=True)
class Costs:
    """Times in units of one float multiply-add. A backend refines them for its kernels."""

    #: One integer multiply-add.
    integer_product: float = 0.5
    #: Reading or writing one element outside a layer's kernel.
    element: float = 5.0

    def time(self, work: Work, mode: Mode) -> float:
        if mode in ("float", "weight-only"):
            return work.products + (work.inputs + work.outputs) * self.element
        ranging = 2 * self.conversion(work.inputs) if mode == "dynamic" else 0
        return work.products * self.integer_product + (work.inputs + work.outputs) * self.element / 2 + ranging

    def weight_time(self, spec: QuantSpec | None) -> float:
        """For a runtime whose speed follows the weights' format: the time of a product, in any unit. None is float."""
        return 0.0

    def wide_time(self, work: Work) -> float:
        """With 16-bit activations. A runtime without such kernels converts them, and computes in float."""
        return self.time(work, "float") + self.conversion(work.inputs) + self.conversion(work.outputs)

    def row_time(self, work: Work) -> float:
        """With a dynamic range for each row. A runtime without such a kernel scales the rows before and after."""
        return self.time(work, "dynamic") + 2 * self.conversion(work.inputs) + self.conversion(work.outputs)

    def conversion(self, elements: float) -> float:
        """Quantizing or dequantizing a value."""
        return 2 * elements * self.element
