"""All that tuning can change in a config, as a flat table that can be compared, stored and put back."""

from __future__ import annotations

import torch
from torch import Tensor

from qcore import QuantConfig

#: An operation's name; "input", "output" or "bias"; a position on that side; and a field of the quantizer there.
Key = tuple[str, str, int, str]
State = dict[Key, Tensor | None]

_FIELDS = ("scale", "zero_point", "codes")


def capture(config: QuantConfig) -> State:
    """Tensors are replaced and never changed, so nothing needs copying."""
    state: State = {(name, "bias", 0, "correction"): shift for name, shift in config.corrections.items()}
    for quantizer, ports in config.quantizers().items():
        state.update(((*ports[0], field), getattr(quantizer, field)) for field in _FIELDS)
    return state


def changes(old: State, new: State) -> State:
    """What must be applied to get from one state to the other."""
    return {key: new.get(key) for key in old | new if old.get(key) is not new.get(key)}


def portable(state: State) -> State:
    """With codes of the types that neither NumPy nor pickle can hold, such as FP8, widened to float32."""
    plain = (torch.int8, torch.uint8, torch.int16)
    return {key: tensor if tensor is None or tensor.dtype in plain else tensor.float() for key, tensor in state.items()}


def apply(config: QuantConfig, changed: State) -> None:
    for (name, side, position, field), tensor in changed.items():
        if side != "bias":
            quantizer = (config.input if side == "input" else config.output)(name, position)
            assert quantizer is not None
            if field == "codes" and tensor is not None:  # they may be `portable`
                tensor = tensor.to(quantizer.spec.dtype)
            setattr(quantizer, field, tensor)
        elif tensor is None:
            config.corrections.pop(name, None)
        else:
            config.corrections[name] = tensor


def restore(config: QuantConfig, state: State) -> None:
    apply(config, changes(capture(config), state))
