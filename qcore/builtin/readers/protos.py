"""Samples from the `test_data_set_*` folders that come with the ONNX model zoo."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from qcore.damage import reading
from qcore.data.arrays import Array, in_memory
from qcore.data.chunks import Origin
from qcore.data.intake import Intake
from qcore.data.naming import Key
from qcore.errors import InputError
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import TENSORS, by_folder


@dataclass(frozen=True)
class OnnxTestDataReader:
    """Folders that each hold one feed, as `input_0.pb`, `input_1.pb` and so on."""

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake = Intake(request)
        for folder, files in by_folder(intake.files(source, TENSORS)).items():
            tensors = [_read_tensor(file) for file in files]
            # The names in these files are often empty or stale; the number in the file's name is the input's position.
            named = set(intake.inputs) <= {name for name, _ in tensors}
            leaves: dict[Key, Array] = {(name if named else at,): array for at, (name, array) in enumerate(tensors)}
            intake.add(leaves, Origin(str(folder)), "feed", keep=True)
        return intake.samples(f'"{source}" has no samples')


def _read_tensor(file: Path) -> tuple[str, Array]:
    with reading(file, "an ONNX tensor"):
        proto = onnx.TensorProto.FromString(file.read_bytes())
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f'"{file}" keeps its values in another file, which is not supported for samples')
        return proto.name, in_memory(np.asarray(onnx.numpy_helper.to_array(proto)))
