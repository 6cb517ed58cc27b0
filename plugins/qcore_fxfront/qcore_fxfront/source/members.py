"""The layers and tensors that the generated module holds, and which constant of the graph each one is."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import NamedTuple

from torch import Tensor

from qcore import Graph
from qcore_fxfront.notes import Notes
from qcore_fxfront.source.attributes import Attribute
from qcore_fxfront.source.layers import Submodule
from qcore_fxfront.source.words import literal

#: A vector up to this length that is not learned is written out where it is used.
_SHORT = 16


class Binding(NamedTuple):
    """Where in the module a constant of the graph lives."""

    key: str
    transposed: bool


class Members:
    def __init__(self, graph: Graph, reserved: Collection[str]) -> None:
        self.graph, self.root = graph, Attribute(reserved=reserved)
        self.bindings: dict[str, Binding] = {}
        #: By key: the module's tensors, and for a tied one the key of the first.
        self.tensors: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}
        self.expressions: dict[str, str] = {}
        parameters = Notes.of(graph).parameters
        self._learned = set(graph.constants if parameters is None else parameters)
        self._layers: dict[Hashable, Attribute] = {}
        self._owners: dict[Hashable, str] = {}

    def layer(self, operation: str, layer: Submodule) -> Attribute:
        """A layer that is called twice is one attribute."""
        path = operation.partition("@")[0]
        identity = (layer.constructor, path, *layer.tensors.values())
        if identity not in self._layers:
            attribute = self._layers[identity] = self.root.add(path, layer.constructor)
            for name, constant in layer.tensors.items():
                key = f"{attribute.key}.{name}"
                self._bind(constant, key, f"{attribute.expression}.{name}", layer.transposed and name == "weight")
        return self._layers[identity]

    def stored(self, name: str) -> str | None:
        """The expression for a constant, which becomes an attribute unless it is small enough to write out."""
        tensor = self.graph.constants[name]
        learned = name in self._learned and tensor.is_floating_point()
        if name not in self.bindings:
            if not learned and tensor.ndim <= 1 and tensor.numel() <= _SHORT:
                return None
            empty = f"torch.empty({literal(list(tensor.shape))}, dtype={tensor.dtype})"
            attribute = self.root.add(name, f"nn.{'Parameter' if learned else 'Buffer'}({empty})", is_module=False)
            self._bind(name, attribute.key, attribute.expression, False)
        key, transposed = self.bindings[name]
        return f"{self.expressions[key]}.T" if transposed else self.expressions[key]

    def _bind(self, constant: str, key: str, expression: str, transposed: bool) -> None:
        tensor = self.graph.constants[constant].t() if transposed else self.graph.constants[constant]
        self.tensors[key], self.expressions[key] = tensor, expression
        memory = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if (owner := self._owners.setdefault(memory, key)) != key:
            self.ties[key] = owner
        self.bindings.setdefault(constant, Binding(owner, transposed))
