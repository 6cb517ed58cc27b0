"""Which operations leave the chip, and into how many pieces that cuts a model.

A chip's compiler sees only where the quantizers are, and so does this. It therefore says the same of a plan, of a
finished job, and of a file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import qcore
from qcore import Operation
from qcore.pipeline import Findings
from qcore_targets.target import naming

#: Their results follow from the shapes alone, and a compiler that knows those folds them.
_SIZES = ("Shape", "Size")
_NO_WORK = ("Identity", "QuantizeLinear", "DequantizeLinear")
#: The most lines that a summary spends on the operations that leave the chip.
_MOST_LINES = 12

Layouts = Callable[[Operation], list[qcore.WeightInput]]


@dataclass(frozen=True)
class Partitioning:
    target: qcore.Target
    #: The operations that do work on the data, each with its turn. Odd turns are the chip's, and even ones the CPU's.
    turns: Mapping[Operation, int]
    #: Why each operation leaves the chip. Where the runtime has float kernels of its own, why a layer needs one.
    reasons: Mapping[Operation, str]
    #: The values that the chip and the CPU hand to each other.
    crossings: frozenset[str] = frozenset()

    @classmethod
    def of(cls, graph: qcore.Graph, config: qcore.QuantConfig, target: qcore.Target, layouts: Layouts) -> Partitioning:
        if not target.whole_graph:
            return cls(target, dict.fromkeys(graph.walk(), 1), _float_layers(graph, config, target, layouts))
        working, data = _working(graph)
        kernels = _Kernels(graph, config, target, layouts, data)
        on_chip = {member for operation in working for member in kernels.starting_at(operation)}
        # Each operation takes the first turn that it can, which gives the fewest partitions.
        turns, ready, crossings = {}, dict.fromkeys(graph.inputs, 0), set[str]()
        for operation in graph.operations:
            reads = data.intersection(operation.reads)
            turn = max((ready[name] for name in reads), default=0)
            if operation in working:
                turn = turns[operation] = turn + (turn % 2 != (operation in on_chip))
                crossings.update(name for name in reads if ready[name] and ready[name] % 2 != turn % 2)
            ready.update(dict.fromkeys(operation.outputs, turn))
        reasons = {op: _reason(graph, config, target, op) for op in working if op not in on_chip}
        return cls(target, turns, reasons, frozenset(crossings))

    @classmethod
    def of_job(cls, job: qcore.Job, config: qcore.QuantConfig | None = None) -> Partitioning:
        return cls.of(job.graph, config or job.config, job.target, job.executor(quantized=False).weights)

    @property
    def count(self) -> int:
        """How many times a sample must enter the chip."""
        return len({turn for turn in self.turns.values() if turn % 2})

    def to_dict(self) -> dict[str, Any]:
        """JSON data. "turns" has the types of the operations that the chip and the CPU run in turn."""
        types = defaultdict[int, list[str]](list)
        for operation, turn in self.turns.items():
            types[turn].append(operation.kind)
        return {
            "partitions": self.count,
            "unsupported": [{"name": op.name, "type": op.kind, "reason": why} for op, why in self.reasons.items()],
            "turns": [{"on_chip": bool(turn % 2), "types": types[turn]} for turn in sorted(types)],
        }

    def headline(self) -> str:
        name, left = self.target.name, len(self.reasons)
        if not self.target.whole_graph:
            return f"Layers that {name} computes in float: {left or 'none'}"
        pieces = f"{self.count} partition{'s' * (self.count != 1)}"
        return f"On {name}: {pieces}; {left or 'none'} of {len(self.turns)} operations left to the CPU"

    def lines(self, remedies: Mapping[str, str] | None = None) -> list[str]:
        """A line for each reason. `remedies` has the flag that fixes an operation, by the operation's name."""
        groups = defaultdict(list)
        for operation, reason in self.reasons.items():
            groups[operation.kind, reason, (remedies or {}).get(operation.name)].append(operation.name)
        lines = [
            f"  {len(names)} {kind} ({naming(names)}): {reason}" + (f". Mended by {remedy}" if remedy else "")
            for (kind, reason, remedy), names in groups.items()
        ]
        if len(lines) > _MOST_LINES:
            return [*lines[:_MOST_LINES], f"  and {len(lines) - _MOST_LINES} more reasons; --json lists them"]
        return lines


def describe_file(graph: qcore.Graph, config: qcore.QuantConfig, target: qcore.Target) -> Findings:
    found = Partitioning.of(graph, config, target, qcore.Executor(graph).weights)
    return Findings(details=found.to_dict(), notes=[found.headline(), *found.lines()])


def _working(graph: qcore.Graph) -> tuple[dict[Operation, None], set[str]]:
    """The operations that do work on what is computed from the inputs, and those values."""
    working, data = dict[Operation, None](), set(graph.inputs)
    for operation in graph.operations:
        if operation.kind not in _SIZES and not data.isdisjoint(operation.reads):
            data.update(filter(None, operation.outputs))
            if operation.type not in _NO_WORK:
                working[operation] = None
    return working, data


@dataclass(frozen=True)
class _Kernels:
    graph: qcore.Graph
    config: qcore.QuantConfig
    target: qcore.Target
    layouts: Layouts
    data: set[str]

    def starting_at(self, operation: Operation) -> list[Operation]:
        """The operation and the activations that it fuses, if the chip has a kernel for them as they are quantized."""
        graph, target = self.graph, self.target
        if not _is_listed(target, operation) or target.obstacle(graph, operation) or not self._takes_codes(operation):
            return []
        chain = [operation]
        while not self._gives_codes(chain[-1]):
            follower = graph.sole_consumer(chain[-1].outputs[0])
            if follower is None or not self._fuses(operation, follower):
                return [operation] if operation.kind in target.float_output else []
            chain.append(follower)
        return chain

    def _fuses(self, head: Operation, follower: Operation) -> bool:
        listed = follower.kind in self.target.fusions.get(head.kind, ())
        return listed and not self.target.obstacle(self.graph, follower)

    def _takes_codes(self, operation: Operation) -> bool:
        weights = {layout.index for layout in self.layouts(operation)}
        return all(
            self.config.input(operation, index) or self.config.source(self.graph, name)
            for index, name in enumerate(operation.inputs)
            if name in self.data or index in weights
        )

    def _gives_codes(self, operation: Operation) -> bool:
        outputs = enumerate(operation.outputs)
        return all(self.config.output(operation, index) or self._is_read_as_codes(name) for index, name in outputs)

    def _is_read_as_codes(self, value: str) -> bool:
        readers = self.graph.consumers(value)
        coded = all(self.config.input(reader, reader.inputs.index(value)) for reader in readers)
        return coded and not self.graph.is_output(value)


def _is_listed(target: qcore.Target, operation: Operation) -> bool:
    return any(operation.kind in kinds for kinds in (target.layers, target.requantizing, target.same_grid))


def _reason(graph: qcore.Graph, config: qcore.QuantConfig, target: qcore.Target, operation: Operation) -> str:
    hosts = sorted(kind for kind, fused in target.fusions.items() if operation.kind in fused)
    if not (hosts or _is_listed(target, operation) or operation.kind in target.dynamic):
        return f"{target.name} has no integer kernel for {operation.kind}"
    if reason := target.obstacle(graph, operation) or config.reasons.get(operation.name):
        return reason
    if hosts and not _is_listed(target, operation):
        return f"{target.name} runs {operation.kind} only as the end of an integer {' or '.join(hosts)}"
    return "it is not quantized"


def _float_layers(
    graph: qcore.Graph, config: qcore.QuantConfig, target: qcore.Target, layouts: Layouts
) -> dict[Operation, str]:
    reasons = {}
    for layer in graph.walk():
        for layout in layouts(layer)[:1]:
            if layout.data is None:
                continue
            if not (config.input(layer, layout.index) and (target.weight_only or config.input(layer, layout.data))):
                reasons[layer] = config.reasons.get(layer.name) or _reason(graph, config, target, layer)
    return reasons
