"""A detector's mAP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcore.accuracy.metrics.boxes import Boxes
from qcore.accuracy.metrics.detections import Candidates, suppress
from qcore.builtin.labels.names import classes_file, classes_named, folded, listed_names, model_names
from qcore.builtin.labels.precision import Matches, joined, match, mean_average_precision
from qcore.builtin.labels.scoring import Outcome
from qcore.builtin.labels.yolo import Box, Pairs, pair_files, pair_listed, read_boxes
from qcore.builtin.readers.datasets import Dataset
from qcore.builtin.readers.frames import Frame
from qcore.errors import InputError
from qcore.execute.padding import are_batched, by_sample
from qcore.folders import is_dataset
from qcore.graph.writing import properties
from qcore.pipeline.job import Job
from qcore.pipeline.metric import Values
from qcore.pipeline.requirement import Requirement

#: The settings with which Ultralytics validates: the least score, the IoU of suppression, and the most boxes.
_LEAST_SCORE, _SUPPRESSION, _MOST_BOXES = 0.001, 0.7, 300
#: So many of the best anchors go into suppression.
_MOST_CANDIDATES = 1000
#: Boxes that all end before this are in shares of the input's sides, and not in pixels.
_LARGEST_SHARE = 4.0
#: Below this mAP50 in float, labels or preprocessing are likelier to be wrong than the model.
_DOUBTFUL = 0.05


@dataclass
class Detection:
    requirement: Requirement
    boxes: Boxes
    objects: dict[Path, list[Box]]
    #: Phrases on how the labels were read.
    notes: list[str]
    photos: list[Path]
    metric: str = "map"

    @classmethod
    def read(cls, job: Job, requirement: Requirement, labels: Path, data: Path) -> Detection:
        boxes = requirement.metric
        assert isinstance(boxes, Boxes)
        if is_dataset(labels):
            dataset = Dataset.read(labels)
            split = dataset.first_present("val", "test", "train")
            pairs, listed = pair_listed(dataset.photos(split), labels), dataset.names
            notes = [f'the photos are from "{split}"']
        else:
            pairs = pair_files(labels, data)
            listed = _listed_beside(pairs.labels) if model_names(job.graph) else {}
            notes = [] if pairs.photos.samefile(data) else [f'the photos are those in "{pairs.photos}"']
        objects = read_boxes(pairs.files, has_keypoints="kpt_shape" in properties(job.graph))
        if not any(objects.values()):
            raise InputError(f'the label files in "{pairs.labels}" hold no object, so there is no mAP')
        objects = _in_models_classes(objects, pairs, listed, model_names(job.graph))
        if unlabelled := sum(file is None for file in pairs.files.values()):
            notes.append(f"{unlabelled:,} of {len(objects):,} photos have no label file, and count as empty")
        task = cls(requirement, boxes, objects, notes, list(objects))
        task._settle_layout(job)
        return task

    def _settle_layout(self, job: Job) -> None:
        feed = job.samples[0]
        output = self.output(job.executor(quantized=False).run(feed))
        self.boxes.candidates(by_sample(feed, output, are_batched(job.samples))[0])
        if self.boxes.layout == "grid":
            raise InputError(
                f'mAP needs decoded boxes, and none can be told in "{self.requirement.name}"; export the model with '
                'its box decoding, or give --judge "NAME=boxes:layout=…"'
            )

    def output(self, values: Values) -> Tensor:
        name, decoding = self.requirement.name, self.requirement.decode
        return self.boxes.read({**values, name: decoding(values)} if decoding else values, name)

    def predict(self, output: Tensor, photo: Path, frame: Frame) -> Matches:
        """Boxes are compared in the model's input, within the part of the photo that it shows."""
        labelled = torch.tensor(self.objects[photo], dtype=torch.float64).reshape(-1, 5)
        start, sides = torch.tensor([frame.left, frame.top] * 2), torch.tensor([frame.width, frame.height] * 2)
        corners = _visible(start + labelled[:, 1:] * sides, frame)
        objects = Candidates(corners, torch.ones(len(corners)), labelled[:, 0])
        found = self._detections(output.cpu(), frame)
        return match(found, objects.take((corners[:, 2:] > corners[:, :2]).all(1)))

    def _detections(self, output: Tensor, frame: Frame) -> Candidates:
        found = self.boxes.candidates(output.nan_to_num(0, 0, 0))
        overlap = 1.0 if self.boxes.layout == "final" else _SUPPRESSION
        found = found.take(suppress(found, _LEAST_SCORE, overlap, _MOST_CANDIDATES)[:_MOST_BOXES])
        corners = found.corners.double()
        if (corners < _LARGEST_SHARE).all():
            corners = corners * torch.tensor(frame.canvas * 2)
        return found._replace(corners=_visible(corners, frame))

    def review(self, outcomes: Sequence[Outcome]) -> tuple[list[str], list[str]]:
        notes, warnings = list(self.notes), []
        if cut := sum(len(self.objects[outcome.photo]) - len(outcome.before.objects) for outcome in outcomes):
            notes.append(f"the input leaves out {cut:,} of the objects, and they do not count")
        if outcomes and mean_average_precision(joined([outcome.before for outcome in outcomes]))[0] < _DOUBTFUL:
            warnings.append(
                "the float model finds hardly any labelled object; check --mean, --std, --bgr and --resize, and that "
                "the labels number the classes as the model does"
            )
        return notes, warnings

    def figures(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        before, after = (
            joined([outcome.before for outcome in outcomes]),
            joined([outcome.after for outcome in outcomes]),
        )
        sides = {"float": self._figures(before), "quantized": self._figures(after)}
        return {"photos": len(outcomes), "objects": len(before.objects), **sides}

    def _figures(self, matches: Matches) -> dict[str, float]:
        precisions = 100 * mean_average_precision(matches)
        hits = matches.hits[matches.scores > self.boxes.threshold, 0]
        return {
            "map50": round(float(precisions[0]), 2),
            "map50_95": round(float(precisions.mean()), 2),
            "found": int(hits.sum()),
            "false": int((~hits).sum()),
        }

    def describe(self, figures: dict[str, Any], photos: str) -> str:
        before, after = figures["float"], figures["quantized"]
        return (
            f"mAP50 {before['map50']:.1f} -> {after['map50']:.1f}, "
            f"mAP50-95 {before['map50_95']:.1f} -> {after['map50_95']:.1f} "
            f"({before['found']:,} -> {after['found']:,} of {figures['objects']:,} objects found in {photos})"
        )


def _visible(corners: Tensor, frame: Frame) -> Tensor:
    """Boxes cut to where the input shows the photo."""
    low = [max(frame.left, 0), max(frame.top, 0)]
    high = [min(frame.left + frame.width, frame.canvas[0]), min(frame.top + frame.height, frame.canvas[1])]
    return corners.clamp(corners.new_tensor(low * 2), corners.new_tensor(high * 2))


def _listed_beside(labels: Path) -> dict[int, str]:
    """The names in a labelling tool's classes.txt."""
    path = classes_file(labels)
    if not path and folded(labels.name) == "labels":  # Label Studio leaves it beside that folder
        path = classes_file(labels.parent)
    return dict(enumerate(listed_names(path))) if path else {}


def _in_models_classes(
    objects: dict[Path, list[Box]], pairs: Pairs, listed: dict[int, str], names: list[str]
) -> dict[Path, list[Box]]:
    """The labels may be `listed` with the model's names in another order."""
    numbers = {box.number for boxes in objects.values() for box in boxes}
    classes = classes_named(listed.values(), names)
    if all(listed.get(number) in classes for number in numbers):
        return {
            photo: [box._replace(number=classes[listed[box.number]]) for box in boxes]
            for photo, boxes in objects.items()
        }
    for photo, boxes in objects.items():
        if unknown := [box.number for box in boxes if names and box.number >= len(names)]:
            raise InputError(
                f'"{pairs.files[photo]}" has class {unknown[0]}, but the model\'s classes are 0 to {len(names) - 1}'
            )
    return objects
