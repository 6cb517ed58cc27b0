"""The metric for segmentation: do the same pixels belong to each mask?"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from qcore.accuracy.metrics.detections import are_scores
from qcore.accuracy.metrics.logits import are_probabilities
from qcore.accuracy.metrics.pooled import Pooled
from qcore.accuracy.metrics.sources import source_of
from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.metric import Claim, Example
from qcore.pipeline.sqnr import FEWEST_TO_VANISH, VANISHED_SHARE

_MASK_NAME = re.compile("mask", re.IGNORECASE)
_SEGMENTATION_NAME = re.compile("seg|logit", re.IGNORECASE)
_UPSAMPLING = ("Resize", "ConvTranspose", "DepthToSpace")
_SHORTEST_SIDE = 8
#: With fewer pixels than this in all masks together, the samples say too little.
_FEWEST_PIXELS = 256
#: A class that fewer samples have may be a speck that was a close call.
_FEWEST_WITH_CLASS = 4
#: A map is two-valued if under this share of its pixels lie away from both 0 and 1. A depth map or a picture is not.
_MOST_UNDECIDED = 0.1
#: For maps with many close calls. Noise at the usual floor on SQNR costs about half of this, or all with many classes.
_LOOSE_TOLERANCE = 0.1
_LEAST_PROBABILITY = 1e-6


@dataclass
class Masks(Pooled):
    """The intersection over union of the float model's masks and the new ones, over the pixels of all samples.

    It takes logits or probabilities. Where classes compete for a pixel, each picture's commonest class is its
    background, and is no mask. A small class cannot hide behind the large ones: if one that four samples have falls
    below an IoU of 0.25, that is the figure.

    It takes the place of the floor on SQNR for a Sigmoid map of the picture's size whose values are nearly all close
    to 0 or 1, and for scores of which the model takes the ArgMax. Other Sigmoid maps, and what looks like a segmenter's
    logits, keep that floor. All but the two-valued maps get a tolerance of 0.1.
    """

    #: One minus the least IoU.
    tolerance: float = 0.015
    #: The probability from which a pixel belongs to a mask, where classes do not compete.
    threshold: float = 0.5
    #: The axis of the classes. An output of shape [batch, height, width] is one mask.
    axis: int = 1
    #: Whether each pixel has one class, or each channel is a mask of its own. By default it is told from the values.
    exclusive: bool | None = None
    #: By the number of channels. For each class: the shared pixels, those of the union, and the samples with it.
    _classes: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

    title = "IoU"
    leniency = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.threshold < 1:
            raise InputError(f"the threshold is a probability between 0 and 1, not {self.threshold}")

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            if sample.ndim in (3, 4) and (claim := _claim(example, name)):
                yield claim

    @property
    def suffices(self) -> bool:
        return self.total >= _FEWEST_PIXELS

    @property
    def caveat(self) -> str | None:
        if self.total:
            return None
        return "no sample has a mask, so nothing shows that masks are still found; give pictures that have some"

    def _by_pixel(self, value: Tensor) -> Tensor:
        """[pixels, channels]"""
        if value.ndim < 4:
            return value.float().reshape(-1, 1)
        if not -value.ndim <= self.axis < value.ndim:
            raise InputError(f'the metric "masks" finds no axis {self.axis} in an output of shape {list(value.shape)}')
        return value.float().movedim(self.axis, -1).flatten(0, -2)

    def _compete(self, reference: Tensor) -> bool:
        if reference.shape[1] == 1 or self.exclusive is not None:
            return bool(self.exclusive) and reference.shape[1] > 1
        return are_probabilities(reference) or not are_scores(reference)

    def _areas(self, reference: Tensor, found: Tensor) -> tuple[int, int]:
        """The pixels in which the masks differ, and those of their union."""
        if self._compete(reference):
            expected, given = reference.argmax(1), found.argmax(1)
            background = expected.bincount().argmax()
            shared = int(((expected == given) & (expected != background)).sum())
            union = int((expected != background).sum() + (given != background).sum()) - shared
            return union - shared, union
        expected, given = self._above_threshold(reference, found)
        return int((expected ^ given).sum()), int((expected | given).sum())

    def _above_threshold(self, reference: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        least = self.threshold if are_scores(reference) else torch.tensor(self.threshold).logit()
        return reference > least, found > least

    def _by_class(self, reference: Tensor, found: Tensor) -> Tensor:
        """One sample's part of `_classes`."""
        if self._compete(reference):
            expected, given = reference.argmax(1), found.argmax(1)
            labels = expected, given, expected[expected == given]
            before, after, shared = (side.bincount(minlength=reference.shape[1]) for side in labels)
        else:
            expected, given = self._above_threshold(reference, found)
            before, after, shared = (side.sum(0) for side in (expected, given, expected & given))
        return torch.stack([shared, before + after - shared, (before > 0).long()])

    def _add_classes(self, counts: Tensor) -> None:
        self._classes[counts.shape[1]] = counts + self._classes.get(counts.shape[1], 0)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        reference, found = self._by_pixel(reference), self._by_pixel(found)
        self.count(sample, *self._areas(reference, found))
        if reference.shape[1] > 1:
            self._add_classes(self._by_class(reference, found))

    def merge(self, other: Self) -> None:
        super().merge(other)
        for counts in other._classes.values():
            self._add_classes(counts)

    def _vanished(self) -> tuple[float, int] | None:
        """The IoU and the number of the worst class, if it is all but lost, and the others hide that."""
        classes = [
            (shared / union, number)
            for counts in self._classes.values()
            for number, (shared, union, samples) in enumerate(counts.T.tolist())
            if union >= FEWEST_TO_VANISH and samples >= _FEWEST_WITH_CLASS
        ]
        return min(classes) if classes and min(classes)[0] < min(VANISHED_SHARE, 1 - super().mean) else None

    @property
    def mean(self) -> float:
        return 1 - vanished[0] if (vanished := self._vanished()) else super().mean

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        reference, found = self._by_pixel(reference), self._by_pixel(found)
        are_logits, compete = not are_scores(reference), self._compete(reference)

        def log_probabilities(value: Tensor) -> Tensor:
            if are_logits:
                return (value if compete else torch.stack([torch.zeros_like(value), value], -1)).log_softmax(-1)
            return (value if compete else torch.stack([1 - value, value], -1)).clamp(min=_LEAST_PROBABILITY).log()

        _, area = self._areas(reference, reference)
        return self.flip_residuals(log_probabilities(reference), log_probabilities(found), area)

    def show(self, error: float) -> str:
        return f"{1 - error:.3f}"

    def describe(self) -> str:
        if not self.total:
            return "no pixel lies in a mask"
        but = f"but class {vanished[1]} has " if (vanished := self._vanished()) else ""
        return f"{self.total - self.lost:,.0f} of {self.total:,.0f} mask pixels agree, {but}{super().describe()}"

    def figures(self) -> dict[str, float]:
        return {"iou": round(1 - self.mean, 4)} if self.total else {}


def _claim(example: Example, name: str) -> Claim | None:
    graph, value, axis = example.graph, example.floats[name], 1
    source = source_of(graph, name)
    if source and source.kind == "Transpose" and list(source.attributes.get("perm", ())) == [0, 2, 3, 1]:
        source, axis = source_of(graph, source.inputs[0]), -1
    if source is None or value.ndim not in (3, 4):
        return None
    if source.kind in ("Softmax", "LogSoftmax") and source.attributes.get("axis", -1) in (-1, 3) and axis == 1:
        axis = -1
    channels, *sides = value.movedim(axis, 1).shape[1:] if value.ndim == 4 else (1, *value.shape[1:])
    pictures = [given for given in example.feed.values() if getattr(given, "ndim", 0) == 4]
    same_size = [given for given in pictures if sides in (list(given.shape[2:]), list(given.shape[1:3]))]
    if min(sides) < _SHORTEST_SIDE or not pictures or (value.ndim == 3 and not same_size):
        return None
    options: dict[str, object] = {"axis": axis}
    undecided = float(((value > 0.05) & (value < 0.95)).float().mean())
    if source.kind == "Sigmoid" and same_size and undecided < _MOST_UNDECIDED and channels != 3:
        return Claim(name, 0.5, options, certain=True)
    if name not in example.asked:
        options["tolerance"] = _LOOSE_TOLERANCE
    if value.ndim == 4 and _is_chosen_from(graph, name, axis):
        return Claim(name, 0.5, options, certain=True)
    if _MASK_NAME.search(name) and source.kind not in ("Softmax", "LogSoftmax"):
        return Claim(name, 0.5, options | {"exclusive": False})
    is_scores = source.kind in ("Softmax", "LogSoftmax") or _SEGMENTATION_NAME.search(name)
    if is_scores and value.ndim == 4 and _scales_up(graph):
        return Claim(name, 0.5, options)
    is_picture = any(given.shape == value.shape for given in same_size) and channels > 1
    is_map = source.kind == "Sigmoid" or (bool(same_size) and _classifies_pixels(graph, source))
    return Claim(name, 0.2, options) if is_map and not is_picture else None


def _is_chosen_from(graph: Graph, name: str, axis: int) -> bool:
    """Whether the model itself makes labels of these scores."""
    readers = graph.consumers(name)
    return any(reader.kind == "ArgMax" and reader.attributes.get("axis", 0) % 4 == axis % 4 for reader in readers)


def _scales_up(graph: Graph) -> bool:
    return any(operation.kind in _UPSAMPLING for operation in graph.walk())


def _classifies_pixels(graph: Graph, source: Operation) -> bool:
    """A segmenter scales its features back up, and ends in a 1x1 convolution, which may be resized."""
    last = source_of(graph, source.inputs[0]) if source.kind == "Resize" else source
    weight = graph.constant(last, 1) if last and last.kind == "Conv" else None
    is_pointwise = weight is not None and weight.shape[2:].numel() == 1
    return is_pointwise and _scales_up(graph)
