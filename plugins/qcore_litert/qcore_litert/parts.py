"""Taking apart what an output interleaves, so that `split_outputs` gives each kind of value a scale of its own."""

from __future__ import annotations

import torch

import qcore
from qcore.onnx import Shapes, with_fixed_shapes
from qcore_litert.fusion import joining


def separate_interleaved(graph: qcore.Graph) -> None:
    """A pose head joins its keypoints' places and confidences, and reshapes them to x, y, confidence, x, y, ….

    Each becomes an input of the output's Concat, and a Gather behind that restores the order.
    """
    shapes = Shapes(with_fixed_shapes(graph))
    for concat in filter(None, (joining(graph, name) for name in graph.outputs)):
        sizes = [shapes.static(name) for name in concat.inputs]
        if not all(sizes):
            continue
        axis = concat.attributes["axis"] % (shapes.rank(concat.outputs[0]) or 1)
        parts: list[str] = []
        order: list[int] = []
        for name, shape in zip(concat.inputs, filter(None, sizes), strict=True):
            pieces = _interleaved(graph, shapes, name, axis)
            if not pieces:
                parts.append(name)
                order += range(len(order), len(order) + shape[axis])
                continue
            groups = shape[axis] // sum(pieces.values())
            slices = torch.arange(len(order), len(order) + shape[axis]).split([groups * n for n in pieces.values()])
            order += torch.cat([indices.reshape(groups, -1) for indices in slices], 1).flatten().tolist()
            for piece, width in pieces.items():
                flat = torch.tensor([*[0] * axis, groups * width, *shape[axis + 1 :]])
                parts += graph.add("Reshape", [piece, flat], before=concat).outputs
        if len(parts) > len(concat.inputs):
            (joined,) = graph.add("Concat", parts, before=concat, axis=axis).outputs
            graph.replace(concat, "Gather", [joined, torch.tensor(order)], axis=axis)
    graph.prune()


def _interleaved(graph: qcore.Graph, shapes: Shapes, name: str, axis: int) -> dict[str, int]:
    """The values that take turns along an axis of this one, each with the slices that it has in a turn."""
    reshape = graph.producer(name)
    concat = graph.producer(reshape.inputs[0]) if reshape and reshape.kind == "Reshape" else None
    if concat is None or concat.kind != "Concat" or len(set(concat.inputs)) < len(concat.inputs):
        return {}
    inner, outer = shapes.static(concat.outputs[0]), shapes.static(name)
    if not (inner and outer) or concat.attributes["axis"] % len(inner) != axis + 1:
        return {}
    merges_two_axes = outer == (*inner[:axis], inner[axis] * inner[axis + 1], *inner[axis + 2 :])
    widths = {piece: shape[axis + 1] for piece in concat.inputs if (shape := shapes.static(piece))}
    return widths if merges_two_axes and len(widths) == len(concat.inputs) and all(map(graph.producer, widths)) else {}
