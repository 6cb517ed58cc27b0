"""Writing `forward`."""

from __future__ import annotations

from qcore import Graph, InputError, Operation
from qcore.graph import Body
from qcore_fxfront import trees
from qcore_fxfront.notes import interface
from qcore_fxfront.source.expressions import expression
from qcore_fxfront.source.layers import Submodule, as_layer, call
from qcore_fxfront.source.members import Members
from qcore_fxfront.source.statements import Statements
from qcore_fxfront.source.values import Values
from qcore_fxfront.source.words import GLOBALS, identifier, literal

_BY_ATTRIBUTE = ("record", "namedtuple")


def _hint(operation: Operation) -> str:
    word = operation.name.rpartition(".")[2].partition("@")[0]
    return "x" if not word[:1].isalpha() or word in GLOBALS else word


class Forward:
    def __init__(self, graph: Graph, members: Members) -> None:
        self._graph, self._members, self._statements = graph, members, Statements()
        self._values = Values(graph, self._statements, members.stored)
        rank = self._values.shapes.rank
        found = ((op, as_layer(graph, op, rank(op.input(0)))) for op in graph.walk())
        # Layers come first, so that they get the names that they had.
        self.layers = {op: (layer, members.layer(op.name, layer)) for op, layer in found if layer}
        self._followers = {layer.follower for layer, _ in self.layers.values()}

    def lines(self) -> list[str]:
        notes, names = interface(self._graph), list[str]()
        for name, tree in notes.arguments:
            names.append(identifier(name, {*GLOBALS, *names}))
            self._unpack(tree, names[-1])
        self._body(self._graph)
        self._statements.add(f"return {self._pack(notes.result)}")
        lines = self._statements.lines(names)
        if any("device=device" in line for line in lines):
            first = next(iter(self._graph.inputs))
            lines.insert(0, f"device = {self._values.tensors[first]}.device")
        parameters, optional = [], True
        for name, (_, (kind, content)) in zip(names[::-1], notes.arguments[::-1], strict=True):
            optional &= kind == "value"
            parameters.append(f"{name}={literal(content)}" if optional else name)
        return [f"def forward({', '.join(['self', *parameters[::-1]])}):", *(f"    {line}" for line in lines)]

    def _unpack(self, tree: trees.Tree, text: str) -> None:
        kind, content = tree
        if kind == "tensor":
            self._values.tensors[content] = text
        elif kind != "value":
            for key, inner in content:
                item = f"getattr({text}, {literal(key)})" if kind in _BY_ATTRIBUTE else f"{text}[{literal(key)}]"
                self._unpack(inner, item)

    def _pack(self, tree: trees.Tree) -> str:
        kind, content = tree
        if kind in ("tensor", "value"):
            return self._values.tensor(content) if kind == "tensor" else literal(content)
        keys, items = [key for key, _ in content], [self._pack(inner) for _, inner in content]
        joined = ", ".join(items)
        if kind == "namedtuple":
            return f'namedtuple("Output", {literal(keys)}, rename=True)({joined})'
        if kind in ("list", "tuple"):
            return f"[{joined}]" if kind == "list" else f"({joined}{',' * (len(items) == 1)})"
        pairs = ", ".join(f"{literal(key)}: {item}" for key, item in zip(keys, items, strict=True))
        return f"Record({{{pairs}}})" if kind == "record" else f"{{{pairs}}}"

    def _body(self, body: Body) -> None:
        for operation in body.operations:
            if operation in self.layers:
                layer, attribute = self.layers[operation]
                data = self._values.tensor(operation.inputs[1 if operation.kind == "Gather" else 0])
                targets = self._targets(layer.follower or operation, _hint(operation))
                self._statements.add(f"{attribute.expression}({data})", targets, pinned=True)
            elif operation.bodies:
                self._branch(operation)
            elif operation not in self._followers and not self._values.follow_sizes(operation):
                text = expression(operation, self._values) or self._generic(operation)
                self._statements.add(text, self._targets(operation, _hint(operation)))

    def _targets(self, operation: Operation, hint: str) -> list[str]:
        variables = [self._statements.variable(hint) for _ in operation.outputs]
        self._values.tensors.update(zip(operation.outputs, variables, strict=True))
        return variables

    def _generic(self, operation: Operation) -> str:
        attributes = [operation.attributes] if operation.attributes else []
        opset, outputs = self._graph.opsets[operation.domain], len(operation.outputs)
        constructor = call("Operator", operation.kind, *attributes, opset=(opset, 18), outputs=(outputs, 1))
        inputs = ", ".join(map(self._values.tensor, operation.inputs))
        # Under its own name, an LSTM would take the place of the container of its weights.
        name = f"{operation.name}.run" if operation.kind in ("LSTM", "GRU", "RNN") else operation.name
        return f"{self._members.layer(name, Submodule(constructor)).expression}({inputs})"

    def _branch(self, operation: Operation) -> None:
        if operation.kind != "If":
            raise InputError(
                f'the {operation.kind} "{operation.name}" cannot be written as a module; '
                "qcore.quantize and the result's run and export handle it"
            )
        statements, targets = self._statements, self._targets(operation, "chosen")
        test = self._values.tensor(operation.inputs[0])
        for line, key in ((f"if {test}:", "then_branch"), ("else:", "else_branch")):
            statements.add(line)
            statements.depth += 1
            self._body(body := operation.attributes[key])
            statements.add(", ".join(map(self._values.tensor, body.outputs)), targets, pinned=True)
            statements.depth -= 1
