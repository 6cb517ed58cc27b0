"""How each value of a graph is spelt in `forward`: as a tensor, or, where it is sizes, as Python's own integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from qcore import Graph, Operation
from qcore.onnx import Shapes
from qcore_fxfront.source.statements import Statements
from qcore_fxfront.source.words import literal

_ARITHMETIC = {"Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Div": "int({} / {})", "Mod": "{} % {}"}


class Values:
    def __init__(self, graph: Graph, statements: Statements, stored: Callable[[str], str | None]) -> None:
        """`stored` spells a constant that the module holds, and gives None for one that is written out."""
        self.graph, self.shapes, self._statements, self._stored = graph, Shapes(graph), statements, stored
        self.tensors: dict[str, str] = {}
        self._sizes: dict[str, list[str]] = {}

    def data(self, name: str) -> Any:
        """The contents of a constant that is written out, or None."""
        return self.graph.constants[name].tolist() if name in self.graph.constants and not self._stored(name) else None

    def sizes(self, name: str) -> list[str] | None:
        if name in self._sizes:
            return self._sizes[name]
        data = self.data(name)
        if data is None or self.graph.constants[name].dtype != torch.int64:
            return None
        return [literal(item) for item in (data if isinstance(data, list) else [data])]

    def tensor(self, name: str) -> str:
        if not name:
            return "None"
        if name in self._sizes:
            items = ", ".join(self._sizes[name])
            return f"torch.tensor({f'[{items}]' if self.shapes.rank(name) else items}, device=device)"
        if name not in self.graph.constants:
            return self.tensors[name]
        return self._stored(name) or f"{literal(self.graph.constants[name])[:-1]}, device=device)"

    def number(self, name: str) -> str | None:
        """A scalar as a Python number, if it is one here."""
        if self.shapes.rank(name) != 0:
            return None
        if name in self._sizes:
            return self._sizes[name][0]
        if (data := self.data(name)) is None or isinstance(data, bool):
            return None
        if self.graph.constants[name].dtype == torch.float32:  # the fewest digits that give the same float32
            shortest = float(str(self.graph.constants[name].numpy()))
            data = shortest if abs(shortest) < torch.finfo().max else data
        return literal(data)

    def operand(self, name: str) -> str:
        return self.number(name) or self.tensor(name)

    def follow_sizes(self, operation: Operation) -> bool:
        """Write an operation in integers, if it only reads or computes sizes."""
        if (sizes := self._computed(operation)) is not None:
            self._sizes[operation.outputs[0]] = sizes
        return sizes is not None

    def _computed(self, operation: Operation) -> list[str] | None:
        kind, attributes, let = operation.kind, operation.attributes, self._statements.let
        if kind == "Shape" and (rank := self.shapes.rank(operation.inputs[0])) is not None:
            axes = range(rank)[attributes.get("start") : attributes.get("end")]
            return [let("size", f"{self.tensor(operation.inputs[0])}.shape[{axis}]") for axis in axes]
        parts = [sizes for name in operation.inputs if (sizes := self.sizes(name)) is not None]
        if not parts or len(parts) < len(operation.inputs) or self.shapes.rank(operation.outputs[0]) not in (0, 1):
            return None
        if kind == "Concat":
            return [item for part in parts for item in part]
        if kind in ("Squeeze", "Unsqueeze", "Reshape", "Identity"):
            return parts[0]
        if kind in _ARITHMETIC and len(parts[0]) == len(parts[1]) and not attributes.get("fmod"):
            return [let("size", _ARITHMETIC[kind].format(*pair)) for pair in zip(*parts, strict=True)]
        return None
