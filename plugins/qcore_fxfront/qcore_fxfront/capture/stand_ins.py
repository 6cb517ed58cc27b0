"""Operators that take the place of torch's own while a module is traced.

torch.export unrolls a recurrent layer to learn its shapes, which fixes the sequence length. And as a Dropout in eval
mode returns its very input, the trace would put the input's other readers behind it too.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qcore_fxfront.lowering.layers import idle_dropout
from qcore_fxfront.lowering.sequences import recurrent

_CELLS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
DROPOUTS = {
    functional.dropout: "Dropout",
    functional.dropout1d: "Dropout1d",
    functional.dropout2d: "Dropout2d",
    functional.dropout3d: "Dropout3d",
    functional.alpha_dropout: "AlphaDropout",
    functional.feature_alpha_dropout: "FeatureAlphaDropout",
}
#: Identity stands for a layer of the user's that acts only in training.
DROPOUT_LAYERS = frozenset({*DROPOUTS.values(), "Identity"})


class StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]  # torch.export would take it for a constant
            return args[0].detach()
        if func in DROPOUTS:
            given = inspect.signature(func).bind(*args, **kwargs)
            given.apply_defaults()
            x, p, training = given.args[:3]
            if not training:
                return idle_dropout(x, float(p), DROPOUTS[func])
        if func in _CELLS and not kwargs and (result := recurrent(func.__name__, *args)) is not NotImplemented:
            return result
        return func(*args, **kwargs)
