"""The metric for outputs that need none of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from qcore.accuracy.metrics.box_outputs import box_decoding, separate_boxes
from qcore.accuracy.metrics.logits import Logits
from qcore.accuracy.metrics.sources import source_of
from qcore.graph.graph import Graph
from qcore.pipeline.metric import Claim, Example, Metric

_CACHE_NAME = re.compile(r"present|past|cache|(^|[._])(key|value)s?($|[._\d])", re.IGNORECASE)


def _is_cache(graph: Graph, name: str, value: Tensor) -> bool:
    """A decoder's keys and values, which have an axis of heads, or grow from an input."""
    source = source_of(graph, name)
    grows = source is not None and source.kind == "Concat" and any(given in graph.inputs for given in source.inputs)
    return "logit" not in name.casefold() and (value.ndim >= 4 or grows or bool(_CACHE_NAME.search(name)))


@dataclass
class Unjudged(Metric):
    """No metric, for caches and states that matter only through the other outputs."""

    tolerance: float = field(default=1.0, init=False)

    judges = False

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        """A decoder's caches, and the outputs that the metric of another reads."""
        if any(example.floats[claim.name].ndim > 2 for claim in Logits.claims(example)):
            caches = [name for name, value in example.floats.items() if _is_cache(example.graph, name, value)]
            yield from (Claim(name, 0.7) for name in caches)
        for boxes, parts in separate_boxes(example).items():
            yield Claim(parts["scores"], 0.75, part_of=boxes)
        for boxes, (_, options) in example.asked.items():
            if "scores" in options:
                yield Claim(options["scores"], 0.9, part_of=boxes)
        if tail := box_decoding(example):
            first, *others = tail.graph.inputs
            yield from (Claim(name, 0.9, part_of=first) for name in others)
