"""The graph, and the edits that keep its indexes right."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from qcore.errors import InputError, suggest
from qcore.graph import paging
from qcore.graph.annotations import Annotations, Exact
from qcore.graph.operation import Body, Operation, ValueType


class Graph(Body):
    """A model in ONNX's vocabulary.

    Values and operations have names that are unique across the main graph and all bodies, and all constants live in
    one table. So every lookup and edit here works on an operation at any depth. A constant is replaced, never changed
    in place: copies of a graph share their tensors.
    """

    def __init__(
        self,
        inputs: Mapping[str, ValueType] | None = None,
        outputs: Mapping[str, ValueType] | None = None,
        *,
        opset: int = 18,
        name: str = "model",
    ) -> None:
        super().__init__(dict(inputs or {}), dict(outputs or {}), name)
        #: Every constant, by name.
        self.constants: dict[str, Tensor] = {}
        #: The version of each domain; "" is ONNX's own.
        self.opsets: dict[str, int] = {"": opset}
        #: What earlier steps have noted for later ones.
        self.annotations = Annotations()
        #: The paths of ONNX Runtime libraries of custom operators. They are never saved, nor read from a file.
        self.custom_ops: tuple[str, ...] = ()
        #: A plugin's own JSON data, under its name, which nothing else reads. It is saved with a run.
        self.metadata: dict[str, Any] = {}
        #: The files this was read from, which no export may overwrite.
        self.sources: tuple[Path, ...] = ()
        #: What a saved run knows those files by, wherever they are now.
        self.source_stamps: frozenset[str] = frozenset()
        #: The size of the float model as the user has it, without its attachments. Where it is 0, `load` works it out.
        self.source_bytes = 0
        #: The files that travel with the model, such as its tokenizer, by relative name. A saved run holds them.
        self.attachments: dict[str, bytes | memoryview] = {}
        #: The parts of the user's model that this graph lacks, as phrases for the summary: "the vision tower".
        self.left_out: list[str] = []
        #: Each `ReaderEntry` that the frontend brought along, such as the model's own tokenizer.
        self.readers: tuple[Any, ...] = ()
        #: Declared types that ONNX cannot infer: those of the outputs of custom operators.
        self.declared: dict[str, ValueType] = {}
        #: The rest of the ONNX model, serialized and passed through: functions, metadata, documentation.
        self.envelope = b""
        self._named: dict[str, Operation] = {}
        self._owners: dict[Operation, Body] = {}
        self._producers: dict[str, Operation] = {}
        self._consumers: dict[str, dict[Operation, None]] = {}
        self._reserved: set[str] = set()
        self._body_outputs: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    @property
    def opset(self) -> int:
        """The version of ONNX's own operators."""
        return self.opsets[""]

    def __getitem__(self, name: str) -> Operation:
        """The operation of that name."""
        if name not in self._named:
            raise InputError(f'no operation is named "{name}"{suggest(name, self._named)}')
        return self._named[name]

    def __contains__(self, operation: Operation | str) -> bool:
        return operation in (self._named if isinstance(operation, str) else self._owners)

    def producer(self, value: str) -> Operation | None:
        """The operation that computes a value; None for an input or a constant."""
        return self._producers.get(value)

    def consumers(self, value: str) -> list[Operation]:
        """The operations, at any depth, that have this value as an input."""
        return list(self._consumers.get(value, ()))

    def fan_out(self, value: str) -> int:
        """How many operations read the value, without listing them."""
        return len(self._consumers.get(value, ()))

    def is_output(self, value: str) -> bool:
        """Whether the value leaves the graph or one of its bodies."""
        return value in self.outputs or value in self._body_outputs

    def sole_consumer(self, value: str, *kinds: str) -> Operation | None:
        """The value's only reader, if it is of one of `kinds` (or any), in the same body, and nothing else sees it."""
        readers = self._consumers.get(value, {})
        if len(readers) != 1 or self.is_output(value):
            return None
        (reader,), source = readers, self.producer(value)
        nearby = source is None or self.owner(source) is self.owner(reader)
        return reader if nearby and (not kinds or reader.kind in kinds) else None

    def constant(self, operation: Operation, index: int) -> Tensor | None:
        """An input's tensor, if that input is there and constant."""
        return self.constants.get(operation.input(index))

    def weight_bytes(self) -> int:
        """The memory that the constants take. A tied one counts once."""
        return sum(size for _, size in {(tensor.data_ptr(), tensor.nbytes) for tensor in self.constants.values()})

    def size_to_compare(self, output: Path) -> int:
        """The bytes of the user's model, with those of its attachments that an output has too."""
        shared = (content for name, content in self.attachments.items() if (output / name).is_file())
        return (self.source_bytes or self.weight_bytes()) + sum(map(len, shared))

    def owner(self, operation: Operation) -> Body:
        """The body that holds an operation; the graph itself at the top level."""
        return self._owners[operation]

    def unique_name(self, hint: str) -> str:
        """Reserve a value name that nothing has: `hint`, with a number if need be."""
        name = hint
        while not name or self._is_taken(name):
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._reserved.add(name)
        return name

    def _is_taken(self, name: str) -> bool:
        return any(name in names for names in (self._reserved, self.constants, self.inputs, self.outputs))

    def add(
        self,
        type: str,
        inputs: Sequence[str | Tensor],
        outputs: Sequence[str] | int = 1,
        *,
        name: str = "",
        domain: str = "",
        before: Operation | None = None,
        after: Operation | None = None,
        into: Body | None = None,
        **attributes: Any,
    ) -> Operation:
        """Insert a new operation next to another, or else at the end of `into` or of the graph.

        A tensor among the inputs becomes a constant. `outputs` gives their names, or how many to name.
        """
        hint = name or type
        names = tuple(item if isinstance(item, str) else self.add_constant(f"{hint}_in", item) for item in inputs)
        if isinstance(outputs, int):
            outputs = [self.unique_name(f"{hint}_out") for _ in range(outputs)]
        operation = Operation(type, names, tuple(outputs), attributes, name, domain)
        return self.insert(operation, before=before, after=after, into=into)

    def insert(
        self,
        operation: Operation,
        *,
        before: Operation | None = None,
        after: Operation | None = None,
        into: Body | None = None,
    ) -> Operation:
        """Insert an operation as `add` does. A missing or taken name is replaced."""
        for value in operation.outputs:
            if value in self._producers:
                raise InputError(f'the value "{value}" already has a producer, "{self._producers[value].name}"')
        hint = operation.name or operation.type
        operation.name = hint
        while operation.name in self._named:
            self._suffixes[hint] += 1
            operation.name = f"{hint}_{self._suffixes[hint]}"
        neighbour = before or after
        body = self.owner(neighbour) if neighbour else into or self
        body._link(operation, after or body._previous[before])
        self._named[operation.name], self._owners[operation] = operation, body
        self.opsets.setdefault(operation.domain, 1)
        for inner in operation.bodies:
            self._reserved.update(inner.inputs, inner.outputs)
            self._body_outputs.update(inner.outputs)
        self._index(operation)
        return operation

    def remove(self, operation: Operation) -> None:
        """Take an operation out, with its bodies. Whatever read its outputs needs another producer."""
        for body in operation.bodies:
            self._body_outputs.difference_update(body.outputs)
            for inner in body.operations:
                self.remove(inner)
        self._unindex(operation)
        self._owners.pop(operation)._unlink(operation)
        del self._named[operation.name]

    def rewire(
        self, operation: Operation, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
    ) -> None:
        """Give an operation other inputs, other outputs, or both."""
        self._unindex(operation)
        operation.inputs = operation.inputs if inputs is None else tuple(inputs)
        operation.outputs = operation.outputs if outputs is None else tuple(outputs)
        self._index(operation)

    def replace(self, operation: Operation, type: str, inputs: Sequence[str | Tensor], **attributes: Any) -> None:
        """Make an operation without bodies compute its outputs another way. It keeps its name and its place."""
        hint = f"{operation.name}_in"
        operation.type, operation.domain, operation.attributes = type, "", attributes
        self.rewire(operation, [item if isinstance(item, str) else self.add_constant(hint, item) for item in inputs])

    def approximate(self, operation: Operation, type: str, domain: str = "", **attributes: Any) -> None:
        """Note that an operation only stands in for this operator, which is what then runs wherever no config does."""
        exact = Exact(type=type, domain=domain, attributes=attributes)
        self.annotations.approximated = self.annotations.approximated | {operation.name: exact}

    def move(self, operation: Operation, *, before: Operation) -> None:
        """Put an operation, with its bodies, just before another at any depth."""
        self._owners[operation]._unlink(operation)
        body = self._owners[operation] = self.owner(before)
        body._link(operation, body._previous[before])

    def set_input(self, operation: Operation, index: int, value: str) -> None:
        """Make one input of an operation another value."""
        inputs = [operation.input(position) for position in range(max(index + 1, len(operation.inputs)))]
        inputs[index] = value
        self.rewire(operation, inputs)

    def add_constant(self, hint: str, tensor: Tensor) -> str:
        """Store a tensor under a new name like `hint`, and return that."""
        name = self.unique_name(hint)
        self.constants[name] = tensor
        return name

    def set_constant(self, operation: Operation, index: int, tensor: Tensor) -> None:
        """Make one input of one operation this tensor. Other uses of the old constant keep the old one."""
        name = operation.input(index)
        paging.release(self.constants.get(name))
        private = len(self._consumers.get(name, ())) == 1 and operation.inputs.count(name) == 1
        if name in self.constants and private and not self.is_output(name):
            self.constants[name] = tensor
        else:
            self.set_input(operation, index, self.add_constant(name or f"{operation.name}_in{index}", tensor))

    def replace_uses(self, old: str, new: str) -> None:
        """Make every operation that reads `old` read `new`. Outputs of the graph keep their names."""
        for reader in self.consumers(old):
            self.rewire(reader, (new if name == old else name for name in reader.inputs))

    def bypass(self, operation: Operation, value: str | None = None) -> None:
        """Remove an operation whose first output equals `value` (by default its first input), keeping output names."""
        value, result = value or operation.inputs[0], operation.outputs[0]
        source, grids = self.producer(value), self.annotations.grids
        if both := [*grids.get(value, ()), *grids.get(result, ())]:  # either name may be the one that stays
            self.annotations.grids = grids | {value: both, result: both}
        if not self.is_output(result):
            self.replace_uses(result, value)
            self.remove(operation)
        elif source and self.owner(source) is self.owner(operation) and not self.is_output(value):
            self.remove(operation)
            self.rewire(source, outputs=(result if name == value else name for name in source.outputs))
            self.replace_uses(value, result)
            if value in self.declared:
                self.declared[result] = self.declared.pop(value)
        else:
            operation.type, operation.domain, operation.attributes = "Identity", "", {}
            self.rewire(operation, [value], [result])

    def prune(self) -> None:
        """Drop the operations and constants that no output depends on."""
        for operation in reversed(self.walk()):
            if not any(self.is_used(value) for value in operation.outputs):
                self.remove(operation)
        for name in [name for name in self.constants if not self.is_used(name)]:
            del self.constants[name]

    def is_used(self, value: str) -> bool:
        """Whether anything reads the value, or it is an output."""
        return bool(self._consumers.get(value)) or self.is_output(value)

    def copy(self) -> Graph:
        """An independent graph with the same names, sharing the constants' tensors."""
        twin = Graph(self.inputs, self.outputs, name=self.name)
        twin.constants, twin.opsets = dict(self.constants), dict(self.opsets)
        twin.annotations, twin.custom_ops = replace(self.annotations), self.custom_ops
        twin.metadata, twin.declared = dict(self.metadata), dict(self.declared)
        twin.attachments, twin.source_bytes = dict(self.attachments), self.source_bytes
        twin.left_out, twin.source_stamps = list(self.left_out), self.source_stamps
        twin.sources, twin.readers, twin.envelope = self.sources, self.readers, self.envelope
        pending: list[tuple[Body, Body]] = [(self, twin)]
        while pending:
            source, destination = pending.pop()
            for operation in source.operations:
                attributes = dict(operation.attributes)
                for key, value in attributes.items():
                    if isinstance(value, Body):
                        attributes[key] = Body(dict(value.inputs), dict(value.outputs), value.name)
                        pending.append((value, attributes[key]))
                twin.insert(replace(operation, attributes=attributes), into=destination)
        return twin

    def _index(self, operation: Operation) -> None:
        for value in filter(None, operation.inputs):
            self._consumers.setdefault(value, {})[operation] = None
        self._producers.update((value, operation) for value in operation.outputs if value)
        self._reserved.update(operation.outputs)

    def _unindex(self, operation: Operation) -> None:
        for value in filter(None, operation.inputs):
            self._consumers[value].pop(operation, None)
        for value in operation.outputs:
            if self._producers.get(value) is operation:
                del self._producers[value]

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self._named)} operations, opset {self.opset}>"

    def __str__(self) -> str:
        return self._dump(self)

    def _dump(self, body: Body) -> str:
        lines = []
        for operation in body.operations:
            arguments = [self._describe(name) for name in operation.inputs]
            arguments += [f"{k}={v!r}" for k, v in operation.attributes.items() if not isinstance(v, Body)]
            lines.append(
                f"{', '.join(operation.outputs)} = {operation.kind}({', '.join(arguments)})  # {operation.name}"
            )
            lines += [textwrap.indent(self._dump(inner), "  ") for inner in operation.bodies]
        lines.append(f"return {', '.join(body.outputs)}")
        inputs = ", ".join(f"{name}: {kind}" for name, kind in body.inputs.items())
        return f"{body.name}({inputs}):\n" + textwrap.indent("\n".join(lines), "  ")

    def _describe(self, value: str) -> str:
        tensor = self.constants.get(value)
        return value if tensor is None else f"{value}: {ValueType(tensor.dtype, tuple(tensor.shape))}"
