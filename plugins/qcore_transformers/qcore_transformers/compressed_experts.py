"""Experts in a compressed-tensors folder, which holds each as a Linear layer under its name in the checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from qcore import Graph, QuantConfig, Quantizer
from qcore_transformers.origin import Parameter

#: How a config's group names them.
TARGET = r"re:.*\.experts\.\d+\..*"


def adjust(graph: Graph, config: QuantConfig, experts: Mapping[str, Parameter], skeleton: Any) -> None:
    """transformers reads all experts in one format, without zero points, and only if they are stored one by one."""
    quantizers = [parameter.quantizer(config) for parameter in experts.values()]
    stacks = {name: torch.empty(parameter.shape(graph), device="meta") for name, parameter in experts.items()}
    if any(tensor.ndim != 2 for tensor in revert_weight_conversion(skeleton, stacks).values()):
        reason = "compressed-tensors has no layout for experts that this model stores in one tensor"
    elif not all(quantizers):
        reason = "other experts stay float, and all have one format"
    else:
        placed = [quantizer for quantizer in quantizers if quantizer]
        widest = max((q.spec for q in placed), key=lambda spec: (spec.bits, spec.granularity != "block", -spec.block))
        for quantizer in placed:
            quantizer.spec = replace(widest, signed=True, symmetric=True)
        return
    for parameter in experts.values():
        if parameter.quantizer(config):
            config.set_input(parameter.operation, parameter.index, None)
            config.reasons[parameter.operation.name] = reason


def one_by_one(
    graph: Graph, parameter: Parameter, quantizer: Quantizer, skeleton: Any
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name, the codes and the scales of each matrix."""
    codes, scale, _ = parameter.coded(graph, quantizer)
    scale = scale.reshape(*codes.shape[:2], -1) if scale.ndim else scale.expand(*codes.shape[:2], 1)
    all_codes, scales = (revert_weight_conversion(skeleton, {parameter.name: part}) for part in (codes, scale))
    for name, own in all_codes.items():
        yield name, own, scales[name][:1] if quantizer.spec.granularity == "tensor" else scales[name]
