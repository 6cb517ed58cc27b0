"""Giving a float16 model its type back. Passes see it in float32, and some runtimes compute in what the file says."""

from __future__ import annotations

import torch
from onnx import TensorProto, defs
from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.shapes import Shapes
from qcore.quant.config import QuantConfig

#: The first opset with scales in float16.
HALF_OPSET = 19
_HALF = torch.finfo(torch.float16)


def with_half_scales(config: QuantConfig) -> QuantConfig:
    """A copy with each scale raised to the next float16, so that none underflows."""
    config = config.copy()
    for quantizer in config.quantizers():
        if (scale := quantizer.scale) is not None:
            nearest = scale.detach().clamp(max=_HALF.max).half()
            above = nearest.nextafter(torch.full_like(nearest, _HALF.max))
            quantizer.scale = torch.where(nearest.float() < scale, above, nearest).float()
            if (scale < _HALF.smallest_normal).any():  # it may have moved too far for the codes that a pass chose
                quantizer.codes = None
    return config


def narrow(graph: Graph) -> bool:
    """Compute in float16 wherever the model did. False, and no edit, if the type of some value cannot be told."""
    shapes, operations, wide = Shapes(graph), graph.walk(), set(graph.annotations.float32_operations or ())
    types = {name: shapes.dtype(name) for op in operations for name in (*op.inputs, *op.outputs) if graph.is_used(name)}
    if None in types.values() or any(operation.bodies or operation.domain for operation in operations):
        return False
    floats = {name for name, dtype in types.items() if dtype == torch.float32}
    converted: dict[tuple[str, torch.dtype], str] = {}

    def read(reader: Operation, name: str, dtype: torch.dtype) -> str:
        if types[name] == dtype:
            return name
        if (name, dtype) not in converted:
            if name in graph.constants:
                converted[name, dtype] = graph.add_constant(name, _halved(graph.constants[name]))
            else:
                to = TensorProto.FLOAT16 if dtype == torch.float16 else TensorProto.FLOAT
                converted[name, dtype] = graph.add("Cast", [name], before=reader, to=to).outputs[0]
        return converted[name, dtype]

    for operation in operations:
        allowed = _takes_half(operation, graph.opset)
        is_half = operation.name not in wide and (operation.input(0) not in floats or allowed[0])
        for index, name in enumerate(operation.inputs):
            if name in floats:
                dtype = torch.float16 if is_half and allowed[index] else torch.float32
                graph.set_input(operation, index, read(operation, name, dtype))
        if is_half:
            _halve_attributes(operation)
            types.update((name, torch.float16) for name in operation.outputs if name in floats)
    _mend_edges(graph, types)
    return True


def _takes_half(operation: Operation, opset: int) -> list[bool]:
    """For each input, whether it may be float16. The scales of a Resize may not."""
    parameters = defs.get_schema(operation.type, opset).inputs
    last = len(parameters) - 1
    return ["tensor(float16)" in parameters[min(index, last)].types for index in range(len(operation.inputs))]


def _halved(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isinf(), tensor, tensor.clamp(_HALF.min, _HALF.max)).half()


def _halve_attributes(operation: Operation) -> None:
    if operation.kind == "ConstantOfShape":
        operation.attributes.setdefault("value", torch.zeros(1))
    for key, value in operation.attributes.items():
        if isinstance(value, Tensor) and value.dtype == torch.float32:
            operation.attributes[key] = _halved(value)
        elif key in ("to", "dtype") and value == TensorProto.FLOAT:
            operation.attributes[key] = TensorProto.FLOAT16


def _mend_edges(graph: Graph, types: dict[str, torch.dtype | None]) -> None:
    """Outputs keep their declared types, and the Casts that widened the model go."""
    for name, kind in graph.outputs.items():
        if kind.dtype == torch.float32 and types.get(name) == torch.float16 and (producer := graph.producer(name)):
            graph.replace_uses(name, half := graph.unique_name(f"{name}_float16"))
            graph.rewire(producer, outputs=(half if value == name else value for value in producer.outputs))
            graph.add("Cast", [half], [name], after=producer, to=TensorProto.FLOAT)
    for cast in graph.walk():
        if (
            cast.kind == "Cast"
            and cast.attributes["to"] == TensorProto.FLOAT16
            and types.get(cast.inputs[0]) == torch.float16
        ):
            graph.bypass(cast)
