"""LSTM, GRU and RNN, unrolled. LiteRT's own keep their state inside the file, where ONNX's take it and give it."""

from __future__ import annotations

from collections.abc import Callable

import torch

from qcore_litert.file.program import Tensor, Unsupported, constant
from qcore_litert.lowering.layers import fully_connected, operands
from qcore_litert.lowering.layout import Value, arranged
from qcore_litert.lowering.node import Node

State = list[Tensor]
#: From one step's share of the gates and the state, hidden part first, to the next state.
Cell = Callable[[Tensor, State], State]
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


class _Direction:
    """The weights of one direction, and the cells that they make."""

    def __init__(self, node: Node, side: int) -> None:
        self.node, self.side, self.compute = node, side, node.program.compute
        _, self.rows, self.width = node.constant(2, "weight").shape
        self.biases = (node.constant(3, "bias")[side] if node.has(3) else torch.zeros(2 * self.rows)).chunk(2)

    def layer(self, index: int, first: int = 0, stop: int | None = None) -> Callable[[Tensor], Tensor]:
        """The product with some of the gates' rows of the input's weight, 1, or of the state's, 2."""
        rows, offset = range(self.rows)[first * self.width : stop and stop * self.width], self.side * self.rows
        cut, channels = slice(rows.start, rows.stop), slice(offset + rows.start, offset + rows.stop)
        weight = self.node.weight(index, lambda weights: weights[self.side, cut], channels=channels)
        shared: list[Tensor] = []

        def multiply(x: Tensor) -> Tensor:
            if not shared:
                shared.extend(operands(self.node, x, weight, self.biases[index - 1][cut], len(rows))[1:])
            return fully_connected(self.node, [x, *shared])

        return multiply

    def gates(self, values: Tensor, first: int, count: int = 1) -> Tensor:
        return self.node.program.slice(values, {1: range(first * self.width, (first + count) * self.width)})

    def rnn(self) -> Cell:
        recur = self.layer(2)
        return lambda step, state: [self.compute("TANH", self.compute("ADD", step, recur(state[0])))]

    def lstm(self) -> Cell:
        recur, compute = self.layer(2), self.compute

        def advance(step: Tensor, state: State) -> State:
            total = compute("ADD", step, recur(state[0]))
            opened = compute("LOGISTIC", self.gates(total, 0, 3))
            admit, emit, keep = (self.gates(opened, index) for index in range(3))
            new = compute("MUL", admit, compute("TANH", self.gates(total, 3)))
            memory = compute("ADD", compute("MUL", keep, state[1]), new)
            return [compute("MUL", emit, compute("TANH", memory)), memory]

        return advance

    def gru(self) -> Cell:
        recur_gates, recur_new, compute = self.layer(2, 0, 2), self.layer(2, 2), self.compute

        def advance(step: Tensor, state: State) -> State:
            (hidden,) = state
            opened = compute("LOGISTIC", compute("ADD", self.gates(step, 0, 2), recur_gates(hidden)))
            update, reset = self.gates(opened, 0), self.gates(opened, 1)
            if self.node.attribute("linear_before_reset"):
                recalled = compute("MUL", reset, recur_new(hidden))
            else:
                recalled = recur_new(compute("MUL", reset, hidden))
            new = compute("TANH", compute("ADD", self.gates(step, 2), recalled))
            return [compute("ADD", new, compute("MUL", update, compute("SUB", hidden, new)))]

        return advance


def recurrent(node: Node) -> list[Value]:
    _check(node)
    program, kind, batch_first = node.program, node.operation.kind, bool(node.attribute("layout"))
    outer = (1, 0, 2) if batch_first else (0, 1, 2)  # time or direction first, as they are worked on here
    x = arranged(program, node.input(), outer)
    (steps, batch, features), sides = x.shape, len(node.example(1))
    sequences, finals = [], []
    for side in range(sides):
        direction = _Direction(node, side)
        cell: Cell = getattr(direction, kind.lower())()
        width = direction.width
        projected = direction.layer(1)(program.reshape(x, (steps * batch, features)))
        state = [_initial(node, index, side, outer, (batch, width)) for index in ((5, 6) if kind == "LSTM" else (5,))]
        hidden = {}
        for time in range(steps)[:: -1 if side or node.attribute("direction") == "reverse" else 1]:
            state = cell(program.slice(projected, {0: range(time * batch, (time + 1) * batch)}), state)
            hidden[time] = state[0]
        sequence = program.concatenate([hidden[time] for time in range(steps)], 0)
        sequences.append(program.reshape(sequence, (steps, 1, batch, width)))
        finals.append([program.reshape(part, (1, batch, width)) for part in state])
    y = Value(program.concatenate(sequences, 1), (1, 2, 0, 3) if batch_first else (0, 1, 2, 3))
    return [y, *(Value(program.concatenate(parts, 0), outer) for parts in zip(*finals, strict=True))]


def _initial(node: Node, index: int, side: int, outer: tuple[int, ...], shape: tuple[int, int]) -> Tensor:
    if not node.has(index):
        return constant(torch.zeros(shape))
    states = arranged(node.program, node.input(index), outer)
    return node.program.reshape(node.program.slice(states, {0: range(side, side + 1)}), shape)


def _check(node: Node) -> None:
    usual = _ACTIVATIONS[node.operation.kind]
    if [name.lower() for name in node.attribute("activations", usual)] not in (usual, 2 * usual):
        raise Unsupported("it must have the default activations")
    if node.attribute("clip") or node.attribute("input_forget") or any(node.numbers(7, "peepholes")):
        raise Unsupported("it must have no clipping, coupled gates or peepholes")
    if set(node.numbers(4, "sequence lengths")) - {node.example(0).shape[node.attribute("layout", 0)]}:
        raise Unsupported("its sequences must all have the full length")
