"""Telling what each output is for, from the graph and one batch. Where that is unsure, its metric is `sqnr`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qcore.accuracy.metrics.detections import guess_layout
from qcore.accuracy.metrics.logits import are_probabilities
from qcore.data.padding import by_sample
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

#: A metric's name, and its options.
Choice = tuple[str, dict[str, Any]]

_CACHE_NAME = re.compile(r"present|past|cache|(^|[._])(key|value)s?($|[._\d])", re.IGNORECASE)
_EMBEDDING_NAME = re.compile("embed|hidden_state|pooler", re.IGNORECASE)
_BOX_NAME = re.compile("box", re.IGNORECASE)
#: What may stand between an output and the operation that says what it is.
_PASSING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
#: A waveform is at least this long, and an audio rate leaves neighbouring samples alike.
_SHORTEST_WAVEFORM, _LEAST_SMOOTHNESS = 2048, 0.3
#: Logits whose mean is this many times their spread would pass any floor on SQNR, whatever they said.
_LARGE_OFFSET = 5.0


def choose_metrics(graph: Graph, feed: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Choice]:
    """A choice for each float tensor among the float model's `values` on a feed."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    floats = {name: value.float() for name, value in tensors.items() if value.is_floating_point()}
    chosen: dict[str, Choice] = {
        name: (_task(graph, name, by_sample(feed, value)[0]), {}) for name, value in floats.items()
    }
    if any(metric == "logits" and floats[name].ndim > 2 for name, (metric, _) in chosen.items()):
        chosen |= {name: ("none", {}) for name, value in floats.items() if _is_cache(graph, name, value)}
    for name in floats:
        if parts := _box_parts(graph, name, tensors):
            chosen[name], chosen[parts["scores"]] = ("boxes", parts), ("none", {})
    return chosen


def _source(graph: Graph, name: str) -> Operation | None:
    """The operation that computes a value, past those that only reshape it or add a bias."""
    while operation := graph.producer(name):
        computed = [value for value in operation.inputs if value not in graph.constants]
        if not computed or not (operation.kind in _PASSING or (operation.kind == "Add" and len(computed) == 1)):
            return operation
        name = computed[0]
    return None


def _task(graph: Graph, name: str, sample: Tensor) -> str:
    source = _source(graph, name)
    if not sample.numel() or sample.ndim < 1 or not sample.isfinite().any():
        return "sqnr"
    if _is_logits(graph, name, source, sample):
        return "logits"
    if _EMBEDDING_NAME.search(name) and sample.ndim in (2, 3) and sample.shape[-1] > 1:
        return "embedding"
    if source and source.kind in ("Concat", "Transpose", "Gather", "GatherElements") and guess_layout(sample):
        return "boxes"
    return "spectrum" if _is_waveform(sample) else "sqnr"


def _is_logits(graph: Graph, name: str, source: Operation | None, sample: Tensor) -> bool:
    if sample.ndim not in (2, 3) or sample.shape[-1] < 2:
        return False
    if "logit" in name.casefold():
        return True
    if source and source.kind in ("Softmax", "LogSoftmax"):
        probabilities = sample if source.kind == "Softmax" else sample.exp()
        return sample.ndim == 2 and are_probabilities(probabilities)
    if not source or source.kind not in ("Gemm", "MatMul"):
        return False
    tables = (graph.constant(operation, 0) for operation in graph.walk() if operation.kind == "Gather")
    vocabularies = {
        len(table) for table in tables if table is not None and table.ndim == 2 and len(table) > table.shape[1]
    }
    offset = sample.mean(-1).abs().median() > _LARGE_OFFSET * sample.std(-1).median()
    return (
        sample.shape[-1] in vocabularies or (bool(offset) and sample.shape[-1] > 8) or _follows_pooling(graph, source)
    )


def _follows_pooling(graph: Graph, head: Operation) -> bool:
    """As the last layer of an image classifier does."""
    before = _source(graph, head.inputs[0])
    return before is not None and before.kind in ("GlobalAveragePool", "AveragePool", "ReduceMean")


def _is_waveform(sample: Tensor) -> bool:
    wave = sample.flatten()
    if max(sample.shape) != len(wave) or len(wave) < _SHORTEST_WAVEFORM or wave.abs().max() > 1.5:
        return False
    centred = wave.mean().abs() < 0.2 * wave.std()
    return bool(centred and (wave[1:] * wave[:-1]).sum() > _LEAST_SMOOTHNESS * wave.square().sum())


def _is_cache(graph: Graph, name: str, value: Tensor) -> bool:
    """A decoder's keys and values, which have an axis of heads, or grow from an input."""
    source = _source(graph, name)
    grows = source is not None and source.kind == "Concat" and any(given in graph.inputs for given in source.inputs)
    return "logit" not in name.casefold() and (value.ndim >= 4 or grows or bool(_CACHE_NAME.search(name)))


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
