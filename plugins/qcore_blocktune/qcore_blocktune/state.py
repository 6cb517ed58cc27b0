"""All that tuning can change in a config, as a flat table that can be compared, stored and put back."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from qcore import Operation, QuantConfig
from qcore.execute import put_aside

#: An operation's name; "input", "output" or "bias"; a position on that side; and a field of the quantizer there.
Key = tuple[str, str, int, str]
State = dict[Key, Tensor | None]

_FIELDS = ("scale", "zero_point", "codes")


def capture(config: QuantConfig, operations: Iterable[Operation]) -> State:
    """What belongs to some operations. Tensors are replaced and never changed, so nothing needs copying."""
    state: State = {}
    for operation in operations:
        state[operation.name, "bias", 0, "correction"] = config.corrections.get(operation.name)
        sides = ("input", config.input, operation.inputs), ("output", config.output, operation.outputs)
        for side, find, values in sides:
            for position in range(len(values)):
                if quantizer := find(operation, position):
                    state |= {(operation.name, side, position, field): getattr(quantizer, field) for field in _FIELDS}
    return state


def changes(old: State, new: State) -> State:
    """What leads from one state to the other. Codes that neither NumPy nor pickle holds, as FP8, become float32."""
    changed = {key: new.get(key) for key in old | new if old.get(key) is not new.get(key)}
    plain = (torch.int8, torch.uint8, torch.int16)
    return {key: part if part is None or part.dtype in plain else part.float() for key, part in changed.items()}


def apply(config: QuantConfig, changed: State) -> None:
    for (name, side, position, field), tensor in changed.items():
        if side != "bias":
            quantizer = (config.input if side == "input" else config.output)(name, position)
            assert quantizer is not None
            if field == "codes" and tensor is not None and tensor.dtype != quantizer.spec.dtype:
                tensor = tensor.to(quantizer.spec.dtype)  # `changes` has widened them
            setattr(quantizer, field, tensor)
        elif tensor is None:
            config.corrections.pop(name, None)
        else:
            config.corrections[name] = tensor


def put_on_disk(config: QuantConfig, changed: State) -> None:
    for name, side, position, field in changed:
        if side == "input":
            quantizer = config.input(name, position)
            setattr(quantizer, field, put_aside(getattr(quantizer, field)))
