"""A classifier's top-1 accuracy."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qcore.accuracy.metrics.logits import Logits
from qcore.accuracy.metrics.sources import source_of
from qcore.builtin.labels.names import CLASSES_FILE, model_names
from qcore.builtin.labels.scoring import Outcome
from qcore.builtin.labels.tree import Numbering, numberings, photos_by_class
from qcore.builtin.readers.frames import Frame
from qcore.errors import InputError, listing
from qcore.execute.padding import are_batched, by_sample
from qcore.pipeline.job import Job
from qcore.pipeline.metric import Values
from qcore.pipeline.requirement import Requirement

#: By so many standard errors must one count pass another, to show that the labels were misread.
_CLEARLY = 3.0


@dataclass
class Classification:
    #: The output that holds the scores.
    name: str
    #: The number of classes.
    count: int
    #: Where one score tells two classes apart, the value above which it is the second.
    threshold: float | None
    #: The folder of each photo.
    folders: dict[Path, str]
    #: The first is in use.
    numberings: list[Numbering]
    photos: list[Path]
    metric: str = "top1"

    @classmethod
    def read(cls, job: Job, requirements: Sequence[Requirement], root: Path) -> Classification:
        name, count = _scores(job, requirements)
        threshold = None
        if count == 1:
            source = source_of(job.graph, name)
            count, threshold = 2, 0.5 if source and source.kind == "Sigmoid" else 0.0
        folders = photos_by_class(root)
        ways = numberings(root, list(dict.fromkeys(folders.values())), count, model_names(job.graph))
        return cls(name, count, threshold, folders, ways, list(folders))

    def output(self, values: Values) -> Tensor:
        scores: Tensor = values[self.name]
        return scores

    def predict(self, output: Tensor, photo: Path, frame: Frame) -> int:
        """The class, or -1 for none."""
        if output.isnan().any():
            return -1
        return int(output.argmax() if self.threshold is None else output > self.threshold)

    def review(self, outcomes: Sequence[Outcome]) -> tuple[list[str], list[str]]:
        answers = Counter((self.folders[outcome.photo], outcome.before) for outcome in outcomes)

        def right(pairs: Iterable[tuple[str, int]]) -> int:
            return sum(answers[pair] for pair in pairs)

        best = max(self.numberings, key=lambda numbering: right(numbering.classes.items()))
        rival, likeliest = best.classes.items(), self.numberings[0].classes.items()
        if _is_clearly_more(right(rival - likeliest), right(likeliest - rival)):  # only where they differ
            self.numberings = [best]
        classes, note = self.numberings[0]
        found, warnings = right(classes.items()), []
        doubt = f"check --mean, --std and --resize, and the order of the classes, which a {CLASSES_FILE} can give"
        mistaken = [
            pair for pair, n in answers.most_common() if _is_clearly_more(n, answers[pair[0], classes[pair[0]]])
        ]
        if mistaken:
            folder, answer = mistaken[0]
            warnings.append(
                f'the float model takes "{folder}" for class {answer} more often than for {classes[folder]}; {doubt}'
            )
        elif outcomes and found <= len(outcomes) * min(3 / self.count, 0.5):
            warnings.append(f"the float model is right on only {found} of {len(outcomes)} labelled photos; {doubt}")
        return [note] if note else [], warnings

    def figures(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        classes = self.numberings[0].classes
        truth = {outcome.photo: classes[self.folders[outcome.photo]] for outcome in outcomes}
        before = {outcome.photo for outcome in outcomes if outcome.before == truth[outcome.photo]}
        after = {outcome.photo for outcome in outcomes if outcome.after == truth[outcome.photo]}
        sides = {"float": before, "quantized": after}
        return {
            "photos": len(outcomes),
            **{
                side: {"top1": round(100 * len(right) / len(outcomes), 2), "right": len(right)}
                for side, right in sides.items()
            },
            "lost": len(before - after),
            "gained": len(after - before),
        }

    def describe(self, figures: dict[str, Any], photos: str) -> str:
        before, after = figures["float"], figures["quantized"]
        return (
            f"top-1 {before['top1']:.1f} -> {after['top1']:.1f} ({before['right']:,} -> {after['right']:,} of {photos})"
        )


def _scores(job: Job, requirements: Sequence[Requirement]) -> tuple[str, int]:
    """The output that has a score for each class, and its length."""
    feed, batched = job.samples[0], are_batched(job.samples)
    lengths = {}
    for name, value in job.executor(quantized=False).run(feed).items():
        if isinstance(value, Tensor) and value.is_floating_point():
            sample = by_sample(feed, value, batched)[0]
            if sample.squeeze().ndim <= 1:
                lengths[name] = sample.numel()
    if not lengths:
        raise InputError(
            "--labels is for classifiers and detectors, but no output of this model has a score for each class or "
            'holds boxes; for a detector, name the output with --judge "NAME=boxes"'
        )
    logits = [item.name for item in requirements if isinstance(item.metric, Logits) and item.name in lengths]
    asked = [name for name in logits if name in job.recipe.judge]
    names = asked or logits or list(lengths)
    if len({lengths[name] for name in names}) > 1 or (len(names) > 1 and not logits):
        raise InputError(
            f'any of {listing(names)} may hold the classes\' scores; choose one with --judge "NAME=logits"'
        )
    return names[0], lengths[names[0]]


def _is_clearly_more(count: int, other: int) -> bool:
    return count - other > _CLEARLY * math.sqrt(count + other)
