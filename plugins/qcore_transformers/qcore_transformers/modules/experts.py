"""A mixture of experts as two layers, in each of which every token meets the matrices that its router chose.

The results stay in the tokens' order, so those of a float and of a quantized model can be compared row by row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from qcore import Graph, Operation, WeightInput

DOMAIN, TYPE = "transformers", "Experts"
KIND = f"{DOMAIN}.{TYPE}"
#: The name under which transformers knows `_forward`.
IMPLEMENTATION = "qcore"


def multiply(x: Tensor, matrix_of: Callable[[int], Tensor], chosen: Tensor) -> Tensor:
    """[tokens, choices, outputs]. `x` has a row for each token, or for each of its choices."""
    chosen = chosen.to(x.device)
    experts, order = chosen.flatten().sort(stable=True)
    numbers, counts = experts.unique_consecutive(return_counts=True)
    rows = x[order // chosen.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[order]
    parts = zip(numbers.tolist(), rows.split(counts.tolist()), strict=True)
    products = torch.cat([torch.nn.functional.linear(own, matrix_of(expert)) for expert, own in parts])
    return products[order.argsort()].view(*chosen.shape, -1)


def kernel(x: Tensor, weight: Tensor, chosen: Tensor, shares: Tensor, *, experts: int, choices: int) -> Tensor:
    """The experts' matrices are one below the other. The shares are applied later, and only tell what matters."""
    return multiply(x, weight.chunk(experts).__getitem__, chosen)


def weights(operation: Operation, graph: Graph) -> list[WeightInput]:
    return [WeightInput(1, 0, groups=operation.attributes["experts"], routing=2)]


def _forward(module: Any, hidden_states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    chosen, order = chosen.sort(-1)
    shares = shares.gather(-1, order)

    def project(name: str, x: Tensor) -> Tensor:
        y: Tensor = getattr(module, name).routed(x, chosen, shares, inputs_first=module.is_transposed)
        return y + getattr(module, f"{name}_bias")[chosen] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project("gate_up_proj", hidden_states))
    else:
        inner = module.act_fn(project("up_proj", hidden_states))
    outputs = project("down_proj", inner)
    if module.has_post_expert_norm:
        outputs = module._apply_post_expert_norm(outputs.flatten(0, 1), chosen.flatten()).view_as(outputs)
    return (shares[:, None] @ outputs)[:, 0]


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)
