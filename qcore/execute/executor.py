"""Running a graph in torch."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore.errors import InputError, first_line, is_out_of_memory, listing, suggest
from qcore.execute.control import CONTROL
from qcore.execute.layer import Layer
from qcore.execute.operators import find_fallback, find_kernel, find_weights
from qcore.graph import paging
from qcore.graph.deferred import Deferred
from qcore.graph.graph import Graph
from qcore.graph.operation import Body, Operation
from qcore.graph.tensors import to_torch
from qcore.plugin.entries import WeightInput
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig
from qcore.quant.quantizer import round_in_blocks

#: Called with an operation, its inputs and its outputs, each before that operation's own quantizers.
#: It may replace items of the list of outputs.
Watch = Callable[[Operation, list[Any], list[Any]], None]
#: Operations in order, each with the values that can be freed after it.
Plan = list[tuple[Operation, list[str]]]

_FROZEN_BYTES = 256 << 20
#: As many as the queries, keys and values of one block have.
_FROZEN_WEIGHTS = 3
#: What torch and the kernels raise for inputs that do not fit an operator. Anything else is a fault of the kernel.
_REFUSALS = (RuntimeError, IndexError, ValueError)


class Executor:
    """Runs a graph in float or, given a config, as its quantized form would. It is differentiable.

    It keeps no values between runs. Constants and quantizers are read afresh each time, but after an edit to the
    operations make a new executor.
    """

    def __init__(
        self,
        graph: Graph,
        config: QuantConfig | None = None,
        *,
        registry: Registry | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.graph, self.config = graph, config
        self.registry = registry or Registry()
        self.device = None if device is None else torch.device(device)
        self._kernels: dict[Operation, Callable[..., Any] | None] = {}
        self._fallbacks: dict[Operation, Callable[[Mapping[str, Any]], list[Any]]] = {}
        self._layouts: dict[Operation, list[WeightInput]] = {}
        self._plans: dict[tuple[frozenset[str], tuple[str, ...]], Plan] = {}
        self._order: dict[Operation, int] = {}
        self._kept: dict[tuple[Operation, int], Tensor] = {}
        self._room = 0

    @contextmanager
    def frozen(self, operations: Iterable[Operation] = ()) -> Iterator[Executor]:
        """A promise that no constant or quantizer changes meanwhile, so that weights can be kept, ready on the device.

        There is room for a few as large as the largest that any of `operations` reads.
        """
        constants = self.graph.constants
        sizes = [constants[name].nbytes for operation in operations for name in operation.inputs if name in constants]
        self._room = max(_FROZEN_BYTES, _FROZEN_WEIGHTS * max(sizes, default=0))
        try:
            yield self
        finally:
            self._room, self._kept = 0, {}

    def check(self) -> None:
        """Raise one error that lists all the operators that nothing can run."""
        missing = [op for op in self.graph.walk() if not self._kernel(op) and op.kind not in CONTROL]
        if fallback := find_fallback(self.registry):
            missing = fallback.unknown(self.graph, missing)
        if missing:
            raise InputError(
                f"nothing can run the operators {listing(sorted({op.kind for op in missing}), 50)}; supply each from a "
                "plugin's qcore_operators hook, or give their ONNX Runtime library with --custom-ops "
                "(custom_ops= in Python)"
            )

    def weights(self, operation: Operation) -> list[WeightInput]:
        """Which constant inputs of an operation are weights, and their layouts. Empty unless it is a layer."""
        if operation not in self._layouts:
            self._layouts[operation] = find_weights(self.registry, self.graph, operation)
        return self._layouts[operation]

    def layers(self, operations: Iterable[Operation] | None = None) -> list[Layer]:
        """A `Layer` for each weight of these operations, or of all at any depth. In float they have no quantizers."""
        operations = self.graph.walk() if operations is None else operations
        config = self.config or QuantConfig()
        return [
            Layer(self.graph, operation, layout, config)
            for operation in operations
            for layout in self.weights(operation)
        ]

    def run(
        self, feed: Mapping[str, Any], outputs: Iterable[str] | None = None, *, watch: Watch | None = None
    ) -> dict[str, Any]:
        """The graph's outputs, or any values of its top level. Only the operations that they need are run.

        The feed holds tensors or arrays. It may name any value, constants too, in place of what would compute it.
        """
        wanted = tuple(self.graph.outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs)
        if not isinstance(feed, Mapping):
            raise InputError(
                f"a feed maps names ({', '.join(self.graph.inputs)}) to tensors; not a {type(feed).__name__}"
            )
        values = {name: self._placed(self._typed(name, to_torch(value))) for name, value in feed.items()}
        self._execute(self._plan(self.graph, values, wanted), values, watch)
        return {name: self._read(values, name) for name in wanted}

    def apply(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        """One operation's outputs for these inputs, with no quantizer. It must have no bodies."""
        try:
            inputs = [self._loaded(operation, index, item) for index, item in enumerate(inputs)]
            # Strings and 4-bit types stay arrays, which the kernels of ONNX's own operators do not take.
            arrays = not operation.domain and any(isinstance(item, np.ndarray) for item in inputs)
            if not arrays and (kernel := self._kernel(operation)):
                try:
                    result = kernel(*inputs)
                    return list(result) if isinstance(result, tuple) else [result]
                except NotImplementedError:
                    pass
            return self._fallback(operation)({n: v for n, v in zip(operation.inputs, inputs, strict=True) if n})
        except Exception as error:
            shapes = ", ".join(str(list(item.shape)) for item in inputs if isinstance(item, Tensor))
            where = f'the {operation.kind} "{operation.name}" failed on inputs of shape {shapes}'
            if is_out_of_memory(error):
                raise MemoryError(f"{where}, as memory ran out; try a smaller --batch-size") from error
            if isinstance(error, InputError) or type(error) in _REFUSALS:
                raise InputError(f"{where}: {first_line(error)}") from error
            error.add_note(where)
            raise

    def _loaded(self, operation: Operation, index: int, value: Any) -> Any:
        """A deferred weight, on the device. Of a table on the CPU, only the rows that are looked up are read."""
        if not isinstance(value, Deferred) or (operation.kind == "Gather" and self.device is None):
            return value
        if (operation, index) in self._kept:
            return self._kept[operation, index]
        return self._keep(operation, index, value.load(self.device))

    def _keep(self, operation: Operation, index: int, weight: Tensor) -> Tensor:
        if 0 < weight.nbytes <= self._room:
            self._kept[operation, index] = weight
            self._room -= weight.nbytes
        return weight

    def _plan(self, body: Body, given: Collection[str], wanted: tuple[str, ...]) -> Plan:
        key = (frozenset(given), wanted)
        if key in self._plans:
            return self._plans[key]
        graph = self.graph
        needed: dict[Operation, list[str]] = {}
        pending = list(wanted)
        while pending:
            name = pending.pop()
            producer = graph.producer(name)
            if name in given or name in graph.constants or producer in needed:
                continue
            if producer and graph.owner(producer) is body:
                needed[producer] = producer.reads
                pending += needed[producer]
            elif name in graph.inputs and body is graph:
                extra = [other for other in given if other not in graph.inputs and not graph.producer(other)]
                raise InputError(f'the feed lacks the input "{name}"' + (f'; it has "{extra[0]}"' if extra else ""))
            elif body is graph:
                names = (value for operation in graph.operations for value in operation.outputs)
                raise InputError(f'the graph has no value "{name}" at its top level{suggest(name, names)}')
        self._order = self._order or {operation: index for index, operation in enumerate(graph.walk())}
        plan: Plan = []
        alive = {*wanted, ""}
        for operation in sorted(needed, key=self._order.__getitem__, reverse=True):
            last = [name for name in (*needed[operation], *operation.outputs) if name not in alive]
            alive.update(last)
            plan.append((operation, last))
        self._plans[key] = plan[::-1]
        return self._plans[key]

    def _execute(self, plan: Plan, values: MutableMapping[str, Any], watch: Watch | None) -> None:
        local = values.maps[0] if isinstance(values, ChainMap) else values
        for operation, last in plan:
            for name, value in zip(operation.outputs, self._step(operation, values, watch), strict=False):
                local.setdefault(name, value)
            for name in last:
                local.pop(name, None)

    def _step(self, operation: Operation, values: MutableMapping[str, Any], watch: Watch | None) -> list[Any]:
        inputs = [self._read(values, name) if name else None for name in operation.inputs]
        if operation.bodies:
            outputs = self._control(operation, inputs, values, watch)
        elif self.config:
            outputs = self._simulate(self.config, operation, inputs, values)
        else:
            outputs = self.apply(operation, inputs)
        if watch:
            watch(operation, inputs, outputs)
        paging.release(*inputs)
        if self.config:
            for index, output in enumerate(outputs):
                if quantizer := self.config.output(operation, index):
                    outputs[index] = quantizer(output)
        return outputs

    def _simulate(self, config: QuantConfig, operation: Operation, given: list[Any], fed: Collection[str]) -> list[Any]:
        inputs = list(given)
        for index, name in enumerate(operation.inputs):
            quantizer = config.input(operation, index)
            if quantizer is None or quantizer is config.source(self.graph, name):
                continue
            if (operation, index) in self._kept and name not in fed:
                inputs[index] = self._kept[operation, index]
                continue
            if operation.kind == "Gather" and isinstance(inputs[index], Deferred) and quantizer.has_own_rows:
                rows, inputs[1] = inputs[1].cpu().unique(return_inverse=True)  # a table may be gigabytes in float
                inputs[index] = self._placed(quantizer.of_rows(rows)(inputs[index][rows]))
                continue
            inputs[index] = self._placed(quantizer(inputs[index]))
            if name not in fed:
                self._keep(operation, index, inputs[index])
        layout = next(iter(self.weights(operation)), None)
        if layout and (weight := config.input(operation, layout.index)) and weight.input_block and inputs[0].numel():
            inputs[0] = round_in_blocks(inputs[0], weight.input_block)
        if layout and layout.bias is not None and (config.input(operation) or operation.name in config.corrections):
            inputs += [None] * (layout.bias + 1 - len(inputs))
            inputs[layout.bias] = self._placed(config.bias(operation, layout, inputs[layout.bias]))
            return self.apply(operation, inputs)
        outputs = self.apply(operation, inputs)
        if layout and layout.output_axis is not None and operation.name in config.corrections:
            trailing = outputs[0].ndim - 1 - layout.output_axis % outputs[0].ndim
            outputs[0] = outputs[0] + self._placed(config.corrections[operation.name]).reshape(-1, *[1] * trailing)
        return outputs

    def _control(
        self, operation: Operation, inputs: list[Any], values: MutableMapping[str, Any], watch: Watch | None
    ) -> list[Any]:
        function, since = CONTROL.get(operation.kind, (None, 0))
        if function is None or self.graph.opset < since:
            return self._fallback(operation)({name: self._read(values, name) for name in operation.reads})
        return function(partial(self._run_body, values, watch), *inputs, **operation.attributes)

    def _run_body(
        self, outer: MutableMapping[str, Any], watch: Watch | None, body: Body, inputs: Sequence[Any]
    ) -> list[Any]:
        values = ChainMap(dict(zip(body.inputs, inputs, strict=True)), outer)
        self._execute(self._plan(body, body.inputs, tuple(body.outputs)), values, watch)
        return [self._read(values, name) for name in body.outputs]

    def _read(self, values: Mapping[str, Any], name: str) -> Any:
        return values[name] if name in values else self._placed(self.graph.constants[name])

    def _typed(self, name: str, value: Any) -> Any:
        """An input as the model's own type, where it is given as plain numbers or in another precision."""
        dtype = self.graph.inputs[name].dtype if name in self.graph.inputs else None
        if dtype is None or (isinstance(value, Tensor) and value.is_floating_point() != dtype.is_floating_point):
            return value
        return torch.as_tensor(value, dtype=dtype)

    def _placed(self, value: Any) -> Any:
        """Floats go to the device. Integers stay where they are, as most are shapes that a kernel must read."""
        movable = self.device and isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self.device) if movable and not isinstance(value, Deferred) else value

    def _kernel(self, operation: Operation) -> Callable[..., Any] | None:
        if operation not in self._kernels:
            # An approximation counts as part of the quantization, so every pass sees its error and may correct it.
            exact = None if self.config else self.graph.annotations.approximated.get(operation.name)
            running = replace(operation, **exact) if exact else operation
            self._kernels[operation] = find_kernel(self.registry, self.graph, running)
        return self._kernels[operation]

    def _fallback(self, operation: Operation) -> Callable[[Mapping[str, Any]], list[Any]]:
        if operation not in self._fallbacks:
            if (fallback := find_fallback(self.registry)) is None:
                raise InputError(f"no kernel takes this {operation.kind}")
            self._fallbacks[operation] = fallback(self.graph, operation)
        return self._fallbacks[operation]
