"""Finding spaces: values that can all be rotated along their last axis, with the constants that take the rotation."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from qcore import Job, Layer, Operation
from qcore.onnx import Shapes
from qcore_equalize.labels import PINNED, UnionFind
from qcore_equalize.layers import WIDE_FLOATS

#: They keep the order of the elements, so runs along the last axis stay whole.
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand")
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")


class Axis(NamedTuple):
    """The axis of a constant input that runs along a space."""

    operation: Operation
    position: int
    axis: int


@dataclass
class Space:
    """A residual stream, or the values of an attention."""

    #: The longest runs that no operation splits: the stream's width, or a head's.
    size: int = 0
    writers: list[Axis] = field(default_factory=list)
    readers: list[Axis] = field(default_factory=list)
    #: The gains of its norms, which must move into the readers first.
    gains: list[Axis] = field(default_factory=list)


def find_spaces(job: Job) -> list[Space]:
    tracer = _Tracer(job)
    for operation in job.graph.operations:
        tracer.visit(operation)
    return [space for space in tracer.spaces() if space.size > 1 and space.writers and space.readers]


class _Tracer:
    """Each rule ties the values that an operation needs rotated alike, and returns those that it can take rotated."""

    def __init__(self, job: Job) -> None:
        self.graph, self.excluded, self.shapes = job.graph, job.excluded(), Shapes(job.graph)
        self.ties = UnionFind()
        self.labels: dict[str, torch.Tensor] = defaultdict(lambda: self.ties.fresh(1))
        #: Each value's own part of its space. That has a size only where its runs are shorter than its last axis.
        self.found: dict[str, Space] = defaultdict(Space)

    def visit(self, operation: Operation) -> None:
        free = [] if operation in self.excluded else self._rule(operation)
        for name in (*operation.reads, *operation.outputs):
            if name and (name not in free or name in self.graph.constants):
                self.ties.pin(self.labels[name])

    def spaces(self) -> list[Space]:
        for name in (*self.graph.inputs, *self.graph.outputs):
            self.ties.pin(self.labels[name])
        spaces: dict[int, Space] = defaultdict(Space)
        for name, label in self.labels.items():
            if (root := int(self.ties.find(label))) != PINNED:
                space, part = spaces[root], self.found[name]
                space.size = math.gcd(space.size, self._width(name) or 1, part.size)
                space.writers += part.writers
                space.readers += part.readers
                space.gains += part.gains
        return list(spaces.values())

    def _rule(self, operation: Operation) -> list[str]:
        kind, inputs, attributes = operation.kind, operation.inputs, operation.attributes
        if kind == "Shape" or self._is_mean_square(operation):
            return [inputs[0]]
        if layer := self._dense_layer(operation):
            return self._linear(layer)
        if kind == "Gather" and self._constant(operation, 0, rank=2) and attributes.get("axis", 0) == 0:
            self.found[operation.outputs[0]].writers.append(Axis(operation, 0, 1))
            return [operation.outputs[0]]
        if kind in _RESHAPES or (kind == "Transpose" and _keeps_last_axis(attributes.get("perm", ()))):
            return self._carry(operation, inputs[0])
        if kind == "MatMul" and inputs[0] != inputs[1] and (self.shapes.rank(inputs[1]) or 0) > 1:
            return self._carry(operation, inputs[1])  # attention's weights mix the rows of its values
        if kind == "Attention":
            return self._attention(operation)
        if kind == "Add":
            return self._add(operation)
        if kind in _RMS_NORMS and attributes.get("axis", -1) == -1:
            return self._gain(operation, 1)
        return self._product(operation) if kind in ("Mul", "Div") else []

    def _width(self, name: str) -> int | None:
        """The size of a value's last axis, which is 1 for a scalar."""
        shape = self.shapes.shape(name)
        last = None if shape is None else (1, *shape)[-1]
        return last if isinstance(last, int) else None

    def _constant(self, operation: Operation, index: int, *, rank: int) -> bool:
        constant = self.graph.constant(operation, index)
        usable = constant is not None and constant.ndim == rank and constant.dtype in WIDE_FLOATS
        return usable and operation not in self.excluded

    def _carry(self, operation: Operation, *names: str) -> list[str]:
        for name in names:
            self.ties.tie(self.labels[name], self.labels[operation.outputs[0]])
        return [*names, operation.outputs[0]]

    def _is_mean_square(self, operation: Operation) -> bool:
        """Whether it starts a mean of squares over the last axis, which no rotation changes."""
        if operation.kind == "Pow":
            power = self.graph.constant(operation, 1)
            squares = power is not None and power.flatten().tolist() == [2]
        else:
            squares = operation.kind == "Mul" and operation.inputs[0] == operation.inputs[1]
        mean = self.graph.sole_consumer(operation.outputs[0], "ReduceMean", "ReduceSum") if squares else None
        if mean is None:
            return False
        given = self.graph.constant(mean, 1)
        axes = list(mean.attributes.get("axes", ()) if given is None else given.tolist())
        return axes in ([-1], [(self.shapes.rank(operation.inputs[0]) or 0) - 1])

    def _dense_layer(self, operation: Operation) -> Layer | None:
        layer = Layer.of(self.graph, operation)
        return layer if layer and layer.is_dense and self._constant(operation, 1, rank=2) else None

    def _linear(self, layer: Layer) -> list[str]:
        operation, data, output = layer.operation, layer.input, layer.operation.outputs[0]
        self.found[data].readers.append(Axis(operation, 1, layer.feature_axis))
        self.found[output].writers.append(Axis(operation, 1, layer.channel_axis))
        if not operation.input(2):
            return [data, output]
        self.found[output].writers.append(Axis(operation, 2, 0))
        is_vector = self._constant(operation, 2, rank=1) and self._width(operation.inputs[2]) == self._width(output)
        return [data, output] if is_vector else [data]

    def _attention(self, operation: Operation) -> list[str]:
        values = operation.inputs[2]
        if values in operation.inputs[:2] or any(operation.inputs[4:]) or any(operation.outputs[1:]):
            return []
        if self.shapes.rank(values) != 4:
            self.found[values].size = (self._width(values) or 0) // operation.attributes.get("kv_num_heads", 1)
        return self._carry(operation, values)

    def _add(self, operation: Operation) -> list[str]:
        if self._width(operation.inputs[0]) != self._width(operation.inputs[1]):
            return []
        for index in (0, 1):
            if self._constant(operation, index, rank=1):
                self.found[operation.outputs[0]].writers.append(Axis(operation, index, 0))
                return self._carry(operation, operation.inputs[1 - index])
        return self._carry(operation, *operation.inputs)

    def _product(self, operation: Operation) -> list[str]:
        factors = (1,) if operation.kind == "Div" else (0, 1)
        for index in factors:
            if self._width(operation.inputs[index]) == 1:  # one factor for a whole row
                return self._carry(operation, operation.inputs[1 - index])
            if operation.kind == "Mul" and self._constant(operation, index, rank=1):
                return self._gain(operation, index)
        return []

    def _gain(self, operation: Operation, index: int) -> list[str]:
        output = operation.outputs[0]
        readers = (reader for reader in self.graph.consumers(output) if reader.kind != "Shape")
        if not self._constant(operation, index, rank=1) or not all(map(self._dense_layer, readers)):
            return []
        self.found[output].gains.append(Axis(operation, index, 0))
        return self._carry(operation, operation.inputs[1 - index])


def _keeps_last_axis(order: list[int]) -> bool:
    return bool(order) and order[-1] == len(order) - 1
