"""What `quantize` would put on a chip, told without samples."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import qcore
from qcore.execute import made_up_feed
from qcore.onnx import with_fixed_shapes
from qcore_targets.inspection.partitions import Partitioning
from qcore_targets.inspection.remedies import Flags, Remedies, find_remedies, for_chip
from qcore_targets.inspection.summary import open_shapes

_BEFORE_STEP_BACK = "That is before step-back, which may move layers if the samples show that accuracy needs it."


@dataclass
class Inspection:
    """`report` is JSON data, and `str` gives the summary."""

    report: dict[str, Any]
    _lines: list[str]

    def __str__(self) -> str:
        return "\n".join(self._lines)


def inspect(model: Any, data: Any = None, **settings: Any) -> Inspection:
    """Place the quantizers as `qcore.quantize` would with the same keywords, and say what leaves the chip."""
    loaded = qcore.load(model, data=data, frontend=settings.get("frontend"), registry=settings.get("registry"))
    with _without_placement_warnings():
        job = _placed(model, data, loaded, settings)
        now = Partitioning.of_job(job)
        remedies = find_remedies(job, now, {name for operation in loaded.operations for name in operation.outputs})
    flags = remedies.flags | for_chip(job, remedies)
    notes = [f"{sentence}."] if (sentence := open_shapes(job, batch=True)) else []
    if "step-back" in job.pending:
        notes.append(_BEFORE_STEP_BACK)
    report: dict[str, Any] = {"backend": job.backend, "recipe": job.recipe.name} | now.to_dict()
    for entry in report["unsupported"]:
        entry["remedy"] = remedies.fixes.get(entry["name"])
    report["advice"] = {"flags": [word for flag in flags for word in flag], "partitions": remedies.partitions}
    lines = [now.headline(), *now.lines(remedies.fixes), *notes, *_advice(flags, remedies)]
    return Inspection(report | {"notes": notes}, lines)


def _placed(model: Any, data: Any, loaded: qcore.Graph, settings: dict[str, Any]) -> qcore.Job:
    try:
        job = qcore.start(model, [_made_up_sample(loaded, settings)] if data is None else data, **settings)
    except qcore.InputError as error:
        if data is None and "failed on inputs of shape" in str(error):
            raise qcore.InputError(f"{error}; that was on a made-up sample, so give --input-shape or --data") from error
        raise
    if data is None:  # it moves nothing off the chip, and a made-up sample would mislead it
        job.pending = [name for name in job.pending if name != "equalize-activations"]
    job.run_through("place")
    return job


def _made_up_sample(graph: qcore.Graph, settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    if (images := settings.get("images")) and images.input_shape:
        bare = {"extends": "none", "passes": {"fix-shapes": {"input_shape": images.input_shape}}}
        graph = with_fixed_shapes(qcore.quantize(graph, recipe=bare, registry=settings.get("registry")).graph)
    return made_up_feed(graph)


@contextmanager
def _without_placement_warnings() -> Iterator[None]:
    """The report says all that they would."""
    logger = logging.getLogger("qcore_targets")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _advice(flags: Flags, remedies: Remedies) -> list[str]:
    if not flags:
        return []
    pieces = f"{remedies.partitions} partition{'s' * (remedies.partitions != 1)}"
    return [f"For {pieces}, add:", *(f"  {shlex.join(flag)}  # {purpose}" for flag, purpose in flags.items())]
