"""LSTM, GRU and RNN: three cells, and one loop that unrolls any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.operators import activations as functions
from qcore.builtin.operators.operands import check_known, same_device

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
#: From one step's projected input and the state, hidden part first, to the next state.
Cell = Callable[[Tensor, State], State]

#: Each with the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "sigmoid": (torch.sigmoid, ()),
    "tanh": (torch.tanh, ()),
    "relu": (torch.relu, ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "elu": (functions.elu, ("alpha",)),
    "leakyrelu": (functions.leaky_relu, ("alpha",)),
    "hardsigmoid": (functions.hard_sigmoid, ("alpha", "beta")),
}


@dataclass(frozen=True)
class _Recurrent:
    """The inputs, in ONNX's order, and the attributes that the three operators share."""

    x: Tensor
    weight: Tensor
    recurrence: Tensor
    bias: Tensor | None = None
    lengths: Tensor | None = None
    initial_h: Tensor | None = None
    initial_c: Tensor | None = None
    peepholes: Tensor | None = None
    _: KW_ONLY
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0

    @classmethod
    def of(cls, inputs: Sequence[Any], attributes: dict[str, Any]) -> _Recurrent:
        check_known(attributes, (field.name for field in fields(cls) if field.kw_only))
        return cls(*inputs, **attributes)

    def functions(self, *defaults: str) -> list[list[Activation]]:
        """The activations of each direction."""
        supplies = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        found: list[Activation] = []
        for name in self.activations or defaults * 2:
            if name.lower() not in _ACTIVATIONS:
                raise NotImplementedError(f"the activation {name}")
            function, parameters = _ACTIVATIONS[name.lower()]
            found.append(partial(function, **{key: supplies[key].pop(0) for key in parameters if supplies[key]}))
        return [found[: len(defaults)], found[len(defaults) :]]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def unroll(self, cell: Callable[[int], Cell], bias: Tensor | None, *first: Tensor | None) -> State:
        """Every step's hidden state, then each part of the last state. `cell` gives the cell of a direction."""
        x, initial, width = self.x, list(first), self.recurrence.shape[2]
        if self.layout:
            x, initial = x.transpose(0, 1), [part if part is None else part.transpose(0, 1) for part in initial]
        runs = []
        for side in range(len(self.weight)):
            # The input's share of the gates does not depend on the state, so all steps take one product.
            projected = torch.nn.functional.linear(x, self.weight[side], None if bias is None else bias[side])
            state = tuple(x.new_zeros(x.shape[1], width) if part is None else part[side] for part in initial)
            runs.append(_sweep(cell(side), projected, state, self.lengths, side == 1 or self.direction == "reverse"))
        sequences, *finals = zip(*runs, strict=True)
        y = torch.stack(sequences, 1)
        return (y.permute(2, 0, 1, 3) if self.layout else y, *(torch.stack(part, self.layout) for part in finals))


def _sweep(cell: Cell, projected: Tensor, state: State, lengths: Tensor | None, backwards: bool) -> State:
    steps = list(enumerate(projected.unbind()))
    hidden = []
    for time, step in reversed(steps) if backwards else steps:
        following = cell(step, state)
        if lengths is None:
            state = following
            hidden.append(state[0])
        else:
            live = (time < lengths)[:, None]
            state = tuple(torch.where(live, new, old) for new, old in zip(following, state, strict=True))
            hidden.append(torch.where(live, state[0], 0))
    if lengths is not None:  # ONNX Runtime ends an empty sequence in zeros, not in its initial state
        state = tuple(torch.where(lengths[:, None] > 0, part, 0) for part in state)
    return (torch.stack(hidden[::-1] if backwards else hidden), *state)


def _summed(bias: Tensor | None) -> Tensor | None:
    """The input's and the state's biases as one."""
    return None if bias is None else bias.unflatten(1, (2, -1)).sum(1)


@same_device
def rnn(*inputs: Tensor | None, **attributes: Any) -> State:
    layer = _Recurrent.of(inputs, attributes)

    def cell(side: int) -> Cell:
        (f,), r = layer.functions("tanh")[side], layer.recurrence[side].t()
        return lambda step, state: (f(layer.clipped(torch.addmm(step, state[0], r))),)

    return layer.unroll(cell, _summed(layer.bias), layer.initial_h)


@same_device
def gru(*inputs: Tensor | None, linear_before_reset: int = 0, **attributes: Any) -> State:
    layer = _Recurrent.of(inputs, attributes)
    directions, _, width = layer.recurrence.shape
    bias = layer.x.new_zeros(directions, 6 * width) if layer.bias is None else layer.bias
    input_bias, state_bias = bias.chunk(2, 1)

    def cell(side: int) -> Cell:
        f, g = layer.functions("sigmoid", "tanh")[side]
        r_gates, r_new = layer.recurrence[side].t().split(2 * width, 1)
        b_gates, b_new = state_bias[side].split(2 * width)

        def advance(step: Tensor, state: State) -> State:
            (h,), (gates, new) = state, step.split_with_sizes([2 * width, width], 1)
            update, reset = f(layer.clipped(gates + torch.addmm(b_gates, h, r_gates))).chunk(2, 1)
            if linear_before_reset:
                new = torch.addcmul(new, reset, torch.addmm(b_new, h, r_new))
            else:
                new = new + torch.addmm(b_new, reset * h, r_new)
            return (torch.lerp(g(layer.clipped(new)), h, update),)

        return advance

    return layer.unroll(cell, input_bias, layer.initial_h)


@same_device
def lstm(*inputs: Tensor | None, input_forget: int = 0, **attributes: Any) -> State:
    layer = _Recurrent.of(inputs, attributes)

    def cell(side: int) -> Cell:
        (f, g, h), r = layer.functions("sigmoid", "tanh", "tanh")[side], layer.recurrence[side].t()
        peeps = None if layer.peepholes is None else layer.peepholes[side].chunk(3)

        def gate(index: int, value: Tensor, memory: Tensor) -> Tensor:
            return f(layer.clipped(value if peeps is None else torch.addcmul(value, peeps[index], memory)))

        def advance(step: Tensor, state: State) -> State:
            hidden, memory = state
            admit, emit, keep, new = torch.addmm(step, hidden, r).chunk(4, 1)
            admit = gate(0, admit, memory)
            keep = 1 - admit if input_forget else gate(2, keep, memory)
            memory = torch.addcmul(keep * memory, admit, g(layer.clipped(new)))
            return gate(1, emit, memory) * h(memory), memory

        return advance

    return layer.unroll(cell, _summed(layer.bias), layer.initial_h, layer.initial_c)
