"""The other forms of ReLU6."""

from __future__ import annotations

import torch

from qcore import Graph, Operation
from qcore.onnx import Shapes


def _all(graph: Graph) -> list[Operation]:
    clips = [operation for operation in graph.walk() if operation.kind == "Clip"]
    bounds = {clip: [graph.constant(clip, index) for index in (1, 2)] for clip in clips}
    return [clip for clip in clips if [None if b is None else b.item() for b in bounds[clip]] == [0, 6]]


def as_relu(graph: Graph) -> int:
    """Drop the bounds, which changes the function, and return how many there were."""
    clips = _all(graph)
    for clip in clips:
        graph.replace(clip, "Relu", clip.inputs[:1])
    return len(clips)


def as_bounded(graph: Graph) -> None:
    """Write each as a Relu and a Min with a bound for each channel, which a rescaling can move."""
    shapes = Shapes(graph)
    for clip in _all(graph):
        shape, source = shapes.shape(clip.inputs[0]) or (), graph.producer(clip.inputs[0])
        after_linear = source and any(
            layer and layer.kind == "MatMul" for layer in (source, *map(graph.producer, source.inputs))
        )
        sizes = shape[-1:] if after_linear else shape[1:]
        channels = [sizes[0] if isinstance(sizes[0], int) else 1, *[1] * (len(sizes) - 1)] if sizes else []
        bound = torch.full(channels, 6, dtype=graph.constants[clip.inputs[2]].dtype)
        relu = graph.add("Relu", clip.inputs[:1], name=f"{clip.name}_relu", before=clip)
        graph.replace(clip, "Min", [relu.outputs[0], graph.add_constant(f"{clip.name}_bound", bound)])
