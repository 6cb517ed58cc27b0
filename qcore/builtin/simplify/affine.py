"""Folding a factor and a shift for each output channel into a layer's weight and bias."""

from __future__ import annotations

import torch
from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")


def output_channels(graph: Graph, layer: Operation) -> int | None:
    """How many channels a Conv, ConvTranspose, Gemm or MatMul makes, if its weight and bias are float constants."""
    weight = graph.constant(layer, 1)
    if weight is None or not weight.is_floating_point() or (layer.input(2) and graph.constant(layer, 2) is None):
        return None
    if layer.kind == "Conv":
        return len(weight)
    if layer.kind == "ConvTranspose":
        return int(weight.shape[1] * layer.attributes.get("group", 1))
    if layer.kind in ("Gemm", "MatMul") and weight.ndim == 2:
        return weight.shape[0 if layer.attributes.get("transB") else 1]
    return None


def owns_weight(graph: Graph, layer: Operation) -> bool:
    """Whether a layer's weight can change without a second copy entering the file."""
    name, weight = layer.inputs[1], graph.constants[layer.inputs[1]]
    if graph.sole_consumer(name) is not layer:
        return False
    # A tied head's weight is a view of its table. A captured Linear's is a view too, of a matrix that nothing reads.
    sharing = (other for other, tensor in graph.constants.items() if tensor.data_ptr() == weight.data_ptr())
    return weight.is_contiguous() or not any(other != name and graph.fan_out(other) for other in sharing)


def _scaled_weight(layer: Operation, weight: Tensor, factor: Tensor) -> Tensor:
    if layer.kind == "ConvTranspose":  # [inputs, outputs per group, …], with the groups along the first axis
        groups = layer.attributes.get("group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return (grouped * factor.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    first = layer.kind == "Conv" or layer.attributes.get("transB")
    return weight * (factor.reshape(-1, *[1] * (weight.ndim - 1)) if first else factor)


def fold_affine(graph: Graph, layer: Operation, factor: Tensor, shift: Tensor) -> bool:
    """Make a layer compute `factor * output + shift`, unless that overflows. A MatMul takes no shift."""
    old, bias = graph.constants[layer.inputs[1]], graph.constant(layer, 2)
    weight = old if (factor == 1).all() else _scaled_weight(layer, old, factor.to(old.dtype))
    if bias is not None:
        shift = shift + bias.double() * layer.attributes.get("beta", 1.0) * factor
    shift = shift.to(old.dtype)
    if not (torch.isfinite(shift).all() and (weight is old or torch.isfinite(weight).all())):
        return False
    if weight is not old:
        graph.set_constant(layer, 1, weight)
    if bias is not None or shift.any():
        layer.attributes.pop("beta", None)
        graph.set_constant(layer, 2, shift)
    return True


def fold_arithmetic(graph: Graph, operation: Operation) -> bool:
    """Fold arithmetic with a constant for each channel into the Conv, ConvTranspose or Gemm that feeds only it."""
    computed = [name for name in operation.inputs if name not in graph.constants]
    if operation.kind not in ARITHMETIC or len(computed) != 1 or not graph.sole_consumer(computed[0]):
        return False
    layer = graph.producer(computed[0])
    if layer is None or layer.kind == "MatMul" or not (channels := output_channels(graph, layer)):
        return False
    side, rank = operation.inputs.index(computed[0]), graph.constants[layer.inputs[1]].ndim
    constant = torch.zeros(()) if operation.kind == "Neg" else graph.constants[operation.inputs[1 - side]]
    shape = (1,) * (rank - constant.ndim) + tuple(constant.shape)
    if len(shape) != rank or shape[1] not in (1, channels) or constant.numel() != shape[1]:
        return False
    if operation.kind == "Div" and side == 1:
        return False
    operand, one = constant.double().reshape(-1).expand(channels), torch.ones(channels, dtype=torch.float64)
    factor, shift = {
        "Add": (one, operand),
        "Sub": (-one, operand) if side else (one, -operand),
        "Mul": (operand, 0 * one),
        "Div": (1 / operand, 0 * one),
        "Neg": (-one, 0 * one),
    }[operation.kind]
    shared = not owns_weight(graph, layer)  # a second copy of a weight costs more than this operation
    if (shared and (factor != 1).any()) or not fold_affine(graph, layer, factor, shift):
        return False
    absorb(graph, layer, operation)
    return True


def absorb(graph: Graph, layer: Operation, follower: Operation) -> None:
    """Remove the only reader of a layer's output, whose work the layer now does, and give the layer its output."""
    graph.remove(follower)
    graph.rewire(layer, outputs=follower.outputs[:1])
