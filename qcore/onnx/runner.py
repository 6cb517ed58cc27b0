"""An ONNX file as a runner, with floats in and out where the file has codes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.errors import InputError
from qcore.graph.tensors import TORCH_TYPES, to_torch
from qcore.graph.writing import write_onnx
from qcore.onnx.session import Session, as_arrays
from qcore.pipeline.runner import Runner, Timer, WrittenFile, stopwatch

#: By ONNX Runtime's name for the type of an input.
_TYPES = {f"tensor({TensorProto.DataType.Name(number).lower()})": dtype for number, dtype in TORCH_TYPES.items()}


@dataclass(frozen=True)
class CodedInterface:
    """The types of a file's inputs, and the grids that its metadata has for inputs and outputs that hold codes."""

    path: Path
    metadata: Mapping[str, str]
    inputs: Mapping[str, torch.dtype | None]

    def grid(self, side: str, name: str) -> tuple[float, float] | None:
        """The scale and zero point of an "input" or "output" that holds codes."""
        key = f"qcore.{side}.{name}"
        if (text := self.metadata.get(key)) is None:
            return None
        try:
            fields = dict(part.strip().split("=") for part in text.split(","))
            return float(fields["scale"]), float(fields["zero_point"])
        except (KeyError, ValueError):
            raise InputError(f'"{key}" in "{self.path}" is "{text}", not "scale=…,zero_point=…"') from None

    def encode(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The float model's feed, in the types that the file takes."""
        encoded = {name: to_torch(value) for name, value in feed.items()}
        for name, dtype in self.inputs.items():
            value = encoded.get(name)
            if dtype and isinstance(value, Tensor) and value.is_floating_point():
                if grid := self.grid("input", name):
                    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
                    value = value.float() / grid[0]
                    value = value if dtype.is_floating_point else value.round()
                    value = (value + grid[1]).clamp(limits.min, limits.max)
                encoded[name] = value.to(dtype)
        return encoded

    def decode(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs, with codes turned into the numbers that they stand for."""
        decoded = dict(outputs)
        for name, value in outputs.items():
            if grid := self.grid("output", name):
                decoded[name] = (value.float() - grid[1]) * grid[0]
        return decoded


class OnnxRunner(Runner):
    """An ONNX file in ONNX Runtime.

    With `stand_in` the file is for another runtime. The optimizer is then off, as the faults of its fused kernels,
    such as saturation, would say nothing of that one.
    """

    def __init__(self, file: WrittenFile, *, stand_in: bool = False) -> None:
        self.runtime = "onnxruntime, unoptimized" if stand_in else "onnxruntime"
        self.is_stand_in = stand_in
        self.session = Session(file.path, custom_ops=file.graph.custom_ops, optimize=not stand_in, threads=file.threads)
        self._threads = file.threads
        inputs = {given.name: _TYPES.get(given.type) for given in self.session.native.get_inputs()}
        self.interface = CodedInterface(file.path, self.session.native.get_modelmeta().custom_metadata_map, inputs)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self.interface.decode(self.session.run(self.interface.encode(feed)))

    def timer(self, feed: Mapping[str, Any]) -> Timer:
        arrays = as_arrays(self.interface.encode(feed))
        return stopwatch(self.session.call, arrays, on_this_thread=self._threads == 1)

    def close(self) -> None:
        del self.session  # Windows cannot remove weights that are still mapped


def float_file(file: WrittenFile, scratch: Path) -> WrittenFile:
    """The float model as ONNX: the user's own file if it is one, or else one that is written to `scratch`."""
    graph = file.graph
    original = next((source for source in graph.sources[:1] if source.suffix.casefold() == ".onnx"), None)
    if original is None or graph.annotations.was_cut or not original.is_file():
        write_onnx(graph, original := scratch / "float.onnx")
    return replace(file, path=original)
