"""From a detector's output, in one of the usual layouts, to its boxes."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qcore.accuracy.metrics.logits import are_probabilities

Layout = Literal["yolov8", "yolov5", "grid", "corners", "centres", "final"]

#: The overlap from which suppression takes two boxes of a class for one.
_SUPPRESSION = 0.45
_MOST_CANDIDATES = 300
#: The side of a box on a grid, in cells: neighbouring cells then overlap by a half, and stand for one object.
_GRID_SIDE = 3.01
#: Fewer rows than this are no list of anchors.
_FEWEST_ANCHORS = 32


class Head(NamedTuple):
    """How one output holds boxes and their scores."""

    layout: Layout
    #: How many fields follow the scores: keypoints, coefficients of masks, or an angle.
    extra: int = 0


class Candidates(NamedTuple):
    """One image's boxes as [N, 4] corners, each with its best class and that class's score."""

    corners: Tensor
    scores: Tensor
    classes: Tensor

    def take(self, rows: Tensor) -> Candidates:
        return Candidates(self.corners[rows], self.scores[rows], self.classes[rows])


def decode(value: Tensor, layout: Layout, extra: int = 0) -> Candidates:
    """Every anchor of one image. Gradients reach the corners and the scores."""
    if layout == "grid":
        return _decode_grid(value.float())
    rows = _as_rows(value.float(), layout)
    if layout == "final":
        return Candidates(rows[:, :4], rows[:, 4], rows[:, 5].round())
    rows = rows[:, : rows.shape[1] - extra]
    scores = rows[:, 4:5] * rows[:, 5:] if layout == "yolov5" else rows[:, 4:]
    corners = rows[:, :4] if layout == "corners" else _corners(rows[:, :2], rows[:, 2:4])
    return Candidates(corners, *scores.max(1))


def extra_fields(value: Tensor, layout: Layout, extra: int) -> Tensor:
    """[anchors, extra]: what follows the scores."""
    rows = _as_cells(value).flatten(0, 1) if layout == "grid" else _as_rows(value, layout)
    return rows[:, rows.shape[1] - extra :].float()


def grid_offsets(value: Tensor) -> Tensor:
    """[anchors, 4]: what lies between a cell's objectness and its classes."""
    return _as_cells(value).flatten(0, 1)[:, 1:5].float()


def _as_rows(value: Tensor, layout: Layout | None) -> Tensor:
    """[anchors, fields]. YOLO heads come either way round, and have more anchors than fields."""
    matrix = value.reshape(value.shape[-2:])
    return matrix.T if layout in ("yolov8", "yolov5", None) and matrix.shape[0] < matrix.shape[1] else matrix


def _corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def _as_cells(value: Tensor) -> Tensor:
    """[rows, columns, fields]. The two sides of a grid are more alike than either is to the number of fields."""
    first, middle, last = value.shape[-3:]
    cells = value.reshape(first, middle, last)
    return cells.movedim(0, -1) if abs(middle - last) <= abs(first - middle) else cells


def _decode_grid(value: Tensor) -> Candidates:
    """Each cell has an objectness, four offsets and the classes. As offsets have no one meaning, boxes are cells."""
    cells = _as_cells(value)
    places = torch.cartesian_prod(*(torch.arange(size, device=value.device) for size in cells.shape[:2])).float()
    fields = cells.flatten(0, 1)
    best, classes = fields[:, 5:].max(1)
    scores = fields[:, 0] * best
    return Candidates(_corners(places, torch.full_like(places, _GRID_SIDE)), scores, classes)


def are_scores(value: Tensor) -> bool:
    return bool(value.numel() and value.min() >= 0 and value.max() <= 1)


def guess_head(value: Tensor, score_fields: int | None = None) -> Head | None:
    """How one image's output holds boxes, by its shape and its values; None if it is no detector's.

    `score_fields` says how many scores follow each box, where the graph shows that.
    """
    if value.ndim == 4 and len(value) == 1:
        cells = _as_cells(value)
        if cells.shape[2] < 6 or not are_scores(cells[..., 0]) or are_scores(cells[..., 1:5]):
            return None
        return Head("grid") if are_scores(cells[..., 5:]) else None
    if value.ndim not in (2, 3) or value.shape[:-2].numel() != 1:
        return None
    rows = _as_rows(value, "final")
    if rows.shape[1] >= 6 and are_scores(rows[:, 4]) and rows[:, 5].equal(rows[:, 5].round()):
        is_ranked = bool((rows[1:, 4] <= rows[:-1, 4]).all() and rows[0, 4] > rows[-1, 4])
        if rows.shape[1] == 6 or is_ranked:
            return Head("final", rows.shape[1] - 6) if (rows[:, 2:4] >= rows[:, :2]).all() else None
    rows = _as_rows(value, None)
    if len(rows) < _FEWEST_ANCHORS or rows.shape[1] < 5:
        return None
    scores = rows[:, 4 : 4 + (score_fields or _count_score_fields(rows))]
    if not are_scores(scores) or (rows[:, 2:4] < 0).any():
        return None
    if are_scores(rows[:, :4]) and not _spread_over_the_image(rows):
        return None
    # Without an objectness the class scores themselves say that most anchors hold nothing.
    has_objectness = scores.shape[1] > 1 and scores[:, 1:].amax(1).median() > 10 * scores[:, 0].median() + 0.05
    return Head("yolov5" if has_objectness else "yolov8", rows.shape[1] - 4 - scores.shape[1])


def _count_score_fields(rows: Tensor) -> int:
    """The run of fields in 0..1 behind the boxes. Where others follow, only rare high scores show a detector."""
    run = int(((rows[:, 4:] >= 0) & (rows[:, 4:] <= 1)).all(0).cumprod(0).sum())
    return run if run == rows.shape[1] - 4 or rows[:, 4].median() < 0.05 else 0


def _spread_over_the_image(rows: Tensor) -> bool:
    """Whether four columns in 0..1 are boxes, beside scores that are mostly near zero."""
    return bool(rows[:, :2].median() > 0.25 and rows[:, 4].median() < 0.05)


def as_class_scores(scores: Tensor, anchors: int) -> Tensor:
    """[batch, anchors, classes] in 0..1 and without a background class, from a separate output of scores or logits."""
    scores = scores.float() if scores.ndim == 3 else scores.float()[..., None]
    scores = scores if scores.shape[1] == anchors else scores.mT
    if not are_scores(scores):
        # Where every anchor's best logit is high, the classes compete, and one of them is the background.
        scores = scores.softmax(-1) if scores.amax(-1).median() > 0 and scores.shape[-1] > 1 else scores.sigmoid()
    if scores.shape[-1] > 1 and are_probabilities(scores):
        background = int(scores.mean((0, 1)).argmax())
        return torch.cat([scores[..., :background], scores[..., background + 1 :]], -1)
    return scores


def overlaps(one: Candidates, other: Candidates) -> Tensor:
    """The intersection over union of each pair of boxes; 0 where their classes differ."""
    a, b = one.corners[:, None], other.corners[None]
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return (shared / (areas - shared).clamp(min=1e-12)) * (one.classes[:, None] == other.classes)


def suppress(candidates: Candidates, least: float, iou: float = _SUPPRESSION, most: int = _MOST_CANDIDATES) -> Tensor:
    """The rows that score above `least` and survive non-maximum suppression, best first."""
    order = candidates.scores.argsort(descending=True, stable=True)[:most]
    order = order[candidates.scores[order] > least]
    rivals = (overlaps(candidates.take(order), candidates.take(order)) > iou).triu(1)
    alive = torch.ones_like(order, dtype=torch.bool)
    for row in range(len(order)):
        if alive[row]:
            alive &= ~rivals[row]
    return order[alive]
