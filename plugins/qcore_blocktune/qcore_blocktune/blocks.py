"""Cutting a graph into the runs of operations that are tuned together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import accumulate

import torch

from qcore import Executor, Graph, InputError, Layer, Operation, QuantConfig, Registry
from qcore.errors import suggest
from qcore.execute import GraphBlock

#: How many layers deep a join is looked for. A residual block with squeeze-and-excite has five.
_DEEPEST_UNIT = 6
#: What a block takes along after its join, since the error that these remove is no error.
_POINTWISE = frozenset(
    {"Add", "Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Min", "Mul", "PRelu", "Relu", "Sigmoid", "Tanh"}
)
_SHAPE_READERS = ("Shape", "Size")


def split_into_blocks(
    graph: Graph,
    config: QuantConfig,
    *,
    size: int | None = None,
    overlap: bool = False,
    layers: Iterable[str] = (),
    registry: Registry | None = None,
    device: torch.device | None = None,
) -> list[GraphBlock]:
    """The blocks of a graph in running order. Each starts at a quantized layer, and ends where few values are alive.

    `size` is the most quantized layers along any path through a block; without it the blocks are the model's own
    units. With `overlap` a block starts at every layer. `layers` keeps the blocks that hold an operation, or a weight,
    whose name fits one of these glob patterns.
    """
    if size is not None and size < 1:
        raise InputError(f"the size of a block must be at least 1, not {size}")
    quantized = Executor(graph, config, registry=registry, device=device)
    cuts = _Cuts(Executor(graph, registry=quantized.registry, device=device), quantized, config)
    blocks, stop = [], 0
    for start, operation in enumerate(cuts.operations):
        if operation in cuts.layers and (overlap or start >= stop):
            stop = cuts.close(start, size)
            blocks.append(cuts.block(start, stop))
    blocks = [block for block in blocks if block.outputs]
    patterns = [layers] if isinstance(layers, str) else list(layers)
    chosen = {block for pattern in patterns for block in _holding(graph, blocks, pattern)}
    return [block for block in blocks if block in chosen or not patterns]


def _holding(graph: Graph, blocks: list[GraphBlock], pattern: str) -> list[GraphBlock]:
    labels = [(operation.name, block) for block in blocks for operation in block.operations]
    for block in blocks:
        read = (name for layer in block.layers for name in layer.operation.inputs)
        labels += [(name, block) for name in read if name in graph.constants]
    if found := [block for label, block in labels if label == pattern or fnmatchcase(label, pattern)]:
        return found
    raise InputError(f'the pattern "{pattern}" matches no quantized layer{suggest(pattern, dict(labels))}')


def _downstream(operations: Iterable[Operation], sources: Iterable[str]) -> set[str]:
    """Some values, and all that are computed from their content."""
    reached = set(sources)
    for operation in operations:
        if operation.kind not in _SHAPE_READERS and not reached.isdisjoint(operation.reads):
            reached.update(filter(None, operation.outputs))
    return reached


class _Cuts:
    """Cut number n lies just before operation number n."""

    def __init__(self, exact: Executor, quantized: Executor, config: QuantConfig) -> None:
        self.exact, self.quantized = exact, quantized
        self.graph = graph = exact.graph
        self.operations = graph.operations
        weighted = [quantized.layers([operation])[0] for operation in self.operations if quantized.weights(operation)]
        self.layers = {layer.operation for layer in weighted if layer.input and layer.quantizer}
        self.last_use = {name: index for index, op in enumerate(self.operations) for name in op.reads}
        self.widths = self._widths(self._hidden_states(weighted))
        positions = {operation: index for index, operation in enumerate(self.operations)}
        self.inside_fusion = {
            cut
            for operation, index in positions.items()
            for member in config.fused(graph, operation)
            for cut in range(index + 1, positions[member] + 1)
        }

    def _hidden_states(self, weighted: list[Layer]) -> set[str]:
        """What flows into and out of layers. Masks, positions and shapes live throughout, and are not among them."""
        later = _downstream(self.operations, (name for layer in weighted for name in layer.operation.outputs))
        earlier = {layer.input for layer in weighted if layer.input} - later
        for operation in reversed(self.operations):
            if operation.kind not in _SHAPE_READERS and not earlier.isdisjoint(operation.outputs):
                earlier.update(operation.reads)
        return _downstream(self.operations, (earlier | later) - self.graph.constants.keys())

    def _widths(self, hidden: set[str]) -> list[int]:
        """For each cut, how many hidden states cross it on their way to another operation."""
        born = {name: index + 1 for index, operation in enumerate(self.operations) for name in operation.outputs}
        changes = [0] * (len(self.operations) + 1)
        for name in hidden & self.last_use.keys():
            changes[born.get(name, 0)] += 1
            changes[self.last_use[name] + 1] -= 1
        return [max(width, 1) for width in accumulate(changes)]

    def close(self, start: int, size: int | None) -> int:
        """The cut at which the block that starts at a layer ends."""
        ends = list(self._ends(start, size or _DEEPEST_UNIT))
        if size:
            cut = min(reversed(ends), key=self.widths.__getitem__)
        else:
            # A long skip connection stays open over many units. Such a unit is whole once it is as narrow as it began.
            opening = self._width_before(start)
            cut = min(ends, key=lambda end: max(self.widths[end], opening))
        return self._past_activations(cut)

    def _width_before(self, start: int) -> int:
        cut = start
        while cut and self.operations[cut - 1] not in self.layers:
            cut -= 1
        return min(self.widths[cut : start + 1])

    def _ends(self, start: int, size: int) -> Iterator[int]:
        """The narrowest cut between each layer and the next, as long as no path holds more than `size` layers."""
        depths: dict[str, int] = {}
        gap: list[int] = []
        closed = False
        for index in range(start, len(self.operations)):
            operation = self.operations[index]
            depth = max((depths.get(name, 0) for name in operation.reads), default=0) + (operation in self.layers)
            if operation in self.layers and gap:
                yield min(gap, key=self.widths.__getitem__)
                gap, closed = [], True
            if depth > size and closed:
                return
            depths.update(dict.fromkeys(operation.outputs, depth))
            if index + 1 not in self.inside_fusion:
                gap.append(index + 1)
        yield min(gap, key=self.widths.__getitem__)

    def _past_activations(self, cut: int) -> int:
        width = self.widths[cut]
        for index in range(cut, len(self.operations)):
            if self.operations[index].kind not in _POINTWISE:
                break
            if self.widths[index + 1] <= width and index + 1 not in self.inside_fusion:
                cut = index + 1
        return cut

    def block(self, start: int, stop: int) -> GraphBlock:
        graph, operations = self.graph, self.operations[start:stop]
        layers = [operation for operation in operations if operation in self.layers]
        made = dict.fromkeys(name for operation in operations for name in operation.outputs)
        read = dict.fromkeys(name for operation in operations for name in operation.reads)
        affected = _downstream(operations, (name for layer in layers for name in layer.outputs if name))
        leaving = (name for name in made if name in graph.outputs or self.last_use.get(name, -1) >= stop)
        return GraphBlock(
            tuple(operations),
            tuple(layer for layer in self.quantized.layers(layers) if layer.input and layer.quantizer),
            tuple(name for name in read if name not in made and name not in graph.constants),
            tuple(name for name in leaving if name in affected),
            self.exact,
            self.quantized,
        )
