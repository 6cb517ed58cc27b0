"""Computing a half-precision model in float32."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType
from qcore.graph.tensors import ONNX_TYPES
from qcore.onnx.shapes import Shapes

if TYPE_CHECKING:
    from qcore.pipeline.job import Job

Types = tuple[torch.dtype, ...]

_HALF = (torch.float16, torch.bfloat16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "stash_type", "softmax_precision")


@dataclass(frozen=True)
class WidenFloat16:
    """Compute float16 and bfloat16 models in float32, keeping the types of their inputs and outputs.

    The conversions become Casts at the inputs and outputs. Every recipe that quantizes runs this pass.
    """

    #: Compute float64 in float32 too. That is done unasked if most of the weights have this type.
    float64: bool = False

    def run(self, job: Job) -> None:
        graph = job.graph
        if any(value.dtype == torch.float16 and value.ndim for value in graph.constants.values()):
            shapes = Shapes(graph)
            wide = (
                op.name for op in graph.walk() if shapes.dtype(op.outputs[0]) == torch.float32 and op.kind != "Cast"
            )
            graph.annotations.float32_operations = list(wide)
        replaced = (*_HALF, torch.float64) if self.float64 or _is_in_float64(graph) else _HALF
        graph.constants |= {name: _float32(value) for name, value in graph.constants.items() if value.dtype in replaced}
        graph.declared = _widened(graph.declared, replaced)
        for operation in graph.walk():
            for name, value in operation.attributes.items():
                if isinstance(value, Tensor) and value.dtype in replaced:
                    operation.attributes[name] = _float32(value)
                elif name in _TYPE_ATTRIBUTES and value in [ONNX_TYPES[dtype] for dtype in replaced]:
                    operation.attributes[name] = TensorProto.FLOAT
            for body in operation.bodies:
                body.inputs, body.outputs = _widened(body.inputs, replaced), _widened(body.outputs, replaced)
        if job.target.integer_io:  # codes take their place
            graph.inputs, graph.outputs = _widened(graph.inputs, replaced), _widened(graph.outputs, replaced)
        _cast_at_the_edges(graph, replaced)
        graph.prune()


def _is_in_float64(graph: Graph) -> bool:
    """Whether most weights are. An operator of another domain, such as a tree ensemble, may need the type."""
    weights = [value for value in graph.constants.values() if value.ndim > 1]
    doubles = sum(value.numel() for value in weights if value.dtype == torch.float64)
    return 2 * doubles > sum(value.numel() for value in weights) and not any(op.domain for op in graph.walk())


def _float32(value: Tensor) -> Tensor:
    """A finite mask, such as the lowest float64, stays finite."""
    if value.dtype == torch.float64:
        value = value.clamp(torch.finfo(torch.float32).min, torch.finfo(torch.float32).max).where(
            value.isfinite(), value
        )
    return value.float()


def _widened(types: dict[str, ValueType], replaced: Types) -> dict[str, ValueType]:
    return {
        name: replace(kind, dtype=torch.float32) if kind.dtype in replaced else kind for name, kind in types.items()
    }


def _cast_at_the_edges(graph: Graph, replaced: Types) -> None:
    first = next(iter(graph.operations), None)
    for name, kind in graph.inputs.items():
        if kind.dtype in replaced:
            wide = graph.unique_name(f"{name}_float32")
            graph.replace_uses(name, wide)
            graph.add("Cast", [name], [wide], name=f"{name}_widen", before=first, to=TensorProto.FLOAT)
    for name, kind in graph.outputs.items():
        if kind.dtype not in replaced or name in graph.inputs:
            continue
        wide = graph.unique_name(f"{name}_float32")
        graph.replace_uses(name, wide)
        if source := graph.producer(name):
            graph.rewire(source, outputs=[wide if item == name else item for item in source.outputs])
        else:
            graph.constants[wide] = graph.constants.pop(name)
        graph.declared.pop(name, None)
        graph.add("Cast", [wide], [name], name=f"{name}_narrow", to=ONNX_TYPES[kind.dtype])
