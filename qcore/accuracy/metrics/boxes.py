"""The metric for detectors: are the float model's boxes found again?

A few dozen photos hold few boxes above a useful threshold, and fewer that cross it. So the figure is the F1 over all
thresholds at once: a box counts by the length of the range of thresholds, in logits, for which it is there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.box_outputs import box_decoding, heads, separate_boxes
from qcore.accuracy.metrics.detections import (
    Candidates,
    Layout,
    as_class_scores,
    decode,
    guess_layout,
    overlaps,
    suppress,
)
from qcore.errors import InputError, suggest
from qcore.pipeline.metric import Claim, Example, Metric

#: The range of thresholds that the F1 is taken over.
_LOWEST, _HIGHEST = 0.02, 0.95
#: With fewer boxes than this at the lowest threshold, the samples say too little.
_FEWEST_BOXES = 8
#: In the smooth loss, a box that moves by its own size is as bad as a score that moves by this many logits.
_MOVE_IN_LOGITS = 2.0
#: The smooth loss takes at least this many anchors of each image, so that one without objects shows the noise too.
_BEST_ANCHORS = 16
#: A box is there for some 1.3 logits on each side, so a shift of one logit loses this share of the F1.
_LOSS_PER_LOGIT = 0.4


class _Count(NamedTuple):
    """Of one image."""

    #: The weight of the boxes that only one side has, and that of all boxes.
    lost: float
    total: float
    #: The float model's boxes at the lowest threshold.
    candidates: int
    #: At the threshold that is shown.
    wanted: int
    kept: int
    new: int


@dataclass
class Boxes(Metric):
    """The float model's detections that are found again, and new ones."""

    #: The largest share of the boxes that may be lost or new: one minus the F1.
    tolerance: float = 0.07
    #: How the output holds boxes: as a head of yolov8 or yolov5, on a grid, as final rows of corners, score and class,
    #: or as corners or centres with separate `scores`. By default it is told from the values.
    layout: Layout | None = None
    #: The output that holds the scores, if they are apart from the boxes.
    scores: str | None = None
    #: The output that holds the classes, if they are apart from the scores.
    classes: str | None = None
    #: The score from which the summary counts a box.
    threshold: float = 0.25
    #: The intersection over union from which a box counts as found again.
    iou: float = 0.5
    _counts: dict[int, _Count] = field(default_factory=dict, init=False, repr=False)

    title = "F1 over all thresholds"
    leniency = 4.0
    power = 2.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name in heads(example):
            yield Claim(name, 0.4, certain=True)
        for name, parts in separate_boxes(example).items():
            user_names_parts = name in example.asked and "scores" in example.asked[name][1]
            yield Claim(name, 0.8, {} if user_names_parts else parts, certain=True)
        if tail := box_decoding(example):
            yield Claim(next(iter(tail.graph.inputs)), 1.0, decode=tail.decode, certain=True)

    @property
    def suffices(self) -> bool:
        return sum(count.candidates for count in self._counts.values()) >= _FEWEST_BOXES

    @property
    def chance(self) -> float:
        return 1.0

    def read(self, values: Mapping[str, Tensor], name: str) -> Tensor:
        """Separate outputs are joined into rows."""
        if self.scores is None:
            return values[name]
        for other in filter(None, (self.scores, self.classes)):
            if other not in values:
                raise InputError(f'the metric "boxes" reads "{other}", which is no output{suggest(other, values)}')
        boxes, scores = values[name].float(), values[self.scores]
        if self.classes or boxes.ndim == 2:
            self.layout = "final"
            classes = values[self.classes] if self.classes else torch.zeros_like(scores)
            return torch.cat([boxes, *(part.reshape(*boxes.shape[:-1], 1) for part in (scores, classes))], -1)
        if self.layout is None:
            self.layout = "corners" if (boxes[..., 2:] >= boxes[..., :2]).float().mean() > 0.99 else "centres"
        return torch.cat([boxes, as_class_scores(scores, boxes.shape[1])], -1)

    def _decode(self, reference: Tensor, found: Tensor) -> tuple[Candidates, Candidates]:
        self.layout = self.layout or guess_layout(reference)
        if self.layout is None:
            raise InputError(f"no boxes can be told in an output of shape {list(reference.shape)}; give its layout")
        return decode(reference, self.layout), decode(found, self.layout)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        expected, given = (side.take(suppress(side, _LOWEST)) for side in self._decode(reference, found))
        before, after = _matched_scores(expected, given, self.iou)
        lost = float((_weight(before) - _weight(after)).abs().sum())
        total = float(_weight(before).sum() + _weight(after).sum())
        wanted, there = before > self.threshold, after > self.threshold
        shown = (int(chosen.sum()) for chosen in (wanted, wanted & there, there & ~wanted))
        self._counts[sample] = _Count(lost, total, len(expected.scores), *shown)
        if total:
            self.errors[sample] = lost / total

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._counts |= other._counts

    @property
    def mean(self) -> float:
        total = sum(count.total for count in self._counts.values())
        return sum(count.lost for count in self._counts.values()) / total if total else 0.0

    @property
    def uncertainty(self) -> float:
        total, mean = sum(count.total for count in self._counts.values()), self.mean
        deviations = (count.lost - mean * count.total for count in self._counts.values())
        return math.hypot(*deviations) / total if total else 0.0

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """How far the scores, in logits, and the corners of the best anchors of either side have moved."""
        expected, given = self._decode(reference, found)
        if len(expected.scores) != len(given.scores):  # after suppression, rows do not correspond
            return found.flatten()[:0]
        best = torch.maximum(expected.scores, given.scores.detach())
        rows = best.topk(min(max(_BEST_ANCHORS, int((best > _LOWEST).sum())), len(best))).indices
        expected, given = expected.take(rows), given.take(rows)
        sides = (expected.corners[:, 2:] - expected.corners[:, :2]).clamp(min=1e-6).repeat(1, 2)
        moves = (given.corners - expected.corners) / sides * _MOVE_IN_LOGITS
        shifts = given.scores.logit(1e-4) - expected.scores.logit(1e-4)
        # The error's square grows with the noise, and the squares here sum to that over the tolerance.
        return torch.cat([shifts, moves.flatten()]) * _LOSS_PER_LOGIT / math.sqrt(self.tolerance * max(len(rows), 1))

    def show(self, error: float) -> str:
        return f"{100 * (1 - error):.1f}"

    def describe(self) -> str:
        if not self.suffices:
            return "these samples hold too few objects to show whether boxes are found again"
        wanted = sum(count.wanted for count in self._counts.values())
        kept = sum(count.kept for count in self._counts.values())
        new = sum(count.new for count in self._counts.values())
        return f"{kept} of {wanted} found again, {new} new; {super().describe()}"


def _weight(scores: Tensor) -> Tensor:
    return scores.clamp(_LOWEST, _HIGHEST).logit() - torch.tensor(_LOWEST).logit()


def _matched_scores(expected: Candidates, given: Candidates, iou: float) -> tuple[Tensor, Tensor]:
    """The score of each object on both sides: 0 on a side that lacks it. The best boxes choose first."""
    table, partners = overlaps(expected, given), torch.zeros_like(expected.scores)
    free = torch.ones_like(given.scores, dtype=torch.bool)
    for row, shares in enumerate(table):
        fitting = (free & (shares >= iou)).nonzero()
        if len(fitting):
            partners[row], free[fitting[0]] = given.scores[fitting[0]], False
    unmatched = given.scores[free]
    return torch.cat([expected.scores, torch.zeros_like(unmatched)]), torch.cat([partners, unmatched])
