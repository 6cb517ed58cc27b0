"""Which operations run on integer kernels, and why the others do not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import torch

from qcore.graph.discrete import downstream
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.costs import Work, measure_work
from qcore.quant.formats import STANDARD
from qcore.quant.rules import RequestedFormat

T = TypeVar("T", bound=Hashable)

#: Operators all of whose float inputs are data. Of any other only the first is: the rest are scales, bounds and such.
_VARIADIC = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "Concat", "MatMul", "PRelu", "Where"})
#: An addend this many times larger than the other would leave it a handful of codes.
_MASK_RATIO = 64
_SLOWER = "integer kernels would be slower here, counting the conversions around them"
_UNOBSERVED = "it depends on an input that is zero in every sample"


class Sets(Generic[T]):
    """Union-find."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, item: T) -> T:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = self._parents[item]
        return item

    def join(self, *items: T) -> None:
        for item in items[1:]:
            self._parents[self.find(item)] = self.find(items[0])


class Regions:
    """Integer regions grow from the layers, through the operators between them that the target supports."""

    def __init__(self, job: Job, requests: Mapping[Operation, RequestedFormat]) -> None:
        self.graph, self.target, self.requests = job.graph, job.target, requests
        self.value_info, self.layouts = job.value_info(), job.executor(quantized=False).weights
        self.operations = job.graph.walk()
        #: Operations with static ranges, each with the activations fused into it.
        self.static: dict[Operation, list[Operation]] = {}
        #: Why an operation is not among them.
        self.reasons: dict[Operation, str] = {}
        zeros = set(job.graph.annotations.always_zero)
        #: Values of which the samples show too little for a static range.
        self._unobserved = downstream(job.graph, lambda operation: not zeros.isdisjoint(operation.reads))
        self._grow()
        while job.target.only_if_faster and (slow := self._slow()):
            self.reasons.update(dict.fromkeys(slow, _SLOWER))
            self._grow()
        self.dynamic = {op for op in self.operations if op not in self.static and self._is_dynamic(op)}

    def data_inputs(self, operation: Operation) -> list[int]:
        if layouts := self.layouts(operation):
            return [] if layouts[0].data is None else [layouts[0].data]
        names = operation.inputs if operation.kind in _VARIADIC else operation.inputs[:1]
        return [index for index, name in enumerate(names) if self.is_float32(name)]

    def is_float32(self, value: str) -> bool:
        return value in self.value_info and self.value_info[value].dtype == torch.float32

    def data(self, operation: Operation) -> list[str]:
        """The values, other than constants, that an integer kernel would read."""
        names = (operation.inputs[index] for index in self.data_inputs(operation))
        return [name for name in names if name not in self.graph.constants]

    def tail(self, operation: Operation) -> Operation:
        return [operation, *self.static[operation]][-1]

    def quantizes_output(self, operation: Operation) -> bool:
        """A kernel that can give float does, unless the next is integer too or the recipe fixes the range."""
        if operation.kind not in self.target.float_output or self.requests[operation].activations.output_range:
            return True
        return any(reader in self.static for reader in self.graph.consumers(self.tail(operation).outputs[0]))

    def _work(self, operation: Operation) -> Work:
        return measure_work(operation, self.layouts(operation), self.value_info)

    def _grow(self) -> None:
        self.static = {}
        anchors = {op for op in self.operations if self.layouts(op) and self._can_be_static(op)}
        prefer_dynamic = {op for op in anchors if self.target.prefers_dynamic(op) and self._is_open(op)}
        ready = {name for op in anchors - prefer_dynamic for name in self.data(op)}
        made: set[str] = set()
        fused: set[Operation] = set()
        for operation in self.operations:
            data = self.data(operation)
            if operation in anchors:
                joins = operation not in prefer_dynamic or data[0] in made
            else:
                joins = operation not in fused and self._is_glue(operation, data, ready, made)
            if joins:
                self.static[operation] = chain = self._fusable(operation)
                fused.update(chain)
                made.update(self.tail(operation).outputs)
                ready.update(self.tail(operation).outputs)
        for operation in reversed(self.operations):
            if operation in self.static and operation not in anchors and not self._leads_on(operation):
                del self.static[operation]
        for operation in self.static:
            if not self.quantizes_output(operation):
                self.static[operation] = []

    def _is_open(self, operation: Operation) -> bool:
        """Whether the recipe leaves it to placement how an operation computes."""
        return not self.requests[operation].activations.pinned

    def _leads_on(self, operation: Operation) -> bool:
        """After the last layer there is no speed to gain, and one grid could drown the small part of an output."""
        if self.target.whole_graph or self.requests[operation].activations.output_range:
            return True
        readers = (reader for name in self.tail(operation).outputs for reader in self.graph.consumers(name))
        return any(reader in self.static for reader in readers)

    def _wants_integers(self, operation: Operation) -> bool:
        requested, layout = self.requests[operation], self.layouts(operation)[0]
        stored = self.graph.constants[operation.inputs[layout.index]].dtype == torch.float32
        return bool(requested.weights.quantize and requested.activations.quantize and stored and self.data(operation))

    def _can_be_static(self, operation: Operation) -> bool:
        if operation in self.reasons or not self._wants_integers(operation):
            return False
        requested = self.requests[operation]
        weights = requested.weights.spec(self.target.weights)
        if operation.kind not in self.target.layers:
            self.reasons[operation] = f"{self.target.name} has no integer kernel for {operation.kind}"
        elif obstacle := self.target.obstacle(self.graph, operation):
            self.reasons[operation] = obstacle
        elif requested.activations.dynamic:
            self.reasons[operation] = f"{self.target.name} has no fast {operation.kind} for ranges taken at run time"
        elif self._is_open(operation) and weights.granularity == "block":
            self.reasons[operation] = "its weights are in blocks"
        elif weights.format.name not in STANDARD:
            self.reasons[operation] = f"no integer kernel takes weights in {weights.format}"
        elif operation.outputs[0] not in self.value_info:
            self.reasons[operation] = "no sample reached it"
        elif operation.outputs[0] in self._unobserved and not requested.activations.input_range:
            self.reasons[operation] = _UNOBSERVED
        return operation not in self.reasons

    def _is_dynamic(self, operation: Operation) -> bool:
        if operation.kind not in self.target.dynamic or not self.layouts(operation):
            return False
        requested = self.requests[operation].activations
        if not self._wants_integers(operation) or (requested.pinned and not requested.dynamic):
            return False
        weights = self.requests[operation].weights.spec(self.target.weights)
        offset = len(self.layouts(operation)) > 1 and not (weights.symmetric and weights.signed)
        if weights.kind != "int" or weights.bits > 8 or weights.granularity == "block" or offset:
            self.reasons[operation] = f"no kernel with dynamic ranges takes weights in {weights}"
            return False
        work, costs = self._work(operation), self.target.costs
        slower = self.target.only_if_faster and costs.time(work, "dynamic") > costs.time(work, "float")
        obstacle = self.target.obstacle(self.graph, operation) or (_SLOWER if slower and not requested.pinned else None)
        if obstacle:
            self.reasons[operation] = obstacle
        return not obstacle

    def _is_glue(self, operation: Operation, data: list[str], ready: set[str], made: set[str]) -> bool:
        target, requested = self.target, self.requests[operation].activations
        supported = operation.kind in target.requantizing or operation.kind in target.same_grid
        if not (supported and data and requested.quantize) or requested.dynamic or self.layouts(operation):
            return False
        if operation in self.reasons or not self.is_float32(operation.outputs[0]):
            return False
        if not (target.whole_graph or requested.output_range or (ready.issuperset(data) and not made.isdisjoint(data))):
            return False
        if operation.outputs[0] in self._unobserved and not requested.output_range:
            self.reasons[operation] = _UNOBSERVED
            return False
        if obstacle := target.obstacle(self.graph, operation) or self._mask(operation):
            self.reasons[operation] = obstacle
        return not obstacle

    def _mask(self, operation: Operation) -> str | None:
        """Masks and masked scores span far more than any grid can."""
        readers = self.graph.consumers(operation.outputs[0])
        if operation.kind in ("Add", "Where") and any(reader.kind == "Softmax" for reader in readers):
            return "it may apply a mask"
        if operation.kind == "Softmax" and self.graph.producer(operation.inputs[0]) in self.reasons:
            return "its input may be masked"
        values = (operation.outputs[0], *(operation.inputs if operation.kind == "Add" else ()))
        peaks = [self.value_info[name].peak for name in values]
        return "its values are as large as a mask's" if max(peaks) > max(5000, _MASK_RATIO * min(peaks)) else None

    def _fusable(self, operation: Operation) -> list[Operation]:
        chain, kinds = [operation], self.target.fusions.get(operation.kind, frozenset())
        while kinds and (follower := self.graph.sole_consumer(chain[-1].outputs[0], *kinds)):
            has_fixed_bounds = all(not name or name in self.graph.constants for name in follower.inputs[1:])
            is_wanted = self.requests[follower].activations.quantize
            if not (has_fixed_bounds and is_wanted) or self.target.obstacle(self.graph, follower):
                break
            if self.value_info[follower.outputs[0]].shape != self.value_info[operation.outputs[0]].shape:
                break
            chain.append(follower)
        return chain[1:]

    def _slow(self) -> list[Operation]:
        """The members of regions that would gain less than entering and leaving them costs."""
        sets, costs = Sets[Operation](), self.target.costs
        makers = {name: operation for operation in self.static for name in self.tail(operation).outputs}
        for operation in self.static:
            for name in self.data(operation):
                sets.join(makers.get(name, operation), operation)
        regions = defaultdict(list)
        for operation in self.static:
            regions[sets.find(operation)].append(operation)
        slow = []
        for members in regions.values():
            borders = {name for operation in members for name in self.data(operation) if name not in makers}
            for operation in filter(self.quantizes_output, members):
                borders.update(name for name in self.tail(operation).outputs if self._leaves(name))
            gain = sum(costs.time(work, "float") - costs.time(work, "integer") for work in map(self._work, members))
            price = sum(costs.conversion(self.value_info[name].elements) for name in borders)
            if gain < price and all(map(self._is_open, members)):
                slow += members
        return slow

    def _leaves(self, value: str) -> bool:
        return self.graph.is_output(value) or any(reader not in self.static for reader in self.graph.consumers(value))
