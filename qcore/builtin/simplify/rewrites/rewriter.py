"""What a rewrite can ask about the graph, and the edits that leave no dead operation behind."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.simplify.constants import RANDOM
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.shapes import Shapes
from qcore.onnx.sizes import Sizes

#: Operators that give their input another shape and leave its elements in order.
VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
#: How many operations back a rewrite looks. The bound keeps the pass linear.
REACH = 12
_EVALUATED_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Rewriter:
    graph: Graph
    executor: Executor
    shapes: Shapes

    def source(self, value: str, *kinds: str) -> Operation | None:
        """The value's producer, if it is of one of these kinds."""
        producer = self.graph.producer(value)
        return producer if producer and producer.kind in kinds else None

    def private_source(self, value: str, *kinds: str) -> Operation | None:
        """The same, if the value has only one reader."""
        return self.source(value, *kinds) if self.graph.sole_consumer(value) else None

    def same_shape(self, one: str, other: str) -> bool:
        shape = self.shapes.shape(one)
        return shape is not None and shape == self.shapes.shape(other)

    def with_constant(self, operation: Operation) -> tuple[str, Tensor] | None:
        """The computed input and the constant one of a binary operation."""
        computed = [name for name in operation.inputs if name not in self.graph.constants]
        fixed = [self.graph.constants[name] for name in operation.inputs if name in self.graph.constants]
        return (computed[0], fixed[0]) if len(computed) == len(fixed) == 1 else None

    def fill(self, value: str) -> Any:
        """The number that all of a value's elements equal, if there is one. Its shape may be unknown."""
        for _ in range(REACH):
            if (tensor := self.graph.constants.get(value)) is not None:
                first = tensor[(0,) * tensor.ndim] if tensor.numel() else None
                return first.item() if first is not None and bool((tensor == first).all()) else None
            if source := self.source(value, "ConstantOfShape"):
                filler = source.attributes.get("value", torch.zeros(1))
                return filler.item() if isinstance(filler, Tensor) else None
            if source := self.source(value, "Expand", "Tile", "Transpose", "Slice", "Gather", *VIEWS):
                value = source.inputs[0]
            elif (source := self.source(value, "Where")) and not self.source(source.inputs[0], "Where"):
                if (choice := self._fixed_choice(source.inputs[0])) is None:
                    return None
                value = source.inputs[1 if choice else 2]
            else:
                return None
        return None

    def _fixed_choice(self, condition: str) -> bool | None:
        spread = self.source(condition, "Expand")
        tensor = self.graph.constants.get(spread.inputs[0] if spread else condition)
        return None if tensor is None or tensor.all() != tensor.any() else bool(tensor.all())

    def evaluate(self, value: str) -> Tensor | None:
        """A value of moderate size that depends only on constants, and was not folded as it would enlarge the file."""
        graph, known, pending = self.graph, dict[str, Any](), [value]
        for _ in range(8 * REACH):
            if not pending:
                return graph.constants.get(value, known.get(value))
            name = pending[-1]
            if name in known or name in graph.constants:
                pending.pop()
                continue
            source, shape = graph.producer(name), self.shapes.static(name)
            if not source or source.domain or source.bodies or source.kind in RANDOM or len(source.outputs) > 1:
                return None
            if shape is None or math.prod(shape) > _EVALUATED_ELEMENTS:
                return None
            missing = [item for item in source.inputs if item and item not in known and item not in graph.constants]
            pending += missing
            if missing:
                continue
            inputs = [graph.constants.get(item, known.get(item)) for item in source.inputs]
            try:
                # A copy, since the executor remembers a kernel for each operation, and a rewrite may change what it is.
                known[name] = self.executor.apply(replace(source), inputs)[0]
            except InputError:
                return None
        return None

    def before(self, operation: Operation, type: str, *inputs: str | Tensor, **attributes: Any) -> str:
        """Add an operation just before another, and name its output."""
        return self.graph.add(type, inputs, before=operation, **attributes).outputs[0]

    def become(self, operation: Operation, type: str, *inputs: str | Tensor, **attributes: Any) -> bool:
        old = operation.inputs
        self.graph.replace(operation, type, inputs, **attributes)
        self.release(old)
        return True

    def set_input(self, operation: Operation, index: int, value: str) -> bool:
        old = operation.input(index)
        self.graph.set_input(operation, index, value)
        self.release([old])
        return True

    def bypass(self, operation: Operation, value: str | None = None) -> bool:
        kind, old = operation.kind, operation.inputs
        self.graph.bypass(operation, value)
        self.release(old)
        return operation not in self.graph or kind != "Identity"

    def release(self, values: Iterable[str]) -> None:
        """Remove what only served these values, so that the next rewrite sees the true readers."""
        pending = list(values)
        while pending:
            source = self.graph.producer(pending.pop())
            if source and not any(map(self.graph.is_used, source.outputs)):
                pending += source.inputs
                self.graph.remove(source)


def integers(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int64)


def reshape_target(before: Sizes | None, after: Sizes) -> list[int] | None:
    """A constant for Reshape that turns one shape into the other at every size, if there is one."""
    if 0 in after:
        return None
    target = [
        size if isinstance(size, int) else 0 if before and before[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(after)
    ]
    # Beside a copied size, which may be zero, -1 has no answer.
    return target if -1 not in target or (target.count(-1) == 1 and 0 not in target) else None
