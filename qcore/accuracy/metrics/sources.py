"""Which operation computes an output, which tells much of what it is for."""

from __future__ import annotations

from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

#: What may stand between an output and the operation that says what it is.
_PASSING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: Rows whose mean is this many times their spread are mostly offset.
_LARGE_OFFSET = 5.0


def has_offset(sample: Tensor) -> bool:
    """Whether the rows of a sample, of at least two values each, lie far from zero."""
    return bool(sample.mean(-1).abs().median() > _LARGE_OFFSET * sample.std(-1).median())


def source_of(graph: Graph, name: str) -> Operation | None:
    """The operation that computes a value, past those that only reshape it or add a bias."""
    while operation := graph.producer(name):
        computed = [value for value in operation.inputs if value not in graph.constants]
        if not computed or not (operation.kind in _PASSING or (operation.kind == "Add" and len(computed) == 1)):
            return operation
        name = computed[0]
    return None
