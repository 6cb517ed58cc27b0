"""The passes that shape a graph as it is loaded."""

from __future__ import annotations

from dataclasses import dataclass

from qcore.onnx.ending import end_at
from qcore.onnx.opset import convert_opset
from qcore.pipeline.job import Job

#: The first opset with scales per channel.
_WORKING_OPSET = 13


@dataclass(frozen=True)
class EndAt:
    """End the model at some values, so that what follows runs outside it. `--outputs` adds this pass."""

    #: The names of values, or of operations with one output. None leaves the model whole.
    values: tuple[str, ...] = ()

    def run(self, job: Job) -> None:
        if self.values:
            end_at(job.graph, self.values)


@dataclass(frozen=True)
class ConvertOpset:
    """Bring the graph to an opset that the backend reads, so that every later pass sees the final operators."""

    def run(self, job: Job) -> None:
        opset = max(job.graph.opset, _WORKING_OPSET if job.recipe.quantizes else 0, job.target.min_opset)
        opset = min(opset, job.target.max_opset or opset)
        if opset != job.graph.opset:
            job.graph = convert_opset(job.graph, opset)
