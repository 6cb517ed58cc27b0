"""Which operations are layers of torch.nn, and with which arguments."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from qcore import Graph, Layer, Operation
from qcore_fxfront import dropouts
from qcore_fxfront.capture.stand_ins import DROPOUT_LAYERS
from qcore_fxfront.source.words import literal


@dataclass(frozen=True)
class Submodule:
    constructor: str
    #: By the layer's name for each tensor: the constant.
    tensors: dict[str, str] = field(default_factory=dict)
    #: Whether the graph holds the weight transposed.
    transposed: bool = False
    #: The Add that is this layer's bias.
    follower: Operation | None = None


def call(function: str, *arguments: Any, on: str = "", **keywords: tuple[Any, Any]) -> str:
    """`on` is source for a first argument. Each keyword is a value and its default, which is left out."""
    given = [f"{key}={literal(value)}" for key, (value, default) in keywords.items() if value != default]
    return f"{function}({', '.join(filter(None, [on, *map(literal, arguments), *given]))})"


def compact(sizes: Any) -> Any:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def even_padding(operation: Operation) -> Any:
    """The padding as torch takes it, or None where the two ends differ."""
    pads = list(operation.attributes.get("pads", [0, 0]))
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return compact(before) if before == after and operation.attributes.get("auto_pad", "NOTSET") == "NOTSET" else None


def short(number: float) -> float:
    """A number that may have been through float32, without the digits which that added."""
    return float(f"{number:.7g}")


def as_layer(graph: Graph, operation: Operation, rank: int | None) -> Submodule | None:
    """`rank` is that of the operation's first input."""
    kind = operation.kind
    if kind == "Dropout" and len(operation.outputs) == 1 and not operation.input(2):
        if (name := dropouts.layer_class(graph, operation)) == dropouts.DETACH:
            return None
        return Submodule(call(f"nn.{name if name in DROPOUT_LAYERS else 'Dropout'}", dropouts.rate(graph, operation)))
    if kind == "Gather" and (table := graph.constant(operation, 0)) is not None:
        is_table = table.ndim == 2 and table.is_floating_point() and not operation.attributes.get("axis")
        # Only what the user looked up with nn.Embedding is sure to have no negative index.
        if is_table and operation.inputs[0].endswith(".weight") and operation.inputs[1] not in graph.constants:
            return Submodule(call("nn.Embedding", *table.shape), {"weight": operation.inputs[0]})
    stored = [name for name in operation.inputs[1:] if name]
    if not stored or len(operation.outputs) > 1 or not all(name in graph.constants for name in stored):
        return None
    tensors = dict(zip(("weight", "bias", "running_mean", "running_var"), stored, strict=False))
    shapes = [tuple(graph.constants[name].shape) for name in stored]
    if not graph.constants[stored[0]].is_floating_point():
        return None
    if kind in ("Gemm", "MatMul"):
        layer = Layer.of(graph, operation)
        return _linear(layer, tensors) if layer and layer.is_plain else None
    attributes, bias = operation.attributes, ("bias" in tensors, True)
    epsilon = (short(attributes.get("epsilon", 1e-5)), 1e-5)
    if kind in ("Conv", "ConvTranspose") and (constructor := _convolution(operation, shapes[0], bias)):
        return Submodule(constructor, tensors)
    if kind == "BatchNormalization" and rank in (2, 3, 4, 5):
        momentum = (round(1 - attributes.get("momentum", 0.9), 6), 0.1)
        return Submodule(call(f"nn.BatchNorm{max(rank - 2, 1)}d", *shapes[0], eps=epsilon, momentum=momentum), tensors)
    if kind == "LayerNormalization" and attributes.get("axis", -1) == -len(shapes[0]) and len(set(shapes)) == 1:
        size = shapes[0][0] if len(shapes[0]) == 1 else shapes[0]
        return Submodule(call("nn.LayerNorm", size, eps=epsilon, bias=bias), tensors)
    return None


def _convolution(operation: Operation, shape: tuple[int, ...], bias: tuple[bool, bool]) -> str | None:
    attributes, padding = operation.attributes, even_padding(operation)
    if padding is None or "output_shape" in attributes or len(shape) > 5:
        return None
    groups, channels = attributes.get("group", 1), (shape[1] * attributes.get("group", 1), shape[0])
    return call(
        f"nn.{operation.kind}{len(shape) - 2}d",
        *(channels if operation.kind == "Conv" else channels[::-1]),
        compact(shape[2:]),
        stride=(compact(attributes.get("strides", [1])), 1),
        padding=(padding, 0),
        output_padding=(compact(attributes.get("output_padding", [0])), 0),
        dilation=(compact(attributes.get("dilations", [1])), 1),
        groups=(groups, 1),
        bias=bias,
    )


def _linear(layer: Layer, tensors: dict[str, str]) -> Submodule:
    graph, operation, outputs, follower = layer.graph, layer.operation, layer.output_channels, None
    add = graph.sole_consumer(operation.outputs[0], "Add") if operation.kind == "MatMul" else None
    if add and (bias := graph.constant(add, 1)) is not None and bias.shape == (outputs,):
        tensors, follower = tensors | {"bias": add.inputs[1]}, add
    constructor = call("nn.Linear", layer.input_channels, outputs, bias=("bias" in tensors, True))
    return Submodule(constructor, tensors, transposed=layer.channel_axis == 1, follower=follower)
