"""Average precision, as COCO's evaluation defines it (Lin et al. 2014)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcore.accuracy.metrics.detections import Candidates, overlaps

#: The least IoU of a hit, for each of the ten figures that mAP50-95 is the mean of.
_IOUS = torch.linspace(0.5, 0.95, 10, dtype=torch.float64)
_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))  # COCO's own, to the last bit


class Matches(NamedTuple):
    """The detections in some photos, and the objects that are there."""

    scores: Tensor
    classes: Tensor
    #: [detections, IoUs]: whether it found an object.
    hits: Tensor
    #: The class of each object.
    objects: Tensor


def match(found: Candidates, objects: Candidates) -> Matches:
    """Each detection of one photo, best first, takes the free object of its class that it overlaps most."""
    hits = torch.zeros(len(found.scores), len(_IOUS), dtype=torch.bool)
    free = torch.ones(len(_IOUS), len(objects.scores), dtype=torch.bool)
    table = overlaps(found, objects)
    for row in (table >= _IOUS[0]).any(1).nonzero()[:, 0].tolist():
        overlap, chosen = (table[row] * free).max(1)
        hits[row] = overlap >= _IOUS
        free[hits[row], chosen[hits[row]]] = False
    return Matches(found.scores, found.classes.long(), hits, objects.classes.long())


def joined(photos: Sequence[Matches]) -> Matches:
    return Matches(*map(torch.cat, zip(*photos, strict=True)))


def mean_average_precision(matches: Matches) -> Tensor:
    """At each IoU, the mean over the classes that have objects; 0 where there are none."""
    order = matches.scores.argsort(descending=True, stable=True)
    hits, classes = matches.hits[order], matches.classes[order]
    numbers, counts = matches.objects.unique(return_counts=True)
    each = [
        _average_precision(hits[classes == number], int(count)) for number, count in zip(numbers, counts, strict=True)
    ]
    return torch.stack(each).mean(0) if each else torch.zeros_like(_IOUS)


def _average_precision(hits: Tensor, objects: int) -> Tensor:
    """The mean, over 101 recalls, of the best precision at that recall or above."""
    found = hits.T.double().cumsum(1).contiguous()
    precision = found / torch.arange(1, len(hits) + 1)
    best = torch.cat([precision.flip(1).cummax(1).values.flip(1), torch.zeros(len(_IOUS), 1)], 1)
    reached = torch.searchsorted(found / objects, _RECALLS.repeat(len(_IOUS), 1))
    return best.gather(1, reached).mean(1)
