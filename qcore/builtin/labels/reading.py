"""The pass that reads the labels, so that what is wrong with them is said before any long work."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qcore.accuracy.metrics.boxes import Boxes
from qcore.builtin.labels.classification import Classification
from qcore.builtin.labels.detection import Detection
from qcore.builtin.labels.scoring import PhotoScorer, Task
from qcore.damage import missing
from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.execute.samples import Samples
from qcore.folders import is_dataset
from qcore.pipeline.job import Job
from qcore.pipeline.request import Request
from qcore.plugin import options
from qcore.plugin.entries import ReaderEntry
from qcore.plugin.registry import surest

#: A whole validation set may take an hour.
_DATASET_PHOTOS = 500


@dataclass(frozen=True)
class ReadLabels:
    """Read labelled photos, on which the float model and the written file are scored. `--labels` adds this pass.

    The photos are preprocessed as those of `--data` are. A photo counts as untouched unless its pixels are those of a
    sample that set a range, tuned a weight or chose a format. In `verify`, `--samples` also limits these photos.

    **A classifier** gets its top-1 accuracy, from a folder with a folder for each class. The first that fits says which
    class a folder is:

    1. Its name, in a `classes.txt` beside the folders, which has a line for each of the model's classes in order. A
       line may hold several names, as in `n01440764 tench, Tinca tinca`, and may start with its number.
    2. Its name, in the model's metadata (`names`, `id2label`) or its config.json.
    3. Its number.
    4. Its place among the sorted names, if there is a folder for each class. It may be empty.

    Numbers may be off by one, and "10" may be sorted before "2". Such a reading is taken, and stated, only if the float
    model is right far more often by it.

    **A detector** gets COCO's mAP50 and mAP50-95, from YOLO's label files. The path is that of the files, or of the
    photos where the files lie beside them or under `labels` in place of `images`. A photo without a file has no
    objects. Polygons and rows with keypoints count as their boxes. Each anchor gives its best class, from a score of
    0.001; suppression is at an IoU of 0.7, and leaves at most 300 boxes.

    **A data set's YAML file** gives a detector the photos of `val` with their label files. If it is the `--data` too,
    a spread of 500 photos is scored, and labels that cannot be read only cause a warning.
    """

    #: The run's own arguments, which `--labels` passes on.
    request: Any = None

    def run(self, job: Job) -> None:
        request: Request | None = self.request
        if request is None or request.labels is None:
            raise InputError('the pass "labels" is not asked for by name; give --labels')
        if not request.labels:
            raise InputError("--labels is empty; give the folder of the labels")
        if not (is_dataset(request.labels) and request.labels == request.data):
            job.scorer = _scorer(job, request, Path(request.labels).expanduser(), None)
            return
        _first_photo(job, request)  # a fault of the samples is no mere warning
        try:
            job.scorer = _scorer(job, request, Path(request.labels).expanduser(), _DATASET_PHOTOS)
        except InputError as error:
            job.warnings.append(f"mAP was not measured: {error}")


def _scorer(job: Job, request: Request, path: Path, limit: int | None) -> PhotoScorer:
    if not path.exists():
        raise missing(path, "folder of labels")
    if not (path.is_dir() or is_dataset(path)):
        raise InputError(
            f'the labels "{path}" must be a folder: one with a folder for each class, or one of YOLO\'s label files'
        )
    task = _task(replace(job, data=_first_photo(job, request)), path, Path(request.data).expanduser())
    # The photos that --samples keeps from a quantizing run are the best to score on.
    limit = limit if job.recipe.quantizes else request.samples or limit
    return PhotoScorer(task, job.as_given().copy(), request.images, limit)


def _first_photo(job: Job, request: Request) -> Samples:
    """The data alone tells how the model wants a photo."""
    reader = options.parse(request.reader or "")[0]
    if not reader and (entry := surest(job.registry.entries(ReaderEntry), request.data)):
        reader = entry.name
    if reader not in ("images", "dataset"):
        raise InputError(
            "labelled photos are preprocessed as the samples are, so --labels needs a folder of photos as --data, "
            "with the model's --mean, --std and --resize"
        )
    reader = request.reader or reader
    return read_samples(request.data, job.graph, limit=1, images=request.images, reader=reader, registry=job.registry)


def _task(job: Job, labels: Path, data: Path) -> Task:
    requirements = list(job.evaluator.requirements().requirements.values())
    for requirement in requirements:
        if isinstance(requirement.metric, Boxes):
            return Detection.read(job, requirement, labels, data)
    if is_dataset(labels):
        raise InputError(f'"{labels}" labels boxes, and no output of the model is known to hold any')
    return Classification.read(job, requirements, labels)
