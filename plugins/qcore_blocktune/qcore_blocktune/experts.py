"""A layer of experts, as one plain layer for each of them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qcore import Graph, Layer, QuantConfig, Quantizer, WeightInput


def split_experts(layer: Layer) -> list[Layer]:
    """Each has its part of the weight and of the quantizer, in a graph of its own."""
    whole, count = layer.quantizer, layer.groups
    assert whole is not None
    graph, config, layers = Graph(), QuantConfig(), []
    parts = (_chunks(part, count) for part in (layer.weight, whole.scale, whole.zero_point, whole.codes))
    for weight, scale, zero_point, codes in zip(*parts, strict=True):
        assert weight is not None
        operation = graph.add("Gemm", [layer.input, weight], name=layer.name, transB=1)
        config.set_input(operation, 1, Quantizer(whole.spec, scale, zero_point, codes))
        layers.append(Layer(graph, operation, WeightInput(1, 0), config))
    return layers


def _chunks(tensor: Tensor | None, count: int) -> Sequence[Tensor | None]:
    return [tensor] * count if tensor is None or not tensor.ndim else tensor.chunk(count)


def join_experts(whole: Quantizer, parts: Sequence[Quantizer]) -> Quantizer:
    """From quantizers that all have their codes. One scale for the whole layer stays as it was."""
    scale, zero_point, codes = ([getattr(part, field) for part in parts] for field in ("scale", "zero_point", "codes"))
    if whole.spec.granularity == "tensor":
        return Quantizer(whole.spec, whole.scale, whole.zero_point, torch.cat(codes))
    return Quantizer(whole.spec, torch.cat(scale), torch.cat(zero_point), torch.cat(codes))
