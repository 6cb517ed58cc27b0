"""The parts of a graph: value types, operations, and the bodies that hold them in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class ValueType:
    """The declared type of an input or output. A dimension is a size, a symbol, or None when unknown."""

    dtype: torch.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    #: The serialized ONNX type of what torch cannot hold: strings, sequences, maps, optionals.
    opaque: bytes | None = field(default=None, repr=False)

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{str(self.dtype or 'value').removeprefix('torch.')}[{dims}]"


@dataclass(frozen=True)
class ValueInfo:
    """A value as it was seen on a sample."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The number of elements for each sample.
    elements: float
    constant: bool = False
    #: The largest size of an element. It is taken only around Add, where it tells a mask from data.
    peak: float = 0.0


@dataclass(eq=False)
class Operation:
    """One ONNX node. An omitted input or output is "". Rewire it through its `Graph`, which keeps the indexes."""

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""

    @property
    def kind(self) -> str:
        """The type, after its domain where that is not ONNX's own: safe to compare with "Conv"."""
        return f"{self.domain}.{self.type}" if self.domain else self.type

    @property
    def bodies(self) -> list[Body]:
        """Its branches or its loop."""
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        """Every value needed to run this: its inputs, and the outer values that its bodies read."""
        names = [name for name in self.inputs if name]
        for body in self.bodies:
            inner = body.operations
            local = {*body.inputs, *(name for operation in inner for name in operation.outputs)}
            used = [*(name for operation in inner for name in operation.reads), *body.outputs]
            names += [name for name in used if name not in local]
        return list(dict.fromkeys(names))

    def input(self, index: int) -> str:
        """The name of an input, or "" if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def __repr__(self) -> str:
        return f"{', '.join(self.outputs)} = {self.kind}({', '.join(self.inputs)})  # {self.name}"


class Body:
    """Operations in running order, with inputs and outputs: the main graph, or a branch or loop inside it."""

    def __init__(self, inputs: dict[str, ValueType], outputs: dict[str, ValueType], name: str = "body") -> None:
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        # A ring with None at its seam, so that an edit costs the same anywhere in a graph of any length.
        self._next: dict[Operation | None, Operation | None] = {None: None}
        self._previous: dict[Operation | None, Operation | None] = {None: None}

    @property
    def operations(self) -> list[Operation]:
        """The operations at this level, as a new list: the graph may be edited while looping over it."""
        found = []
        operation = self._next[None]
        while operation is not None:
            found.append(operation)
            operation = self._next[operation]
        return found

    def walk(self) -> list[Operation]:
        """The operations at this level and in all bodies below it, in order."""
        return list(self._walk())

    def _walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for body in operation.bodies:
                yield from body._walk()

    def _link(self, operation: Operation, after: Operation | None) -> None:
        following = self._next[after]
        self._next[after] = self._previous[following] = operation
        self._previous[operation], self._next[operation] = after, following

    def _unlink(self, operation: Operation) -> None:
        before, following = self._previous.pop(operation), self._next.pop(operation)
        self._next[before], self._previous[following] = following, before
