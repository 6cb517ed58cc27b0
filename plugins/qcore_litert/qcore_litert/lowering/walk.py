"""The walk over a graph whose inputs have fixed shapes.

Each operation is run on zeros, which gives the shapes of its outputs. What depends only on shapes and constants is
then known exactly, and becomes a constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

import qcore
from qcore.graph import Body
from qcore_litert.file.flatbuffer import TYPES
from qcore_litert.file.program import HIGHEST_RANK, Grid, Program, Tensor, Unsupported, constant
from qcore_litert.fusion import bias_add, output_quantizer
from qcore_litert.lowering.layout import Value, arranged
from qcore_litert.lowering.node import Node, grid_of
from qcore_litert.lowering.table import LOWERINGS
from qcore_litert.target import lacks_four_bit_kernel

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
#: Operators that take any rank, or bring it down first.
_ANY_RANK = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Gather", "Slice", "Split")


class Walk:
    def __init__(
        self, graph: qcore.Graph, config: qcore.QuantConfig, registry: qcore.Registry, *, integer_io: bool
    ) -> None:
        self.graph, self.config, self.integer_io = graph, config, integer_io
        self.executor = qcore.Executor(graph, config, registry=registry)
        self.program = Program()
        self.values: dict[str, Value] = {}
        self.examples = {name: tensor.cpu() for name, tensor in graph.constants.items()}
        self.known = set(graph.constants)
        #: The names of the operations that cannot be written, by their type and the reason.
        self.refused: dict[tuple[str, str], list[str]] = defaultdict(list)

    def value(self, name: str) -> Value:
        return self.values[name] if name in self.values else Value.plain(constant(self.examples[name]))

    def lower(self, body: Body) -> None:
        for operation in body.operations:
            try:
                if operation.kind == "If":
                    self._choose(operation)
                elif not self._run(operation):
                    self._lower(operation)
            except Unsupported as error:
                self._refuse(operation, str(error))

    def _run(self, operation: qcore.Operation) -> bool:
        """Make an operation's examples. Say whether they are exact."""
        self._require_examples(operation.reads)
        feed = {name: self.examples[name] for name in operation.reads if name not in self.graph.constants}
        names = [name for name in operation.outputs if name]
        sized = operation.kind in ("Shape", "Size")
        exact = sized or (self.known.issuperset(operation.reads) and operation.kind not in _RANDOM)
        if not exact and operation.kind not in LOWERINGS:
            self.refused[operation.kind, ""].append(operation.name)
        if operation.bodies:
            results = list(self.executor.run(feed, names).values()) if exact else []
        else:
            results = self._apply(operation, exact)
        if not all(isinstance(result, torch.Tensor) for result in results):
            raise Unsupported("its outputs must be tensors of numbers" if operation.kind in LOWERINGS else "")
        self.examples.update(zip(names, results, strict=False))
        if exact or (results and not any(result.numel() for result in results)):
            self.known.update(names)
            return True
        return False

    def _require_examples(self, names: Iterable[str]) -> None:
        if not all(name in self.examples for name in names):
            raise Unsupported("")  # it follows an operation that was refused

    def _apply(self, operation: qcore.Operation, exact: bool) -> list[torch.Tensor]:
        inputs = [self.examples[name] if name else None for name in operation.inputs]
        quantizers = [self.config.input(operation, index) if exact else None for index in range(len(inputs))]
        # Zeros would make an integer division fail.
        if operation.kind in ("Div", "Mod") and operation.inputs[1] not in self.known:
            inputs[1] = torch.ones_like(self.examples[operation.inputs[1]])
        inputs = [q(value) if q and value is not None else value for q, value in zip(quantizers, inputs, strict=True)]
        try:
            results = self.executor.apply(operation, inputs)
        except qcore.InputError as error:
            raise Unsupported(f"with these input shapes, {error}" if operation.kind in LOWERINGS else "") from error
        return [result for name, result in zip(operation.outputs, results, strict=False) if name]

    def _lower(self, operation: qcore.Operation) -> None:
        if operation.outputs[0] in self.values:  # the layer before it took it in
            return
        if operation.kind not in LOWERINGS:
            raise Unsupported("")
        self._check_types(operation)
        if lacks_four_bit_kernel(self.config, operation):
            raise Unsupported("its kernel takes no 4-bit weights")
        add = bias_add(self.graph, operation)
        grid, first = self._grid(operation, add or operation), len(self.program.operators)
        node = Node(
            operation,
            self.program,
            self.config,
            self.executor,
            self.values,
            self.examples,
            self.known,
            grid,
            self.integer_io,
        )
        results = LOWERINGS[operation.kind](node)
        made = {tensor for operator in self.program.operators[first:] for tensor in operator.outputs}
        results = [results] if isinstance(results, Value) else results
        for name, value in zip((add or operation).outputs, results, strict=False):
            if name:
                value = value.holding(self.program.convert(value.tensor, grid or value.tensor.grid))
                self.values[name] = value
                # `verify` finds the model's values by these names.
                tensor = value.tensor.unreshaped
                if tensor in made or (grid and not self.config.input(operation) and tensor.producer):
                    tensor.name = name

    def _check_types(self, operation: qcore.Operation) -> None:
        for name in filter(None, (*operation.inputs, *operation.outputs)):
            example = self.examples[name]
            if name not in self.known and (example.dtype not in TYPES or example.dtype == torch.float16):
                raise Unsupported(f"it computes in {str(example.dtype).removeprefix('torch.')}")
            if example.ndim > HIGHEST_RANK and operation.kind not in _ANY_RANK:
                raise Unsupported(f"its tensors may have {HIGHEST_RANK} axes at most")

    def _grid(self, operation: qcore.Operation, last: qcore.Operation) -> Grid | None:
        """The grid of an integer operation's output, which is that of the last activation fused into it."""
        first = self.values.get(operation.input(0))
        fused = first and first.tensor.grid and not self.config.source(self.graph, operation.inputs[0])
        if not fused and self.config.mode(self.graph, operation) != "integer":
            return None
        if (quantizer := output_quantizer(self.graph, self.config, last)) is None:
            raise Unsupported("an integer kernel needs a quantizer on its output; quantize for this backend")
        return grid_of(quantizer)

    def _refuse(self, operation: qcore.Operation, reason: str) -> None:
        """Note it, and carry on with stand-ins for its outputs, so that all are listed at once."""
        if reason:
            self.refused[operation.kind, reason].append(operation.name)
        elif operation.kind not in (*LOWERINGS, "If", "Shape", "Size") and not self.known.issuperset(operation.reads):
            names = self.refused[operation.kind, ""]
            if operation.name not in names:
                names.append(operation.name)
        for name in operation.outputs:
            if name in self.examples:
                self.values[name] = Value.plain(Tensor(tuple(self.examples[name].shape), self.examples[name].dtype))

    def _choose(self, operation: qcore.Operation) -> None:
        self._require_examples(operation.reads)
        branches = operation.attributes["then_branch"], operation.attributes["else_branch"]
        condition = operation.inputs[0]
        if condition in self.known:
            branch = branches[not self.examples[condition].item()]
            self.lower(branch)
            self._pass_on(branch, operation)
            for name, inner in zip(operation.outputs, branch.outputs, strict=True):
                if inner in self.values:
                    self.values[name] = self.values[inner]
                if inner in self.known:
                    self.known.add(name)
            return
        read = [name for name in operation.reads if name not in self.known]
        then, otherwise = (self._branch(branch, read) for branch in branches)
        if [tensor.shape for tensor in then.outputs] != [tensor.shape for tensor in otherwise.outputs]:
            raise Unsupported("its branches must give the same shapes")
        self._pass_on(branches[0], operation)
        outputs = [Tensor(tensor.shape, tensor.dtype) for tensor in then.outputs]
        inputs = [self.values[name].tensor for name in (condition, *read)]
        self.program.add("IF", inputs, outputs, thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
        self.values.update(zip(operation.outputs, map(Value.plain, outputs), strict=True))

    def _pass_on(self, branch: Body, operation: qcore.Operation) -> None:
        self._require_examples(branch.outputs)
        self.examples.update(zip(operation.outputs, (self.examples[name] for name in branch.outputs), strict=True))

    def _branch(self, body: Body, read: Sequence[str]) -> Program:
        outer = self.program, self.values
        self.program, self.values = Program(), {}
        try:
            for name in read:
                value = outer[1][name]
                self.program.inputs.append(Tensor(value.tensor.shape, value.tensor.dtype, value.tensor.grid))
                self.values[name] = value.holding(self.program.inputs[-1])
            self.lower(body)
            self._require_examples(body.outputs)
            results = (arranged(self.program, self.value(name)) for name in body.outputs)
            self.program.finish([self.program.convert(result, None) for result in results])
            return self.program
        finally:
            self.program, self.values = outer
