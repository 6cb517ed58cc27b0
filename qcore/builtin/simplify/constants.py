"""Computing ahead of time what does not depend on the samples."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore.builtin.place.regions import Sets
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.execute.operators import find_weights
from qcore.graph import discrete
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.tensors import ONNX_TYPES
from qcore.onnx.shapes import Shapes
from qcore.pipeline.job import Job

log = logging.getLogger(__name__)

#: A Dropout that is left may be in training mode.
RANDOM = discrete.RANDOM | {"Dropout"}
#: Stored integers must stay integers.
_KEPT = RANDOM | {"Constant", "QuantizeLinear", "DequantizeLinear"}
#: About what a node and its names take in a file, so a result of this size costs nothing.
_NODE_BYTES = 256
_MOST_SLICES = 16
#: Operators whose output shapes depend on their inputs' contents, but are at most a few times their size.
_BOUNDED = ("Compress", "NonZero", "Unique", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Split")


@dataclass(frozen=True)
class FoldConstants:
    """Precompute constants, known shapes and decided branches, wherever that does not enlarge the file.

    It skips random operators, and any result over 256 bytes larger than the constants that it frees. An output head
    that is tied to an embedding table becomes a transposed view of that table.
    """

    def run(self, job: Job) -> None:
        job.graph.prune()
        folder = ConstantFolder(job.graph, job.executor(quantized=False), Shapes(job.graph))
        with torch.no_grad():
            for operation in job.graph.walk():
                if operation in job.graph:
                    folder.fold(operation)
            for group in _constant_groups(job.graph):
                folder.fold_together(group)
        job.graph.prune()


def _is_foldable(operation: Operation) -> bool:
    return bool(operation.outputs) and not (operation.domain or operation.bodies or operation.kind in _KEPT)


def _constant_groups(graph: Graph) -> list[list[Operation]]:
    """The operations that read only constants and each other, in sets that share no value larger than a node."""
    sets, made, members = Sets[str](), set[str](), []
    for operation in graph.walk():
        inputs = list(filter(None, operation.inputs))
        if _is_foldable(operation) and all(name in made or name in graph.constants for name in inputs):
            large = [name for name in inputs if name in made or graph.constants[name].nbytes > _NODE_BYTES]
            for name in filter(None, (*large, *operation.outputs)):
                sets.join(operation.outputs[0], name)
            made.update(operation.outputs)
            members.append(operation)
    groups = defaultdict(list)
    for operation in members:
        groups[sets.find(operation.outputs[0])].append(operation)
    return [group for group in groups.values() if len(group) > 1]


@dataclass(frozen=True)
class ConstantFolder:
    graph: Graph
    executor: Executor
    shapes: Shapes

    def fold(self, operation: Operation) -> bool:
        """Replace one operation by its results, if they are known. Says whether it did."""
        graph = self.graph
        if operation.kind == "If":
            return self._inline_branch(operation)
        if not _is_foldable(operation):
            return False
        if operation.kind == "CastLike" and (dtype := self.shapes.dtype(operation.inputs[1])):
            graph.replace(operation, "Cast", operation.inputs[:1], to=ONNX_TYPES[dtype])
        if operation.kind == "Range":
            self._make_scalar(operation)
        if operation.kind == "Identity" and operation.inputs[0] in graph.constants:
            graph.bypass(operation)  # not a second constant: a tied weight stays one tensor
            return operation not in graph
        results = self._evaluated(operation) or self._from_shapes(operation)
        if results:
            self._store(operation, results)
        return bool(results)

    def fold_together(self, group: list[Operation]) -> None:
        """Fold what would grow the file step by step but not as a whole, such as a weight divided by its own norm."""
        graph, inside = self.graph, set(group)
        made = [name for operation in group for name in operation.outputs if name]
        read = {name for operation in group for name in operation.inputs if name in graph.constants}
        needed = {name for name in (*made, *read) if not inside.issuperset(graph.consumers(name))}
        room = _NODE_BYTES + sum(graph.constants[name].nbytes for name in read - needed)
        sizes = map(self._result_bytes, group)
        if any(map(graph.is_output, (*made, *read))) or any(size is None or size > room for size in sizes):
            return
        if sum(self._result_bytes(op) or 0 for op in group if not needed.isdisjoint(op.outputs)) > room:
            return
        values = {name: graph.constants[name] for name in read}
        try:
            for operation in group:
                results = self.executor.apply(operation, [values.get(name) for name in operation.inputs])
                values.update((name, item) for name, item in zip(operation.outputs, results, strict=False) if name)
        except InputError as error:
            log.debug("not folded: %s", error)
            return
        for operation in reversed(group):
            graph.remove(operation)
        graph.constants.update((name, values[name].contiguous()) for name in made if name in needed)

    def _make_scalar(self, operation: Operation) -> None:
        """ONNX Runtime takes a vector of one for a scalar while it is computed, but not once it is a constant."""
        for index in range(len(operation.inputs)):
            if (tensor := self.graph.constant(operation, index)) is not None and tensor.shape == (1,):
                self.graph.set_constant(operation, index, tensor[0])

    def _from_shapes(self, operation: Operation) -> list[Tensor] | None:
        value = operation.outputs[0]
        if (numbers := self.shapes.numbers(value)) is None:
            return None
        tensor = torch.tensor(numbers, dtype=self.shapes.dtype(value))
        return [tensor if self.shapes.rank(value) else tensor[0]]

    def _evaluated(self, operation: Operation) -> list[Tensor] | None:
        graph = self.graph
        if any(name and name not in graph.constants for name in operation.inputs):
            return None
        if any(graph.is_output(name) for name in operation.outputs) and len(operation.outputs) > 1:
            return None
        if self._is_tied_head(operation):
            return [graph.constants[operation.inputs[0]].T]
        room = _NODE_BYTES + sum(graph.constants[name].nbytes for name in self._freed(operation))
        expected = self._result_bytes(operation)
        may_fit = operation.kind in _BOUNDED if expected is None else expected <= room
        if not may_fit:
            return None
        try:
            results = self.executor.apply(operation, [graph.constants.get(name) for name in operation.inputs])
        except InputError as error:  # it may be in a branch that never runs
            log.debug("not folded: %s", error)
            return None
        results = results[: len(operation.outputs)]
        if not all(isinstance(item, Tensor) for item in results) or sum(item.nbytes for item in results) > room:
            return None
        return [item.contiguous() for item in results]

    def _freed(self, operation: Operation) -> list[str]:
        """The inputs that leave the file with this operation, or with it and the other slices of one packed weight."""
        graph = self.graph
        names = [name for name in dict.fromkeys(operation.inputs) if name and not graph.is_output(name)]
        return [name for name in names if graph.sole_consumer(name) or self._is_only_sliced(name)]

    def _is_only_sliced(self, name: str) -> bool:
        graph = self.graph
        if graph.constants[name].nbytes <= _NODE_BYTES or graph.fan_out(name) > _MOST_SLICES:
            return False
        readers = graph.consumers(name)
        if any(reader.kind not in ("Slice", "Gather") for reader in readers):
            return False
        if any(item and item not in graph.constants for reader in readers for item in reader.inputs):
            return False
        sizes = [self._result_bytes(reader) for reader in readers]
        return None not in sizes and sum(filter(None, sizes)) <= graph.constants[name].nbytes

    def _result_bytes(self, operation: Operation) -> int | None:
        total = 0
        for name in filter(None, operation.outputs):
            shape, dtype = self.shapes.static(name), self.shapes.dtype(name)
            if shape is None or dtype is None:
                return None
            total += math.prod(shape) * dtype.itemsize
        return total

    def _is_tied_head(self, operation: Operation) -> bool:
        """A shared matrix, transposed to be a layer's weight. As a view of the same memory it is stored once."""
        graph = self.graph
        if operation.kind != "Transpose" or list(operation.attributes.get("perm", [1, 0])) != [1, 0]:
            return False
        matrix, value = graph.constants[operation.inputs[0]], operation.outputs[0]
        if matrix.ndim != 2 or graph.sole_consumer(operation.inputs[0]):
            return False
        graph.constants[value] = matrix.T  # only a constant can be a weight
        readers = graph.consumers(value)
        layouts = [(reader, find_weights(self.executor.registry, graph, reader)) for reader in readers]
        del graph.constants[value]
        return any(reader.inputs[layout.index] == value for reader, found in layouts for layout in found)

    def _store(self, operation: Operation, results: list[Tensor]) -> None:
        graph, inputs = self.graph, operation.inputs
        if graph.is_output(operation.outputs[0]):  # some runtimes want a node behind every output
            constant = graph.add_constant(operation.outputs[0], results[0])
            graph.replace(operation, "Identity", [constant])
            graph.replace_uses(operation.outputs[0], constant)
        else:
            graph.remove(operation)
            graph.constants.update((name, item) for name, item in zip(operation.outputs, results, strict=True) if name)
        for name in inputs:  # at once, so that a chain of steps on a large weight holds one copy
            if not graph.is_used(name):
                graph.constants.pop(name, None)

    def _inline_branch(self, operation: Operation) -> bool:
        graph = self.graph
        if (condition := graph.constant(operation, 0)) is None:
            return False
        branch = operation.attributes["then_branch" if condition.item() else "else_branch"]
        for inner in branch.operations:
            graph.move(inner, before=operation)
        results = operation.outputs
        graph.rewire(operation, outputs=())
        links = [
            graph.add("Identity", [value], [result], before=operation)
            for value, result in zip(branch.outputs, results, strict=True)
            if result
        ]
        graph.remove(operation)
        for link in links:
            graph.bypass(link)
        return True
