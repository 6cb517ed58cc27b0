"""Loading weights as they come in checkpoints."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from qcore import InputError
from qcore.errors import listing
from qcore_fxfront import failures

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

_WRAPPERS = ("state_dict", "model", "model_state_dict")
#: What DataParallel, torch.compile and Lightning put before every key.
_PREFIXES = ("module.", "_orig_mod.", "model.")


def load_weights(module: nn.Module, checkpoint: Checkpoint) -> None:
    state = _read(Path(checkpoint).expanduser()) if isinstance(checkpoint, str | os.PathLike) else checkpoint
    while isinstance(state, Mapping) and (key := next((k for k in _WRAPPERS if isinstance(state.get(k), Mapping)), "")):
        state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"the state_dict is a {type(state).__name__}, not a mapping of names to tensors")
    own = module.state_dict(keep_vars=True)
    while state and own.keys().isdisjoint(state):
        if not (prefix := next((p for p in _PREFIXES if all(key.startswith(p) for key in state)), "")):
            break
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    # safetensors stores a tied weight once.
    loaded = {id(own[key]) for key in state if key in own}
    shapes = {key: list(value.shape) for key, value in own.items() if isinstance(value, Tensor)}
    faults = {
        "missing": [key for key in own if id(own[key]) not in loaded and not key.endswith("num_batches_tracked")],
        "extra": [key for key in state if key not in own],
        "of another shape": [
            f"{key} ({found}, not {shapes[key]})"
            for key in state
            if key in shapes and (found := list(getattr(state[key], "shape", ["no tensor"]))) != shapes[key]
        ],
    }
    if problems := [f"{fault}: {listing(keys, 8)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"the state_dict does not fit {type(module).__name__}; {'; '.join(problems)}")
    module.load_state_dict(state, strict=False)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f'the state_dict "{path}" does not exist')
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        return load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format raises its own kinds
        raise InputError(
            f'"{path}" is damaged, or holds more than tensors and plain data, which is never unpickled. '
            f"Save module.state_dict() alone. ({failures.summary(error)})"
        ) from error
