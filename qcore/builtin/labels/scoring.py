"""Running both models over labelled photos, and telling the untouched ones from those that the run has used."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qcore.builtin.readers.frames import Frame
from qcore.builtin.readers.images import ImageOptions, read_photos
from qcore.errors import InputError, listing
from qcore.execute.executor import Executor
from qcore.execute.padding import are_batched, by_sample
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Feed, Samples, spread
from qcore.graph.graph import Graph
from qcore.graph.tensors import digest, to_torch
from qcore.pipeline.evaluator import Run
from qcore.pipeline.job import Job
from qcore.pipeline.metric import Values

#: So many photos are decoded at a time.
_AT_ONCE = 64


class Outcome(NamedTuple):
    """What a task made of the two models' outputs for one photo."""

    photo: Path
    before: Any
    after: Any
    #: Whether the run has used it.
    used: bool


class Task(Protocol):
    """Labelled photos, and the way to score a model on them."""

    #: As in `--json`.
    metric: str
    photos: list[Path]

    def output(self, values: Values) -> Tensor:
        """What is scored, from all the outputs of a batch."""

    def predict(self, output: Tensor, photo: Path, frame: Frame) -> Any:
        """All that `figures` needs of one photo's part of that."""

    def review(self, outcomes: Sequence[Outcome]) -> tuple[list[str], list[str]]:
        """Settle what the labels left open. It gives phrases on how they were read, and warnings."""

    def figures(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        """JSON data."""

    def describe(self, figures: dict[str, Any], photos: str) -> str:
        """The figures in words. `photos` is a phrase such as "64 untouched photos"."""


@dataclass(frozen=True)
class PhotoScorer:
    task: Task
    #: The float model as it was loaded, before any pass could change its function.
    original: Graph
    options: ImageOptions | None
    #: The most photos to score.
    limit: int | None

    def score(self, job: Job, run: Run) -> dict[str, Any]:
        task, reference = self.task, Executor(self.original, registry=job.registry, device=job.device).run
        # What made another tool's file, or a saved run, is not known.
        used = job.samples if job.recipe.quantizes and not job.earlier else None
        photos = [task.photos[index] for index in spread(len(task.photos), self.limit or len(task.photos))]
        known = {fingerprint for _, fingerprints in _feeds(used or Samples()) for fingerprint in fingerprints.values()}
        outcomes: list[Outcome] = []
        for start in job.progress(range(0, len(photos), _AT_ONCE), "scoring"):
            outcomes += self._run(job, photos[start : start + _AT_ONCE], run, reference, known)
        notes, warnings = task.review(outcomes)
        if job.earlier:
            notes.append("the saved run may have used some of them")
        if skipped := sorted(set(photos) - {outcome.photo for outcome in outcomes}):
            names = listing((f'"{photo}"' for photo in skipped), 3)
            warnings.append(f"{len(skipped)} of the labelled photos cannot be read, and were not scored: {names}")
        report = {"metric": task.metric, **task.figures(outcomes)} if outcomes else {"metric": task.metric, "photos": 0}
        untouched = [outcome for outcome in outcomes if not outcome.used]
        if used is not None:
            report["untouched"] = task.figures(untouched) if untouched else None
        return report | {"text": "; ".join([self._describe(report), *notes]), "warnings": warnings}

    def _run(self, job: Job, photos: list[Path], run: Run, reference: Run, known: set[bytes]) -> Iterator[Outcome]:
        try:
            samples, frames = read_photos(photos, ReadRequest(job.graph, images=self.options))
        except InputError:  # one bad photo must not cost the others, nor the end of a long run
            for photo in photos if len(photos) > 1 else ():
                yield from self._run(job, [photo], run, reference, known)
            return
        read, batched = list(frames), are_batched(samples)
        for feed, fingerprints in _feeds(samples):
            with torch.no_grad():
                outputs = [self.task.output(_on_host(model(feed))) for model in (reference, run)]
            before, after = (by_sample(feed, output, batched) for output in outputs)
            for number, *sides in zip(fingerprints, before, after, strict=False):  # any more only fill the batch
                photo = read[number]
                predictions = [self.task.predict(side, photo, frames[photo]) for side in sides]
                yield Outcome(photo, predictions[0], predictions[1], fingerprints[number] in known)

    def _describe(self, report: dict[str, Any]) -> str:
        def figures(part: dict[str, Any], kind: str) -> str:
            return self.task.describe(part, f"{part['photos']:,} {kind}photo{'s' * (part['photos'] > 1)}")

        if not report["photos"]:
            return "no photo was scored"
        if "untouched" not in report:
            return figures(report, "")
        if report["untouched"] is None:
            return f"{figures(report, '')}, none of them untouched"
        untouched = figures(report["untouched"], "untouched ")
        if report["untouched"]["photos"] == report["photos"]:
            return untouched
        return f"{untouched}; with those that the run has used, {figures(report, '')}"


def _feeds(samples: Samples) -> Iterator[tuple[Feed, dict[int, bytes]]]:
    """Each feed, with a digest of each sample's pixels by its number. It knows a photo under any name."""
    batched = bool(samples) and are_batched(samples)
    for feed, numbers in zip(samples, samples.numbers, strict=True):
        (pixels,) = feed.values()
        yield feed, dict(zip(numbers, map(digest, by_sample(feed, pixels, batched)), strict=False))


def _on_host(values: Values) -> Values:
    tensors = {name: to_torch(value) for name, value in values.items()}
    return {name: value.cpu() for name, value in tensors.items() if isinstance(value, Tensor)}
