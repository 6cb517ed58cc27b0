"""The pass that chooses the sizes that a model leaves open."""

from __future__ import annotations

from dataclasses import dataclass

from qcore.data.ultralytics import Ultralytics
from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.onnx.fixed_shapes import choose_shapes, is_open
from qcore.pipeline.job import Job


@dataclass(frozen=True)
class FixShapes:
    """Choose each size that the model leaves open: by the input shape, else by the largest sample, in a batch of 1.

    Without either, a model of Ultralytics' gets its `imgsz`.
    """

    #: What --input-shape gives: an input's shape with or without its batch, or an image's height and width.
    input_shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if min(self.input_shape, default=1) < 1:
            raise InputError(f"the sizes of the input shape {list(self.input_shape)} must be positive")

    def run(self, job: Job) -> None:
        graph = job.graph
        theirs = Ultralytics.of(graph) if job.data is None and not graph.annotations.fixed_shapes else None
        shapes = choose_shapes(graph, _largest_sample(job), self.input_shape or (theirs.size if theirs else ()))
        opened = [f'"{name}" {shapes[name]}' for name, kind in graph.inputs.items() if is_open(kind.shape)]
        if opened:
            job.notes.append(f"Open sizes were fixed: {', '.join(opened)}; --input-shape chooses others.")


def _largest_sample(job: Job) -> dict[str, list[int]]:
    if job.data is None or not any(is_open(kind.shape) for kind in job.graph.inputs.values()):
        return {}
    singles = read_samples(job.given or job.data, job.graph, batch_size=1, registry=job.registry)
    largest = max(singles, key=lambda feed: sum(value.nbytes for value in feed.values()))
    return {name: list(value.shape) for name, value in largest.items()}
