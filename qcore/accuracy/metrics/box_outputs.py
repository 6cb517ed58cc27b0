"""Which outputs of a model hold a detector's boxes: one head, several outputs, or what a cut-off decoding reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from qcore.accuracy.metrics.detections import Head, guess_head
from qcore.accuracy.metrics.logits import is_logits
from qcore.accuracy.metrics.sources import source_of
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.ending import Tail
from qcore.onnx.shapes import Shapes
from qcore.pipeline.metric import Example

_BOX_NAME = re.compile("box", re.IGNORECASE)
#: What puts boxes and scores into one output.
_JOINING = ("Concat", "Transpose", "Gather", "GatherElements", "ScatterND")


def heads(example: Example) -> dict[str, Head]:
    """The outputs that hold both boxes and their scores."""
    found, graph = {}, example.graph
    for name, sample in example.first_sample.items():
        source = source_of(graph, name)
        if source is None or source.kind not in _JOINING or is_logits(graph, name, sample):
            continue
        if head := guess_head(sample, _score_fields(graph, source)):
            found[name] = head
    return found


def _score_fields(graph: Graph, source: Operation) -> int | None:
    """The width of the Sigmoid that a Concat puts behind the boxes, if more follows: an angle may look like a score."""
    concat: Operation | None = source
    while concat and concat.kind in ("Transpose", "Gather"):
        concat = source_of(graph, concat.inputs[0])
    if concat is None or concat.kind != "Concat":
        return None
    axis = concat.attributes["axis"]
    parts = _joined(graph, concat)
    sigmoids = [index for index, part in enumerate(parts[:-1]) if index and _is_sigmoid(graph, part)]
    if not sigmoids:
        return None
    shapes = Shapes(graph)
    widths = [shape[axis] if (shape := shapes.shape(part)) else None for part in parts]
    for index in sigmoids:
        known = [width for width in widths[: index + 2] if isinstance(width, int)]
        if len(known) > index and sum(known[:index]) == 4:
            has_objectness = known[index] == 1 and _is_sigmoid(graph, parts[index + 1])
            return sum(known[index:]) if has_objectness else known[index]
    return None


def _joined(graph: Graph, concat: Operation) -> list[str]:
    """The inputs of a Concat, with those of the Concats along the same axis that make them."""
    parts = []
    for name in concat.inputs:
        inner = graph.producer(name)
        is_nested = inner and inner.kind == "Concat" and inner.attributes["axis"] == concat.attributes["axis"]
        parts += _joined(graph, inner) if inner and is_nested else [name]
    return parts


def _is_sigmoid(graph: Graph, name: str) -> bool:
    source = graph.producer(name)
    while source and source.kind in ("Reshape", "Transpose", "Flatten", "Identity"):
        source = graph.producer(source.inputs[0])
    return source is not None and source.kind == "Sigmoid"


def prototypes_of(example: Example, head: Head) -> str | None:
    """The output with a map for each field that follows a head's scores. Those then weigh the maps into a mask."""
    maps = (name for name, value in example.floats.items() if value.ndim == 4 and value.shape[1] == head.extra)
    return next(maps, None) if head.extra > 1 else None


def separate_boxes(example: Example) -> dict[str, dict[str, str]]:
    """For each output of boxes alone, those that hold its "scores" and perhaps its "classes"."""
    tensors = {name: value for name, value in example.values.items() if isinstance(value, Tensor)}
    found: dict[str, dict[str, str]] = {}
    for name in example.floats:
        if parts := _box_parts(example.graph, name, tensors):
            found.pop(parts["scores"], None)  # scores of four classes look like boxes too
            found[name] = parts
    return found


def _box_parts(graph: Graph, name: str, tensors: Mapping[str, Tensor]) -> dict[str, str] | None:
    """The outputs that hold the scores and the classes of these boxes, if these are boxes."""
    boxes = tensors[name]
    suppressed = any(operation.kind == "NonMaxSuppression" for operation in graph.walk())
    if boxes.ndim not in (2, 3) or boxes.shape[-1] != 4 or not (_BOX_NAME.search(name) or suppressed):
        return None
    rows = boxes.shape[:-1]
    others = {other: value for other, value in tensors.items() if other != name and value.ndim}
    fitting = {
        other: value
        for other, value in others.items()
        if value.shape == rows
        or (value.ndim == boxes.ndim == 3 and len(value) == len(boxes) and rows[1] in value.shape[1:])
    }
    scores = [other for other, value in fitting.items() if value.is_floating_point()]
    scores.sort(key=lambda other: not re.search("score|logit|conf|prob", other, re.IGNORECASE))
    classes = [other for other, value in fitting.items() if value.shape == rows and not value.is_floating_point()]
    if not scores:
        return None
    return {"scores": scores[0]} | ({"classes": classes[0]} if classes and fitting[scores[0]].shape == rows else {})


def box_decoding(example: Example) -> Tail | None:
    """What was cut off the model, if it turns these values into boxes, and no other metric is asked for them."""
    tail, asked = Tail.of(example.graph), example.asked
    if tail is None or not example.by_task or not tail.graph.inputs.keys() <= example.values.keys():
        return None
    first, *others = tail.graph.inputs
    if first in asked:
        return tail if asked[first][0] == "boxes" else None
    if not asked.keys().isdisjoint(others):
        return None
    return tail if decoded_head(example, tail) else None


def decoded_head(example: Example, tail: Tail) -> Head | None:
    (output,) = tail.graph.outputs
    return heads(replace(example, graph=tail.graph, values={output: tail.decode(example.values)})).get(output)
