"""The metric for outputs that need none of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from qcore.accuracy.metrics.box_outputs import box_decoding, separate_boxes
from qcore.accuracy.metrics.logits import Logits
from qcore.graph.feedback import is_cache
from qcore.pipeline.metric import Claim, Example, Metric


@dataclass
class Unjudged(Metric):
    """No metric, for a decoder's cache or state. It feeds back into an input, and matters only through the logits."""

    tolerance: float = field(default=1.0, init=False)

    judges = False

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        """A decoder's caches, and the outputs that the metric of another reads."""
        if any(example.floats[claim.name].ndim > 2 for claim in Logits.claims(example)):
            caches = [
                name for name, value in example.floats.items() if is_cache(example.graph, name, example.feed, value)
            ]
            yield from (Claim(name, 0.7) for name in [*caches, *example.states])
        for boxes, parts in separate_boxes(example).items():
            yield Claim(parts["scores"], 0.75, part_of=boxes)
        for boxes, (_, options) in example.asked.items():
            if "scores" in options:
                yield Claim(options["scores"], 0.9, part_of=boxes)
        if tail := box_decoding(example):
            first, *others = tail.graph.inputs
            yield from (Claim(name, 0.9, part_of=first) for name in others)
