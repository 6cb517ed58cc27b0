"""Why an operation of a supported kind still has no integer kernel on a chip."""

from __future__ import annotations

import math
from typing import Any

import onnx

import qcore
from qcore_targets.chip import Chip, Limit

_CONVOLUTIONS = ("Conv", "ConvTranspose")
#: Quantities that follow from a layer's weight.
_DERIVED: dict[str, dict[str, type]] = {
    "Conv": {"channels": float, "dimensions": float, "grouping": str, "excess_padding": float},
    "ConvTranspose": {"channels": float, "dimensions": float, "grouping": str},
    "Gemm": {"channels": float},
    "MatMul": {"channels": float},
}
#: What an omitted input stands for, where that is not 0.
_UNBOUNDED = {("Clip", "min"): -math.inf, ("Clip", "max"): math.inf}
#: How far back a value is followed in search of the Shape that it comes from.
_SHAPE_DEPTH = 32


def quantities(kind: str) -> dict[str, type]:
    """What a limit can be put on, and whether each is text or a number."""
    if not onnx.defs.has(kind):
        return {}
    schema, words = onnx.defs.get_schema(kind), onnx.defs.OpSchema.AttrType.STRING
    found: dict[str, type] = {item.name: float for item in schema.inputs[1:]}
    found |= {name: str if attribute.type == words else float for name, attribute in schema.attributes.items()}
    return found | _DERIVED.get(kind, {})


def grouping(graph: qcore.Graph, operation: qcore.Operation) -> str:
    """One of "none", "grouped", and "depthwise" where each group has one input and one output channel."""
    groups, weight = operation.attributes.get("group", 1), graph.constant(operation, 1)
    if groups == 1:
        return "none"
    return "depthwise" if weight is not None and weight.shape[:2] == (groups, 1) else "grouped"


def obstacle(chip: Chip, graph: qcore.Graph, operation: qcore.Operation) -> str | None:
    """What the chip's own rules have against an operation."""
    if not chip.operators.control_flow and graph.owner(operation) is not graph:
        return f"{chip.name} has no integer kernels inside If, Loop or Scan"
    if operation.kind in chip.operators.layers and (reason := _irregular(graph, operation)):
        return reason
    if operation.kind == "MaxPool" and any(operation.outputs[1:]):
        return "an integer MaxPool gives no indices"
    for key, limit in chip.limits.get(operation.kind, {}).items():
        values = _values(graph, operation, key)
        if values is None:
            return f"{chip.name} takes {operation.kind} only with a constant {key}"
        for value in values:
            if wanted := _unmet(limit, value):
                shown = value if isinstance(value, str) else f"{value:g}"
                return f"{chip.name} takes {operation.kind} with {key} {wanted}, not {shown}"
    return None


def hazard(graph: qcore.Graph, operation: qcore.Operation) -> str | None:
    """Why an operation is better left in float, though a chip that quantizes every operator could run it."""
    if operation.kind == "Concat" and graph.is_output(operation.outputs[0]):
        return "it joins the parts of an output, and one scale could drown the smallest"
    data = [name for name in operation.inputs if name and name not in graph.constants]
    if data and _is_size(graph, data[0]):
        return "it computes a size, which must stay exact"
    return None


def _is_size(graph: qcore.Graph, value: str) -> bool:
    for _ in range(_SHAPE_DEPTH):
        producer = graph.producer(value)
        if producer is None or producer.kind in ("Shape", "Size"):
            return producer is not None
        value = next((name for name in producer.inputs if name and name not in graph.constants), "")
    return False


def _irregular(graph: qcore.Graph, operation: qcore.Operation) -> str | None:
    """Integer kernels take data, a constant weight and a constant bias, in that order."""
    weight, bias = graph.constant(operation, 1), graph.constant(operation, 2)
    if weight is None or (operation.kind in ("Gemm", "MatMul") and weight.ndim != 2):
        return "its integer kernel takes one constant weight, as the second input"
    if operation.input(2) and (bias is None or bias.ndim != 1):
        return "its bias is not one constant for each channel"
    if operation.kind == "Gemm" and (layer := qcore.Layer.of(graph, operation)) and not layer.is_plain:
        if bias is not None and len(bias) != layer.output_channels:
            return "its bias is not one constant for each channel"
        return "its integer kernel takes no alpha, beta or transposed input"
    return None


def _values(graph: qcore.Graph, operation: qcore.Operation, key: str) -> list[Any] | None:
    """The words or numbers that a limit applies to; None if they are known only at run time."""
    kind, weight = operation.kind, graph.constant(operation, 1)
    if key in _DERIVED.get(kind, ()) or (kind in _CONVOLUTIONS and key == "kernel_shape"):
        return None if weight is None else _derived(graph, operation, list(weight.shape))[key]
    schema = onnx.defs.get_schema(kind, graph.opset)
    if key in (inputs := [item.name for item in schema.inputs]):
        if not operation.input(inputs.index(key)):
            return [_UNBOUNDED.get((kind, key), 0)]
        constant = graph.constant(operation, inputs.index(key))
        return None if constant is None else constant.flatten().tolist()
    value = operation.attributes.get(key)
    if value is None and key in schema.attributes and schema.attributes[key].default_value.type:
        value = onnx.helper.get_attribute_value(schema.attributes[key].default_value)
    value = value.decode() if isinstance(value, bytes) else value
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _derived(graph: qcore.Graph, layer: qcore.Operation, shape: list[int]) -> dict[str, list[Any]]:
    kernel, attributes = shape[2:], layer.attributes
    # Padding beyond (kernel - 1) × dilation gives outputs that see no input at all.
    reach = [
        (size - 1) * step for size, step in zip(kernel, attributes.get("dilations", [1] * len(kernel)), strict=True)
    ]
    excess = [max(pad - most, 0) for pad, most in zip(attributes.get("pads", ()), reach * 2, strict=False)]
    return {
        "channels": [shape[0], shape[1] * attributes.get("group", 1)],
        "dimensions": [len(kernel)],
        "grouping": [grouping(graph, layer)],
        "kernel_shape": kernel,
        "excess_padding": excess,
    }


def _unmet(limit: Limit, value: Any) -> str | None:
    """The limit in words, if the value is outside it."""
    if isinstance(value, str):
        return None if value.lower() in limit else " or ".join(map(str, limit))
    low, high = map(float, limit)
    # Attributes are float32, and a table's numbers are not.
    if low <= value <= high or any(math.isclose(value, bound, rel_tol=1e-6) for bound in (low, high)):
        return None
    return f"{low:g}" if low == high else f"from {low:g} to {high:g}"
