"""Last touches to a lowered graph: nothing stored twice, and no bytes spent on names that outweigh the weights."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch

from qcore.graph import tensors
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

#: Names are kept, for whoever reads the file, until they take this share of it.
_NAME_SHARE = 0.02
#: Below this size a node that derives a constant costs more than it saves.
_NODE_BYTES = 1024


def compact(graph: Graph, keep: set[str], unshared_inputs: frozenset[str], folds: bool) -> None:
    """`keep` names the operations that a user may look for in the file. The others are as in `QdqWriter`."""
    _merge_constants(graph, unshared_inputs, folds)
    graph.prune()
    operations = graph.walk()
    names = sum(len(name) for op in operations for name in (op.name, *op.inputs, *op.outputs))
    if names > _NAME_SHARE * sum(tensor.nbytes for tensor in graph.constants.values()) and keep:
        _shorten_names(graph, operations, keep)


def _merge_constants(graph: Graph, unshared_inputs: frozenset[str], folds: bool) -> None:
    """Store equal constants once, also where one matrix is the transpose of another, as a tied output head is."""
    alike = defaultdict(list)
    for name, tensor in graph.constants.items():
        if not graph.is_output(name):
            alike[tensors.element_type(tensor), tuple(sorted(tensor.shape))].append(name)
    first = graph.operations[0] if graph.operations else None
    for names in (names for names in alike.values() if len(names) > 1):
        seen: dict[tuple[tuple[int, ...], bytes], str] = {}
        for name in names:
            tensor = graph.constants[name]
            key = tuple(tensor.shape), tensors.digest(tensor)
            if key not in seen and tensor.ndim == 2 and tensor.nbytes >= _NODE_BYTES:
                twin = seen.get((key[0][::-1], tensors.digest(tensor.t())), "")
                if twin in graph.constants:
                    seen[key] = graph.add("Transpose", [twin], before=first).outputs[0]
            if seen.setdefault(key, name) == name:
                continue
            if tensor.dtype == torch.int8 and any(reader.kind in unshared_inputs for reader in graph.consumers(name)):
                if not folds or tensor.nbytes < _NODE_BYTES or isinstance(tensor, tensors.Nibbles):
                    continue
                # The runtime folds this into a copy as it loads the file.
                seen[key] = graph.add("Reshape", [seen[key], torch.tensor(tensor.shape)], before=first).outputs[0]
            graph.replace_uses(name, seen[key])


def _shorten_names(graph: Graph, operations: list[Operation], keep: set[str]) -> None:
    inner = [*graph.constants, *(name for operation in operations for name in operation.outputs if name)]
    short = {
        name: graph.unique_name(np.base_repr(index, 36).lower())
        for index, name in enumerate(inner)
        if not graph.is_output(name) and name not in graph.declared
    }
    graph.constants = {short.get(name, name): tensor for name, tensor in graph.constants.items()}
    for operation in operations:
        graph.rewire(operation, *([short.get(n, n) for n in names] for names in (operation.inputs, operation.outputs)))
        if operation.name not in keep:
            operation.name = ""
