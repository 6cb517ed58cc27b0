"""What Ultralytics' loader expects of a .tflite file: its metadata in an appended zip, and boxes from 0 to 1."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Sequence

import torch

import qcore
from qcore.data import Ultralytics
from qcore_litert.file.program import Program, constant
from qcore_litert.lowering.interface import INNER

_ENTRY = "metadata.json"
_LONGEST_ENTRY = 1 << 24


def _is_channels_last(model: Ultralytics, image: Sequence[int]) -> bool:
    return bool(image[-1] == (model.get("channels", int) or 3))


def _sides(model: Ultralytics, image: Sequence[int]) -> Sequence[int]:
    return image[1:3] if _is_channels_last(model, image) else image[2:]


def pixel_factors(model: Ultralytics, image: Sequence[int], output: Sequence[int]) -> torch.Tensor | None:
    """What the loader multiplies an output by, given the shapes that the file has; None if it leaves it alone."""
    height, width = _sides(model, image)
    is_suppressed = model.get("end2end", bool) or model.get("args", dict).get("nms")
    if len(output) != 3 or model.get("task", str) == "semantic" or (model.is_detr and not is_suppressed):
        return None
    if is_suppressed and not _is_channels_last(model, image):
        return None
    # A row after suppression has a box, a score and a class. A raw head's column has a box and each class's score.
    factors = torch.ones(output[2] if is_suppressed else output[1])
    factors[0:4:2], factors[1:4:2] = width, height
    if model.get("task", str) == "pose" and (shape := model.get("kpt_shape", list))[1:] in ([2], [3]):
        first = 6 if is_suppressed else 4 + len(model.get("names", dict))
        factors[first :: shape[1]], factors[first + 1 :: shape[1]] = width, height
    return factors if is_suppressed else factors[:, None]


def for_loader(graph: qcore.Graph, program: Program) -> Ultralytics | None:
    """The file's metadata, if the model is one of theirs and whole."""
    model, image = Ultralytics.of(graph), program.inputs[0].shape if len(program.inputs) == 1 else ()
    if model is None or graph.annotations.was_cut or len(image) != 4:
        return None
    arguments = model.get("args", dict) | {"batch": image[0], "dynamic": False}
    own = {"imgsz": str(list(_sides(model, image))), "batch": str(image[0]), "args": str(arguments)}
    return Ultralytics({key: value for key, value in model.metadata.items() if not key.startswith("qcore.")} | own)


def has_pixels(model: Ultralytics, program: Program) -> bool:
    return any(pixel_factors(model, program.inputs[0].shape, tensor.shape) is not None for tensor in program.outputs)


def divide_boxes(model: Ultralytics, program: Program) -> None:
    """Make the outputs give pixels as shares of the image's sides."""
    for index, tensor in enumerate(program.outputs):
        if (factors := pixel_factors(model, program.inputs[0].shape, tensor.shape)) is not None:
            program.outputs[index] = program.compute("MUL", tensor, constant(1 / factors))
            program.outputs[index].name, tensor.name = tensor.name, tensor.name + INNER


def with_metadata(content: bytes, model: Ultralytics) -> bytes:
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_ENTRY), json.dumps(dict(model.metadata)))
    return file.getvalue()


def read_metadata(content: bytes) -> Ultralytics | None:
    """That of a file of qcore's, or of Ultralytics' own."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(_ENTRY) as entry:
            metadata = json.loads(entry.read(_LONGEST_ENTRY))
    except (zipfile.BadZipFile, KeyError, ValueError):
        return None
    return Ultralytics.of(metadata) if isinstance(metadata, dict) else None
