"""The metric for detectors: are the float model's boxes found again?

A few dozen photos hold few boxes above a useful threshold, and fewer that cross it. So the figure is the F1 over all
thresholds at once: a box counts by the length of the range of thresholds, in logits, for which it is there.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.box_outputs import box_decoding, decoded_head, heads, prototypes_of, separate_boxes
from qcore.accuracy.metrics.box_parts import Parts, differences, edge_shifts, score_changes
from qcore.accuracy.metrics.detections import (
    Candidates,
    Layout,
    as_class_scores,
    decode,
    extra_fields,
    grid_offsets,
    guess_head,
    overlaps,
    suppress,
)
from qcore.accuracy.metrics.pooled import Pooled
from qcore.errors import InputError, suggest
from qcore.pipeline.metric import Claim, Example, Metric

_F1, _SCORES, _EDGES = "F1 over all thresholds", "scores", "box edges"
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
#: The parts of so many of an image's best boxes are compared. Each mask takes a product with all prototypes.
_MOST_COMPARED = 32
#: Edges that move by this share of their box's side between two images cannot all round to the same values.
_CLEAR_MOVE = 0.02


@dataclass
class Boxes(Metric):
    """The float model's detections that are found again, and new ones; and the parts of each.

    The boxes, their scores, their edges, and any keypoints, masks or angles each get a figure up to 100.
    The lowest is held to the tolerance.

    A box is found again if the new model has one of its class at `iou`. The default limit is 93, which means:

    - F1: it is taken over all thresholds from 0.02 to 0.95, as a few dozen photos hold few sure boxes.
    - Scores, and keypoints' confidences: they change by 0.035 on average.
    - Box edges: they move by 7% of the box's side.
    - Box offsets, of a head on a grid: they change by 0.14 on average.
    - Keypoints: they move by 3.5% of the box's size.
    - Masks: an IoU of 0.93 within the box, from the coefficients and their prototypes.
    - Angles: they turn by 3°.
    """

    #: The largest share that may be lost: of the boxes, where it is one minus the F1, and of each of their parts.
    tolerance: float = 0.07
    #: How the output holds boxes: as a head of yolov8 or yolov5, on a grid, as final rows of corners, score and class,
    #: or as corners or centres with separate `scores`. By default it is told from the values.
    layout: Layout | None = None
    #: The output that holds the scores, if they are apart from the boxes.
    scores: str | None = None
    #: The output that holds the classes, if they are apart from the scores.
    classes: str | None = None
    #: How many fields follow the scores: keypoints, coefficients of masks, or an angle. By default it is told from the
    #: graph and the values.
    extra: int | None = None
    #: The output of shape [batch, extra, height, width] that those coefficients weigh into masks.
    prototypes: str | None = None
    #: The score from which the summary counts a box.
    threshold: float = 0.25
    #: The intersection over union from which a box counts as found again.
    iou: float = 0.5
    #: By its title, what is lost of the boxes and of each of their parts.
    _losses: dict[str, Pooled] = field(default_factory=lambda: defaultdict(Pooled), init=False, repr=False)
    #: The float model's "candidates" at the lowest threshold; and boxes "wanted", "kept" and "new" at `threshold`.
    _counts: Counter[str] = field(default_factory=Counter, init=False, repr=False)
    #: Those of one image's head and prototypes, which `read` has flattened into one row.
    _shapes: list[torch.Size] = field(default_factory=list, init=False, repr=False)
    #: The corners of the last image's anchors, in the float model and in the other.
    _last_corners: tuple[Tensor, Tensor] | None = field(default=None, init=False, repr=False)

    leniency = 4.0
    power = 2.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, head in heads(example).items():
            yield Claim(name, 0.55, head._asdict() | {"prototypes": prototypes_of(example, head)}, certain=True)
        for name, parts in separate_boxes(example).items():
            user_names_parts = name in example.asked and "scores" in example.asked[name][1]
            yield Claim(name, 0.8, {} if user_names_parts else parts, certain=True)
        if tail := box_decoding(example):
            options = decoded._asdict() if (decoded := decoded_head(example, tail)) else {}
            yield Claim(next(iter(tail.graph.inputs)), 1.0, options, decode=tail.decode, certain=True)

    @property
    def suffices(self) -> bool:
        return self._counts["candidates"] >= _FEWEST_BOXES

    @property
    def chance(self) -> float:
        return 1.0

    @property
    def caveat(self) -> str | None:
        if self.suffices and self._counts["wanted"]:
            return None
        return (
            f"the samples hold {self._counts['wanted'] or 'no'} objects that score {self.threshold:g}, too few to show "
            "that objects are still found; give photos with objects"
        )

    def read(self, values: Mapping[str, Tensor], name: str) -> Tensor:
        """Separate outputs are joined into rows."""
        for other in filter(None, (self.scores, self.classes, self.prototypes)):
            if other not in values:
                raise InputError(f'the metric "boxes" reads "{other}", which is no output{suggest(other, values)}')
        if self.scores is None and self.prototypes:
            return self._with_prototypes(values[name], values[self.prototypes])
        if self.scores is None:
            return values[name]
        boxes, scores = values[name].float(), values[self.scores]
        self.extra = 0
        if self.classes or boxes.ndim == 2:
            self.layout = "final"
            classes = values[self.classes] if self.classes else torch.zeros_like(scores)
            return torch.cat([boxes, *(part.reshape(*boxes.shape[:-1], 1) for part in (scores, classes))], -1)
        if self.layout is None:
            self.layout = "corners" if (boxes[..., 2:] >= boxes[..., :2]).float().mean() > 0.99 else "centres"
        return torch.cat([boxes, as_class_scores(scores, boxes.shape[1])], -1)

    def _with_prototypes(self, head: Tensor, prototypes: Tensor) -> Tensor:
        self.extra = prototypes.shape[1] if self.extra is None and prototypes.ndim == 4 else self.extra
        if head.ndim != 3 or prototypes.ndim != 4 or prototypes.shape[:2] != (len(head), self.extra):
            raise InputError(f'"{self.prototypes}" has the shape {list(prototypes.shape)}, and not that of prototypes')
        self._shapes = [head.shape[1:], prototypes.shape[1:]]
        return torch.cat([head.flatten(1), prototypes.flatten(1)], 1)

    def _unpacked(self, value: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self._shapes:
            return value, None
        head, prototypes = value.flatten().float().split([shape.numel() for shape in self._shapes])
        return head.reshape(self._shapes[0]), prototypes.reshape(self._shapes[1])

    def candidates(self, value: Tensor) -> Candidates:
        """Every anchor of one image, from what `read` gave. The first image tells the layout, if that is open."""
        head, _ = self._unpacked(value)
        if self.layout is None or self.extra is None:
            guessed = guess_head(head, min(head.shape[-2:]) - 4 - self.extra if self.extra else None)
            self.layout = self.layout or (guessed.layout if guessed else None)
            self.extra = (guessed.extra if guessed else 0) if self.extra is None else self.extra
        if self.layout is None:
            raise InputError(f"no boxes can be told in an output of shape {list(head.shape)}; give its layout")
        fields = head.shape[-1] if self.layout == "final" else min(head.shape[-2:])
        if self.extra and not 0 < self.extra < fields - 4:
            raise InputError(f"an output of shape {list(head.shape)} has no {self.extra} fields behind its scores")
        return decode(head, self.layout, self.extra)

    def _parts(self, value: Tensor, candidates: Candidates) -> Parts:
        assert self.layout
        head, prototypes = self._unpacked(value)
        offsets = grid_offsets(head) if self.layout == "grid" else None
        return Parts(candidates.corners, extra_fields(head, self.layout, self.extra or 0), prototypes, offsets)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        expected, given = self.candidates(reference), self.candidates(found)
        rows, others = suppress(expected, _LOWEST), suppress(given, _LOWEST)
        partners = _match(expected.take(rows), given.take(others), self.iou)
        self._add_boxes(sample, *_paired_scores(expected.scores[rows], given.scores[others], partners))
        self._counts["candidates"] += len(rows)
        rows = rows[:_MOST_COMPARED]
        others = torch.cat([others, others.new_full((1,), -1)])[partners[:_MOST_COMPARED]]
        if self.layout != "final" and len(expected.scores) == len(given.scores):
            # An anchor is best compared with itself, though suppression may keep its neighbour on the other side.
            others = rows.where(self._in_place(expected, given, rows), others)
            best = expected.scores.topk(min(_MOST_COMPARED, len(expected.scores))).indices
            best = best[self._in_place(expected, given, best)]
            changes = score_changes(expected.scores[best], given.scores[best])
            self._add_changes(sample, {_SCORES: changes}, expected.scores[best])
        rows, others = rows[others >= 0], others[others >= 0]
        parts = differences(self._parts(reference, expected), self._parts(found, given), rows, others)
        edges = edge_shifts(expected.corners[rows], given.corners[others])
        if self._stand_still(expected.corners, given.corners):
            edges = torch.ones_like(edges)
        self._last_corners = expected.corners.clone(), given.corners.clone()
        self._add_changes(sample, parts | {_EDGES: edges}, expected.scores[rows])
        self.errors = dict(self._weakest.errors)

    def _stand_still(self, expected: Tensor, given: Tensor) -> bool:
        """Whether the boxes no longer follow the image. Fixed anchors would still overlap most of the right ones."""
        if self.layout == "final" or self._last_corners is None:
            return False
        last_expected, last_given = self._last_corners
        if expected.shape != last_expected.shape or not torch.equal(given, last_given):
            return False
        return bool(edge_shifts(last_expected, expected).abs().median() > _CLEAR_MOVE)

    def _in_place(self, expected: Candidates, given: Candidates, rows: Tensor) -> Tensor:
        """Which of these rows hold the same box on both sides. A head that ranks its anchors may reorder them."""
        before = expected.take(rows)
        return overlaps(before, before._replace(corners=given.corners[rows])).diagonal() >= self.iou

    def _add_changes(self, sample: int, changes: Mapping[str, Tensor], scores: Tensor) -> None:
        weights = _weight(scores)
        for title, change in changes.items():
            shares = change.abs().nan_to_num(1).mean(1).clamp(max=1)
            self._losses[title].count(sample, float(shares @ weights), float(weights.sum()))

    def _add_boxes(self, sample: int, before: Tensor, after: Tensor) -> None:
        lost = float((_weight(before) - _weight(after)).abs().sum())
        self._losses[_F1].count(sample, lost, float(_weight(before).sum() + _weight(after).sum()))
        wanted, there = before > self.threshold, after > self.threshold
        self._counts.update(
            wanted=int(wanted.sum()), kept=int((wanted & there).sum()), new=int((there & ~wanted).sum())
        )

    def merge(self, other: Self) -> None:
        self._counts += other._counts
        for title, loss in other._losses.items():
            self._losses[title].merge(loss)
        self.errors = dict(self._weakest.errors)

    @property
    def title(self) -> str:  # type: ignore[override]
        """That of the weakest figure."""
        return max(self._losses, key=lambda title: self._losses[title].mean, default=_F1)

    @property
    def _weakest(self) -> Pooled:
        return self._losses[self.title]

    @property
    def mean(self) -> float:
        return self._weakest.mean

    @property
    def uncertainty(self) -> float:
        """That of the figure which may be the weakest on other samples."""
        return (max((loss.mean + 2 * loss.uncertainty for loss in self._losses.values()), default=0) - self.mean) / 2

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """How far the scores, in logits, the corners and the further parts of the best anchors have moved."""
        expected, given = self.candidates(reference), self.candidates(found)
        if len(expected.scores) != len(given.scores):  # after suppression, rows do not correspond
            return found.flatten()[:0]
        best = torch.maximum(expected.scores, given.scores.detach())
        rows = best.topk(min(max(_BEST_ANCHORS, int((best > _LOWEST).sum())), len(best))).indices
        moves = edge_shifts(expected.corners[rows], given.corners[rows]) * _MOVE_IN_LOGITS
        shifts = given.scores[rows].logit(1e-4) - expected.scores[rows].logit(1e-4)
        residuals = [torch.cat([shifts, moves.flatten()]) * _LOSS_PER_LOGIT / math.sqrt(max(len(rows), 1))]
        rows = rows[:_MOST_COMPARED]
        for change in differences(self._parts(reference, expected), self._parts(found, given), rows, rows).values():
            residuals.append(change.flatten() / math.sqrt(change.numel()))
        # The error's square grows with the noise, and the squares here sum to that over the tolerance.
        return torch.cat(residuals) / math.sqrt(self.tolerance)

    def show(self, error: float) -> str:
        return f"{100 * (1 - error):.1f}"

    def describe(self) -> str:
        if not self.suffices:
            return "these samples hold too few objects to show whether boxes are found again"
        titles = [*(title for title in self._losses if title not in (_SCORES, _EDGES, self.title)), self.title]
        figures = ", ".join(f"{title} {self.show(self._losses[title].mean)}" for title in titles)
        return "{kept} of {wanted} boxes found again, {new} new; ".format_map(self._counts) + figures

    def figures(self) -> dict[str, float]:
        counts = {f"boxes_{kind}": self._counts[kind] for kind in ("wanted", "kept", "new")}
        keys = {title: "f1" if title == _F1 else title.replace(" ", "_") for title in self._losses}
        return counts | {key: round(100 * (1 - self._losses[title].mean), 2) for title, key in keys.items()}


def _weight(scores: Tensor) -> Tensor:
    return scores.clamp(_LOWEST, _HIGHEST).logit() - torch.tensor(_LOWEST).logit()


def _match(expected: Candidates, given: Candidates, iou: float) -> Tensor:
    """For each expected box its row among the given ones, or -1. The best boxes choose first."""
    partners = torch.full_like(expected.scores, -1, dtype=torch.long)
    free = torch.ones_like(given.scores, dtype=torch.bool)
    for row, shares in enumerate(overlaps(expected, given)):
        fitting = (free & (shares >= iou)).nonzero()
        if len(fitting):
            partners[row], free[fitting[0]] = fitting[0], False
    return partners


def _paired_scores(expected: Tensor, given: Tensor, partners: Tensor) -> tuple[Tensor, Tensor]:
    """The score of each object on both sides: 0 on a side that lacks it."""
    is_new = ~torch.isin(torch.arange(len(given), device=given.device), partners)
    again = torch.cat([given, given.new_zeros(1)])[partners]
    return torch.cat([expected, torch.zeros_like(given[is_new])]), torch.cat([again, given[is_new]])
