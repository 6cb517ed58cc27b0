"""The parts of a detection: its score, its edges, and keypoints, a mask or an angle.

Each part's differences are scaled so that their mean size is the share of the part that is lost. So one tolerance
serves them all, and a part in pixels hides none that lies below 1.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qcore.accuracy.metrics.detections import are_scores

#: A keypoint is lost once it moves by this share of its box's size, a confidence by this much, and an angle by this.
_LOST_MOVE, _LOST_CONFIDENCE, _LOST_TURN = 0.5, 0.5, math.pi / 4


class Parts(NamedTuple):
    """Of each of one image's anchors."""

    corners: Tensor
    #: The fields that follow the scores.
    fields: Tensor
    #: [channels, height, width], where those fields are coefficients of masks.
    prototypes: Tensor | None
    #: On a grid: the four fields that place a box in its cell, and give its size.
    offsets: Tensor | None


def edge_shifts(expected: Tensor, given: Tensor) -> Tensor:
    """How far each edge has moved, as a share of its box's side."""
    return (given - expected) / (expected[:, 2:] - expected[:, :2]).clamp(min=1e-6).repeat(1, 2)


def score_changes(expected: Tensor, given: Tensor) -> Tensor:
    return (given - expected)[:, None] / _LOST_CONFIDENCE


def differences(expected: Parts, given: Parts, rows: Tensor, partners: Tensor) -> dict[str, Tensor]:
    """For each further part, a row of differences between each of `rows` and its partner in `given`."""
    found = _field_differences(expected, given, rows, partners)
    if expected.offsets is not None and given.offsets is not None:
        # A size is a logarithm or a logit, so each of its two edges moves by about half of its change.
        found["box offsets"] = (given.offsets[partners] - expected.offsets[rows]) / 2
    return found


def _field_differences(expected: Parts, given: Parts, rows: Tensor, partners: Tensor) -> dict[str, Tensor]:
    before, after, corners = expected.fields[rows], given.fields[partners], expected.corners[rows]
    if not before.numel():
        return {}
    if expected.prototypes is not None and given.prototypes is not None:
        inside = _inside(corners, expected.corners, *expected.prototypes.shape[1:])
        masks = (before @ expected.prototypes.flatten(1)).sigmoid(), (after @ given.prototypes.flatten(1)).sigmoid()
        unions = (torch.maximum(*masks).detach() * inside).mean(1, keepdim=True)
        # An empty mask counts as one that fills a tenth of its box, so that a few stray pixels do not lose it.
        unions = torch.maximum(unions, inside.float().mean(1, keepdim=True) / 10).clamp(min=1e-12)
        return {"masks": (masks[1] - masks[0]) * inside / unions}
    if before.shape[1] == 1 and expected.fields.abs().max() <= 2 * math.pi:
        return {"angles": (after - before) / _LOST_TURN}
    if width := _keypoint_width(expected):
        return _keypoint_differences(before.unflatten(1, (-1, width)), after.unflatten(1, (-1, width)), corners)
    spreads = expected.fields.std(0, correction=0)
    spreads = spreads.where(spreads > 0, expected.fields.abs().amax(0)).clamp(min=1e-6)
    return {"further fields": (after - before) / spreads}


def _keypoint_differences(before: Tensor, after: Tensor, corners: Tensor) -> dict[str, Tensor]:
    sizes = (corners[:, 2:] - corners[:, :2]).mean(1).clamp(min=1e-6)
    moves = (after - before)[..., :2] / (sizes[:, None, None] * _LOST_MOVE)
    if before.shape[2] == 2:
        return {"keypoints": moves.flatten(1)}
    visible = before[..., 2:] / before[..., 2:].mean(1, keepdim=True).clamp(min=1e-6)
    return {"keypoints": (moves * visible).flatten(1), "confidences": (after - before)[..., 2] / _LOST_CONFIDENCE}


def _keypoint_width(parts: Parts) -> int | None:
    """3 for points with confidences and 2 for bare ones, if the fields are places near their boxes."""
    centres = (parts.corners[:, :2] + parts.corners[:, 2:]) / 2
    near = max((parts.corners[:, 2:] - parts.corners[:, :2]).median(), centres.std(correction=0))
    for width in (3, 2):
        if parts.fields.shape[1] % width == 0:
            points = parts.fields.unflatten(1, (-1, width))
            distances = (points[..., :2] - centres[:, None]).abs().median(0).values
            if distances.max() < near and (width == 2 or are_scores(points[..., 2])):
                return width
    return None


def _inside(corners: Tensor, all_corners: Tensor, height: int, width: int) -> Tensor:
    """[boxes, pixels]: a mask counts only within its box. The anchors' centres reach about to the picture's edges."""
    picture = ((all_corners[:, :2] + all_corners[:, 2:]) / 2).amax(0).clamp(min=1e-6)
    cells = corners.detach() / picture.repeat(2) * corners.new_tensor([width, height]).repeat(2)
    left, top, right, bottom = cells.T[..., None]
    columns, rows = (torch.arange(size, device=corners.device) for size in (width, height))
    across, down = (columns + 1 > left) & (columns < right), (rows + 1 > top) & (rows < bottom)
    return torch.flatten(down[:, :, None] & across[:, None], 1)
