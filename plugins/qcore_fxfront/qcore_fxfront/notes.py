"""What a graph cannot say of the module that it came from. It travels in the graph's metadata, as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypedDict

from qcore import Graph
from qcore_fxfront.trees import Tree

_KEY = "fxfront"


class DropoutSite(TypedDict):
    name: str
    rate: float
    #: The value that it read, if nothing else did, and the graph's output that it gave, if any.
    value: str
    output: str
    #: The name of each operation that read it, and the index of that input.
    readers: list[tuple[str, int]]


@dataclass(frozen=True)
class Notes:
    """Saved runs and state_dicts hold these fields by name, so each new one needs a default."""

    #: The name and the tree of each argument, and how many of them may be given by position.
    arguments: list[Any] = field(default_factory=list)
    positional: int = 0
    #: The tree of what the module returns. It is empty if the graph came from no module.
    result: Tree = field(default_factory=list)
    #: The values that are learned. None stands for all constants.
    parameters: list[str] | None = None
    #: A hash of the parameters' names and shapes, which tells the state_dict of another model.
    fingerprint: str = ""
    #: The names of the types that were converted to float32.
    converted: list[str] = field(default_factory=list)
    #: Whether torch.export failed, and the module was traced.
    traced: bool = False
    #: By the name of a Dropout: what it was in the module.
    dropout_layers: dict[str, str] = field(default_factory=dict)
    dropouts: list[DropoutSite] = field(default_factory=list)

    @classmethod
    def of(cls, graph: Graph) -> Notes:
        return cls(**graph.metadata.get(_KEY, {}))

    def store(self, graph: Graph) -> None:
        graph.metadata[_KEY] = asdict(self)


def flat_arguments(graph: Graph) -> list[Any]:
    return [[name, ["tensor", name]] for name in graph.inputs]


def interface(graph: Graph) -> Notes:
    """A graph's notes. If it came from no module, it takes its inputs in order and gives a tensor or a record."""
    notes = Notes.of(graph)
    if notes.result:
        return notes
    outputs: list[Any] = [[name, ["tensor", name]] for name in graph.outputs]
    result = outputs[0][1] if len(outputs) == 1 else ["record", outputs]
    return replace(notes, arguments=flat_arguments(graph), positional=len(graph.inputs), result=result)
