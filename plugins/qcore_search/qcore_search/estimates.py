"""From a graph to a `Tradeoff`: each operation's options, and what ties it to its neighbours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import qcore
from qcore_search.formats import KEEP
from qcore_search.noise import Noise
from qcore_search.tradeoff import Link, Option, Tradeoff

#: The weights of time and of size in the cost. The lesser one decides between options that are alike in the other.
OBJECTIVES = {"time": (1.0, 0.05), "size": (0.02, 1.0)}


def _formats(job: qcore.Job) -> dict[qcore.Operation, qcore.RequestedFormat]:
    """What the rules ask, apart from how the ranges of activations are chosen."""
    return {
        op: replace(wish, activations=replace(wish.activations, observer=None))
        for op, wish in job.requested_formats().items()
    }


class Estimates:
    """Costs are shares of what the recipe's own model costs."""

    def __init__(self, job: qcore.Job, formats: Mapping[str, qcore.Rule], noise: Noise, minimize: str) -> None:
        self._job, self._formats, self._noise = job, formats, noise
        self._work, self._facts, self._weights = job.work(), job.value_info(), job.executor(quantized=False).weights
        graph, config = job.graph, job.config
        #: For an activation that runs inside a kernel, the operation that it belongs to.
        self._heads = {member: head for head in self._work for member in config.fused(graph, head)}
        self._static = {op for op in self._work if config.mode(graph, op) == "integer" and op not in self._heads}
        self._operations = [op for op in self._work if op in self._static or self._weights(op)]
        asked, plain = _formats(job), _formats(replace(job, recipe=replace(job.recipe, rules=())))
        #: Those that the user's own rules give a format, and those that placement could not quantize.
        self._fixed = {op for op in self._operations if asked[op] != plain[op] or config.mode(graph, op) == "float"}
        time = sum(self._time(operation, config) for operation in self._work if operation not in self._heads)
        size = sum(self._size(operation, config) for operation in self._operations)
        self._per_time, self._per_byte = OBJECTIVES[minimize][0] / (time or 1), OBJECTIVES[minimize][1] / (size or 1)

    def tradeoff(self) -> Tradeoff:
        """Each operation's first option is the recipe's."""
        options = {operation.name: list(self._options(operation)) for operation in self._operations}
        return Tradeoff(options, [*self._grids(), *self._conversions()])

    def _options(self, operation: qcore.Operation) -> Iterator[Option]:
        job, is_layer = self._job, bool(self._weights(operation))
        yield Option(KEEP, operation in self._static, self._cost(operation, job.config), self._noise.own(operation))
        # Estimates are rough, so a change must be worth at least the calls of the two conversions around it.
        change = 2 * job.target.costs.conversion(0) * self._per_time + 1e-9
        seen = {self._signature(operation, job.config)}
        for name, plan in () if operation in self._fixed else self._noise.plans.items():
            rule, signature = self._formats[name], self._signature(operation, plan)
            mode, wide = plan.mode(job.graph, operation), rule.activations.bits == 16
            if not is_layer and not wide and rule.activations.quantize is not False:
                continue  # it would change only because its neighbours do
            if signature in seen or (rule.type and operation.kind not in rule.type):
                continue
            if (rule.activations.dynamic and mode != "dynamic") or (wide and mode != "integer"):
                continue
            if mode == "integer" and not wide and operation not in self._static:
                continue
            seen.add(signature)
            label, cost = name if is_layer or wide else "float", self._cost(operation, plan) + change
            yield Option(label, mode == "integer" and not wide, cost, self._noise.own(operation, name))

    @staticmethod
    def _signature(operation: qcore.Operation, config: qcore.QuantConfig) -> tuple[qcore.QuantSpec | None, ...]:
        return tuple(q.spec if (q := config.input(operation, i)) else None for i in range(len(operation.inputs)))

    def _cost(self, operation: qcore.Operation, config: qcore.QuantConfig) -> float:
        return self._time(operation, config) * self._per_time + self._size(operation, config) * self._per_byte

    def _time(self, operation: qcore.Operation, config: qcore.QuantConfig) -> float:
        target, work, data = self._job.target, self._work[operation], config.input(operation)
        costs, mode = target.costs, config.mode(self._job.graph, operation)
        if data and mode == "integer" and data.spec.bits > 8:
            if target.whole_graph:
                return 2 * costs.time(work, mode)
            # A CPU runtime has no 16-bit kernels: it converts, and computes in float.
            return costs.time(work, "float") + costs.conversion(work.inputs) + costs.conversion(work.outputs)
        if data and data.spec.granularity == "row":
            return costs.time(work, mode) + 2 * costs.conversion(work.inputs) + costs.conversion(work.outputs)
        return costs.time(work, mode)

    def _size(self, operation: qcore.Operation, config: qcore.QuantConfig) -> float:
        size = 0.0
        for layout in self._weights(operation):
            weight = self._job.graph.constants[operation.inputs[layout.index]]
            if quantizer := config.input(operation, layout.index):
                spec = quantizer.spec
                scales = {"channel": weight.shape[spec.axis] * spec.groups, "block": weight.numel() / spec.block}
                size += weight.numel() * spec.bits / 8 + 4 * scales.get(spec.granularity, 1)
            else:
                size += weight.nbytes
        return size

    def _holders(self, ports: list[qcore.Port]) -> tuple[str, ...]:
        """The operations that cannot be integer without a quantizer at these ports."""
        found: dict[str, None] = {}
        for port in ports:
            operation = self._head(self._job.graph[port.operation])
            if operation in self._static and (
                port.side == "input" or operation.kind not in self._job.target.float_output
            ):
                found[operation.name] = None
        return tuple(found)

    def _head(self, operation: qcore.Operation) -> qcore.Operation:
        return self._heads.get(operation, operation)

    def _shared(self) -> Iterator[list[qcore.Port]]:
        """The ports of each static quantizer that is not a weight's."""
        for quantizer, ports in self._job.config.quantizers().items():
            layouts = self._weights(self._job.graph[ports[0].operation]) if ports[0].side == "input" else []
            if not quantizer.spec.dynamic and all(layout.index != ports[0].position for layout in layouts):
                yield ports

    def _grids(self) -> Iterator[Link]:
        graph, moving = self._job.graph, self._job.target.same_grid
        for ports in self._shared():
            # What only moves values that are on the grid already rounds nothing.
            rounding = (port for port in ports if port.side == "input" or graph[port.operation].kind not in moving)
            if holders := self._holders(ports):
                yield Link(holders, noise=sum(self._noise.present[port] for port in rounding))

    def _conversions(self) -> Iterator[Link]:
        graph, values = self._job.graph, defaultdict(list)
        for port in (port for ports in self._shared() for port in ports):
            values[port.value(graph)].append(port)
        for value, ports in values.items():
            if value in graph.constants or value not in self._facts or not (holders := self._holders(ports)):
                continue
            producer = graph.producer(value)
            around = [self._head(operation) for operation in (producer, *graph.consumers(value)) if operation]
            enclosed = producer and not graph.is_output(value) and self._static.issuperset(around)
            cost = self._job.target.costs.conversion(self._facts[value].elements) * self._per_time
            yield Link(holders, cost=cost, unless=tuple(operation.name for operation in around) if enclosed else ())
