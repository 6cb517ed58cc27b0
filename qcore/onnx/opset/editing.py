"""The edits that opset adapters are made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.shapes import Shapes


class NotConvertible(Exception):
    """An operation has no form at the other opset. The message says why."""


class Editor:
    """The graph under conversion. Shapes come from the original, since the copy is between two opsets."""

    def __init__(self, graph: Graph, original: Graph) -> None:
        self.graph = graph
        self.shapes = Shapes(original)

    def dtype(self, operation: Operation) -> torch.dtype:
        """The type of the first input. After a custom operator it may be unknown, and float32 is the likely one."""
        return self.shapes.dtype(operation.inputs[0]) or torch.float32

    def before(self, operation: Operation, type: str, *inputs: str | Tensor, **attributes: Any) -> str:
        """Add an operation just before another, and name its output."""
        name = f"{operation.name}_{type}"
        return self.graph.add(type, inputs, name=name, before=operation, **attributes).outputs[0]

    def after(self, operation: Operation, type: str, *inputs: str | Tensor, **attributes: Any) -> None:
        """Pass an operation's first output through a new one, which takes over that output's name."""
        result, *others = operation.outputs
        inner = self.graph.unique_name(f"{result}_inner")
        self.graph.rewire(operation, outputs=[inner, *others])
        self.graph.add(type, [inner, *inputs], [result], name=f"{operation.name}_{type}", after=operation, **attributes)

    def become(self, operation: Operation, type: str, *inputs: str | Tensor, **attributes: Any) -> None:
        self.graph.replace(operation, type, inputs, **attributes)

    def to_input(self, operation: Operation, name: str, index: int, dtype: torch.dtype = torch.int64) -> None:
        """Turn an attribute, if it is there, into a constant input."""
        if name in operation.attributes:
            exact = torch.float64 if dtype.is_floating_point else None
            tensor = torch.tensor(operation.attributes.pop(name), dtype=exact)
            self.graph.set_constant(operation, index, tensor.to(dtype))

    def take(self, operation: Operation, index: int) -> Tensor | None:
        """Remove an input, if it is there, and return its value, which must be constant."""
        name, tensor = operation.input(index), self.graph.constant(operation, index)
        if name and tensor is None:
            raise NotConvertible(f'its input "{name}" would have to be a constant')
        inputs = ["" if position == index else item for position, item in enumerate(operation.inputs)]
        while inputs and not inputs[-1]:
            inputs.pop()
        self.graph.rewire(operation, inputs)
        return tensor

    def to_attribute(self, operation: Operation, name: str, index: int, *, scalar: bool = False) -> None:
        """The reverse of `to_input`."""
        if (tensor := self.take(operation, index)) is not None and tensor.numel():
            operation.attributes[name] = tensor.item() if scalar else tensor.reshape(-1).tolist()


Adapter = Callable[[Editor, Operation], None]

#: The reductions whose axes became an input at opset 18. ReduceSum's did at 13.
REDUCTIONS = tuple(
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
