"""Folding a factor and a shift for each output channel into a layer's weight and bias."""

from __future__ import annotations

import torch
from torch import Tensor

from qcore.execute.layer import Layer
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg")


def foldable_layer(graph: Graph, operation: Operation | None) -> Layer | None:
    """A convolution, or a product with one matrix on the right, if its weight and any bias are float constants."""
    layer = Layer.of(graph, operation) if operation else None
    if layer is None or not (layer.kernel or layer.is_linear) or layer.stack or layer.layout.index != 1:
        return None
    bias = layer.operation.input(2)
    return layer if not bias or bias in graph.constants else None


def owns_weight(graph: Graph, layer: Operation) -> bool:
    """Whether a layer's weight can change without a second copy entering the file."""
    name, weight = layer.inputs[1], graph.constants[layer.inputs[1]]
    if graph.sole_consumer(name) is not layer:
        return False
    # A tied head's weight is a view of its table. A captured Linear's is a view too, of a matrix that nothing reads.
    sharing = (other for other, tensor in graph.constants.items() if tensor.data_ptr() == weight.data_ptr())
    return weight.is_contiguous() or not any(other != name and graph.fan_out(other) for other in sharing)


def fold_affine(layer: Layer, factor: Tensor, shift: Tensor) -> bool:
    """Make a layer compute `factor * output + shift`, unless that overflows. A MatMul takes no shift."""
    graph, operation, old = layer.graph, layer.operation, layer.weight
    weight = old if (factor == 1).all() else old * layer.per_output(factor.to(old.dtype))
    if (bias := graph.constant(operation, 2)) is not None:
        shift = shift + bias.double() * operation.attributes.get("beta", 1.0) * factor
    shift = shift.to(old.dtype)
    if not (torch.isfinite(shift).all() and (weight is old or torch.isfinite(weight).all())):
        return False
    if weight is not old:
        layer.set_weight(weight)
    if bias is not None or shift.any():
        operation.attributes.pop("beta", None)
        graph.set_constant(operation, 2, shift)
    return True


def fold_arithmetic(graph: Graph, operation: Operation) -> bool:
    """Fold arithmetic with a constant for each channel into the Conv, ConvTranspose or Gemm that feeds only it."""
    computed = [name for name in operation.inputs if name not in graph.constants]
    if operation.kind not in ARITHMETIC or len(computed) != 1 or not graph.sole_consumer(computed[0]):
        return False
    layer = foldable_layer(graph, graph.producer(computed[0]))
    if layer is None or layer.operation.kind == "MatMul":
        return False
    side, rank, channels = operation.inputs.index(computed[0]), layer.weight.ndim, layer.output_channels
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
    shared = not owns_weight(graph, layer.operation)  # a second copy of a weight costs more than this operation
    if (shared and (factor != 1).any()) or not fold_affine(layer, factor, shift):
        return False
    absorb(graph, layer.operation, operation)
    return True


def absorb(graph: Graph, layer: Operation, follower: Operation) -> None:
    """Remove the only reader of a layer's output, whose work the layer now does, and give the layer its output."""
    graph.remove(follower)
    graph.rewire(layer, outputs=follower.outputs[:1])
