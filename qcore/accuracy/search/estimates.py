"""From a graph to a `Tradeoff`: each operation's options, and what ties it to its neighbours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from qcore.accuracy.search.noise import Noise
from qcore.accuracy.search.steps import KEEP
from qcore.accuracy.search.tradeoff import Choice, Link, Option, Tradeoff
from qcore.accuracy.sensitivity import rounds_anew
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import Port, QuantConfig
from qcore.quant.rules import Rule
from qcore.quant.spec import QuantSpec

#: The weights of time and of size in the cost. The lesser one decides between options that are alike in the other.
OBJECTIVES = {"time": (1.0, 0.05), "size": (0.02, 1.0), "both": (1.0, 0.5), "bytes": (0.0, 1.0)}


def _widens(step: Rule) -> bool:
    return (step.activations.bits or 8) > 8


class Estimates:
    """Costs are shares of what the recipe's own model costs."""

    def __init__(
        self, job: Job, steps: Mapping[str, Rule], noise: Noise, objective: str, fixed: Collection[Operation]
    ) -> None:
        self._job, self._steps, self._noise = job, steps, noise
        graph, config, executor = job.graph, job.config, job.executor(quantized=False)
        self._work, self._info = job.work(), job.value_info()
        self._layers = {operation: executor.layers([operation]) for operation in self._work}
        #: For an activation that runs inside a kernel, the operation that it belongs to.
        self._heads = {member: head for head in self._work for member in config.fused(graph, head)}
        self._static = {op for op in self._work if config.mode(graph, op) == "integer" and op not in self._heads}
        operations = [op for op in self._work if op in self._static or self._layers[op]]
        self._fixed = {op for op in operations if op in fixed or config.mode(graph, op) == "float"}
        #: The operations that take each step together, by the name of the first.
        self.units = {unit[0].name: unit for unit in self._units(operations)}
        time = sum(self._time(operation, config) for operation in self._work if operation not in self._heads)
        #: The bytes of all weights.
        self.size = sum(self._size(unit, config) for unit in self.units.values())
        of_time, of_size = OBJECTIVES[objective]
        self._per_time, self._per_byte = of_time / (time or 1), of_size / (self.size or 1)
        #: Estimates are rough, so a change must be worth at least the calls of the two conversions around it.
        self._change = 2 * job.target.costs.conversion(0) * self._per_time + 1e-9
        # Where only bytes are bounded, a mix that is 1% slower must have 1% less noise. A faster one earns nothing.
        weights_time = self.weights_time(config) if objective == "bytes" else 0
        self._noise_per_time = sum(noise.present.values()) / weights_time if weights_time else 0.0

    def weights_time(self, config: QuantConfig, operations: Iterable[Operation] | None = None) -> float:
        """By the target's `weight_time`, for these operations or for all."""
        costs, time = self._job.target.costs, 0.0
        for operation in self._work if operations is None else operations:
            for layer in self._layers[operation]:
                quantizer = config.input(operation, layer.layout.index)
                time += self._work[operation].products * costs.weight_time(quantizer.spec if quantizer else None)
        return time

    def _units(self, operations: list[Operation]) -> list[list[Operation]]:
        """Each operation alone, but a table goes with the layer that has the same weight, which is stored once."""
        weights = {operation: layers[0].weight for operation, layers in self._layers.items() if layers}
        tables = [operation for operation in weights if not self._layers[operation][0].input]
        matrices = [operation for operation in weights if operation not in tables and weights[operation].ndim == 2]
        units = {operation: [operation] for operation in operations}
        for table in tables:
            twins = (op for op in matrices if weights[table].equal(weights[op]) or weights[table].equal(weights[op].T))
            if head := next(twins, None):
                units[head] += units.pop(table)
        return list(units.values())

    def tradeoff(self) -> Tradeoff:
        """Each unit's first option is the recipe's."""
        options = {name: list(self._options(unit)) for name, unit in self.units.items()}
        return Tradeoff(options, [*self._grids(), *self._conversions()])

    def net_cost(self, choice: Choice) -> float:
        """What a choice costs when it runs, without the price on each change."""
        return choice.cost - self._change * sum(option.name != KEEP for option in choice.options.values())

    def in_float(self, tradeoff: Tradeoff, choice: Choice) -> Choice | None:
        """The choice with weights of the same sizes, but all computed in float. None if some operation cannot be."""
        graph, found = self._job.graph, {}
        for name, chosen in choice.options.items():
            unit = self.units[name]
            size = self._size(unit, self._plan(chosen))
            distances = {
                option: abs(self._size(unit, self._plan(option)) - size)
                for option in (chosen, *tradeoff.options[name])
                if self._plan(option).mode(graph, unit[0]) in ("weight-only", "float")
            }
            if not distances:
                return None
            found[name] = min(distances, key=distances.__getitem__)
        return tradeoff.total(found)

    def _plan(self, option: Option) -> QuantConfig:
        return self._job.config if option.name == KEEP else self._noise.plans[option.name]

    def _options(self, unit: list[Operation]) -> Iterator[Option]:
        job, first = self._job, unit[0]
        yield Option(KEEP, first in self._static, self._cost(unit, job.config), sum(map(self._noise.own, unit)))
        if not self._fixed.isdisjoint(unit):
            return
        seen = {self._signature(unit, job.config)}
        for name, plan in self._noise.plans.items():
            if self._signature(unit, plan) not in seen and self._takes(first, self._steps[name], plan):
                seen.add(self._signature(unit, plan))
                inside = plan.mode(job.graph, first) == "integer" and not _widens(self._steps[name])
                noise = sum(self._noise.own(operation, name) for operation in unit)
                slowdown = self.weights_time(plan, unit) - self.weights_time(job.config, unit)
                noise += self._noise_per_time * max(slowdown, 0)
                yield Option(name, inside, self._cost(unit, plan) + self._change, noise)

    def _takes(self, operation: Operation, step: Rule, plan: QuantConfig) -> bool:
        """Whether the step does to this operation what it says."""
        mode = plan.mode(self._job.graph, operation)
        if step.type and operation.kind not in step.type:
            return False
        weight = next((plan.input(operation, layer.layout.index) for layer in self._layers[operation]), None)
        if weight and step.weights.kind and str(step.weights.kind) != weight.spec.format.name:
            return False
        if _widens(step):
            return mode == "integer"
        if not self._layers[operation]:  # other steps would change it only because its neighbours do
            return step.activations.quantize is False
        if step.activations.dynamic:
            return mode == "dynamic"
        return mode != "integer" or operation in self._static

    @staticmethod
    def _signature(unit: list[Operation], config: QuantConfig) -> tuple[QuantSpec | None, ...]:
        quantizers = (config.input(operation, index) for operation in unit for index in range(len(operation.inputs)))
        return tuple(quantizer.spec if quantizer else None for quantizer in quantizers)

    def _cost(self, unit: list[Operation], config: QuantConfig) -> float:
        time = sum(self._time(operation, config) for operation in unit)
        return time * self._per_time + self._size(unit, config) * self._per_byte

    def _time(self, operation: Operation, config: QuantConfig) -> float:
        costs, work, data = self._job.target.costs, self._work[operation], config.input(operation)
        mode = config.mode(self._job.graph, operation)
        if data and mode == "integer" and data.spec.bits > 8:
            return costs.wide_time(work)
        if data and data.spec.granularity == "row":
            return costs.row_time(work)
        return costs.time(work, mode)

    def _size(self, unit: list[Operation], config: QuantConfig) -> float:
        size, operation = 0.0, unit[0]
        for layer in self._layers[operation]:
            if quantizer := config.input(operation, layer.layout.index):
                spec = quantizer.spec
                scales = layer.weight.shape[spec.axis] * spec.groups if spec.granularity == "channel" else 0
                size += layer.weight.numel() * spec.format.bits_per_weight(spec) / 8 + 4 * scales
            else:
                size += layer.weight.nbytes
        return size

    def _holders(self, ports: list[Port]) -> tuple[str, ...]:
        """The operations that cannot be integer without a quantizer at these ports."""
        found = []
        for port in ports:
            operation = self._head(self._job.graph[port.operation])
            is_optional = port.side == "output" and operation.kind in self._job.target.float_output
            if operation in self._static and not is_optional:
                found.append(operation.name)
        return tuple(dict.fromkeys(found))

    def _head(self, operation: Operation) -> Operation:
        return self._heads.get(operation, operation)

    def _shared(self) -> Iterator[list[Port]]:
        """The ports of each static quantizer that is not a weight's."""
        for quantizer, ports in self._job.config.quantizers().items():
            if not quantizer.spec.dynamic and ports[0] not in self._noise.weight_ports:
                yield ports

    def _grids(self) -> Iterator[Link]:
        for ports in self._shared():
            rounding = (port for port in ports if rounds_anew(self._job, port))
            if holders := self._holders(ports):
                yield Link(holders, noise=sum(self._noise.present[port] for port in rounding))

    def _conversions(self) -> Iterator[Link]:
        graph, values = self._job.graph, defaultdict(list)
        for port in (port for ports in self._shared() for port in ports):
            values[port.value(graph)].append(port)
        for value, ports in values.items():
            if value in graph.constants or value not in self._info or not (holders := self._holders(ports)):
                continue
            producer = graph.producer(value)
            around = [self._head(operation) for operation in (producer, *graph.consumers(value)) if operation]
            enclosed = producer and not graph.is_output(value) and self._static.issuperset(around)
            cost = self._job.target.costs.conversion(self._info[value].elements) * self._per_time
            yield Link(holders, cost=cost, unless=tuple(operation.name for operation in around) if enclosed else ())
