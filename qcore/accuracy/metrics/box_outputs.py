"""Which outputs of a model hold a detector's boxes: one head, several outputs, or what a cut-off decoding reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from qcore.accuracy.metrics.detections import guess_layout
from qcore.accuracy.metrics.logits import is_logits
from qcore.accuracy.metrics.sources import source_of
from qcore.graph.graph import Graph
from qcore.onnx.ending import Tail
from qcore.pipeline.metric import Example

_BOX_NAME = re.compile("box", re.IGNORECASE)


def heads(example: Example) -> list[str]:
    """The outputs that hold both boxes and their scores."""
    found = []
    for name, sample in example.first_sample.items():
        source = source_of(example.graph, name)
        is_joined = source is not None and source.kind in ("Concat", "Transpose", "Gather", "GatherElements")
        if is_joined and guess_layout(sample) and not is_logits(example.graph, name, sample):
            found.append(name)
    return found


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
    (output,) = tail.graph.outputs
    decoded = replace(example, graph=tail.graph, values={output: tail.decode(example.values)})
    return tail if heads(decoded) else None
