"""LSTM, GRU and RNN: three cells, and one loop that unrolls any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcore.builtin.operators import activations as functions
from qcore.builtin.operators.operands import same_device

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
class _Settings:
    """The attributes that the three operators share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int = 0
    layout: int = 0

    @classmethod
    def of(cls, attributes: dict[str, Any]) -> _Settings:
        if unknown := attributes.keys() - {field.name for field in fields(cls)}:
            raise NotImplementedError(f"the attributes {unknown}")
        return cls(**attributes)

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

    def unroll(
        self,
        cell: Callable[[int], Cell],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        width: int,
    ) -> State:
        """Every step's hidden state, then each part of the last state. `cell` gives the cell of a direction."""
        if self.layout:
            x, initial = x.transpose(0, 1), [part if part is None else part.transpose(0, 1) for part in initial]
        runs = []
        for side in range(len(weight)):
            # The input's share of the gates does not depend on the state, so all steps take one product.
            projected = torch.nn.functional.linear(x, weight[side], None if bias is None else bias[side])
            state = tuple(x.new_zeros(x.shape[1], width) if part is None else part[side] for part in initial)
            runs.append(_sweep(cell(side), projected, state, lengths, side == 1 or self.direction == "reverse"))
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
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> State:
    layer = _Settings.of(attributes)

    def cell(side: int) -> Cell:
        (f,), r = layer.functions("tanh")[side], recurrence[side].t()
        return lambda step, state: (f(layer.clipped(torch.addmm(step, state[0], r))),)

    return layer.unroll(cell, x, weight, _summed(bias), lengths, [initial_h], recurrence.shape[2])


@same_device
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> State:
    layer, width = _Settings.of(attributes), recurrence.shape[2]
    input_bias, state_bias = (x.new_zeros(len(weight), 6 * width) if bias is None else bias).chunk(2, 1)

    def cell(side: int) -> Cell:
        f, g = layer.functions("sigmoid", "tanh")[side]
        r_gates, r_new = recurrence[side].t().split(2 * width, 1)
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

    return layer.unroll(cell, x, weight, input_bias, lengths, [initial_h], width)


@same_device
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> State:
    layer = _Settings.of(attributes)

    def cell(side: int) -> Cell:
        (f, g, h), r = layer.functions("sigmoid", "tanh", "tanh")[side], recurrence[side].t()
        peeps = None if peepholes is None else peepholes[side].chunk(3)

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

    return layer.unroll(cell, x, weight, _summed(bias), lengths, [initial_h, initial_c], recurrence.shape[2])
