"""A quantized file as ONNX Runtime is given it, with its integer inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from qcore.errors import InputError, listing
from qcore.graph.graph import Graph
from qcore.graph.tensors import to_torch
from qcore.onnx.quantized import QdqReader
from qcore.onnx.session import Libraries, Session
from qcore.plugin.registry import Registry


class QuantizedFile(QdqReader):
    def __init__(
        self, path: str | os.PathLike[str], custom_ops: Libraries = (), registry: Registry | None = None
    ) -> None:
        super().__init__(path, registry)
        self.path, self.custom_ops = Path(path).expanduser(), [str(Path(item).resolve()) for item in custom_ops]
        self.graph.custom_ops = tuple(map(str, self.custom_ops))

    def open(self, edited: onnx.ModelProto, settings: Mapping[str, str], **options: Any) -> Session:
        """A session of an edited copy of the model, which finds external weights beside the file."""
        folder = {"session.model_external_initializers_file_folder_path": str(self.path.absolute().parent)}
        return Session(edited, custom_ops=self.custom_ops, settings={**folder, **settings}, **options)

    def grid(self, side: str, name: str) -> tuple[float, float] | None:
        """The scale and zero point of an "input" or "output" that holds codes."""
        key = f"qcore.{side}.{name}"
        text = next((item.value for item in self.proto.metadata_props if item.key == key), None)
        if text is None:
            return None
        try:
            fields = dict(part.strip().split("=") for part in text.split(","))
            return float(fields["scale"]), float(fields["zero_point"])
        except (KeyError, ValueError):
            raise InputError(f'"{key}" in "{self.path}" is "{text}", not "scale=…,zero_point=…"') from None

    def check_interface(self, original: Graph) -> None:
        """Refuse a file that was not made from this model."""
        for side, theirs, ours in (
            ("input", original.inputs, self.graph.inputs),
            ("output", original.outputs, self.graph.outputs),
        ):
            if theirs.keys() - ours.keys() or (side == "input" and ours.keys() - theirs.keys()):
                raise InputError(
                    f'"{self.path}" has the {side}s {listing(ours)}, but the original has {listing(theirs)}; '
                    "give the model that it was made from, and any --outputs that it was made with"
                )
            for name, kind in theirs.items():
                coded = (dtype := ours[name].dtype) is not None and not dtype.is_floating_point
                if coded and kind.dtype and kind.dtype.is_floating_point and not self.grid(side, name):
                    raise InputError(
                        f'the {side} "{name}" of "{self.path}" holds integers, but its metadata has no '
                        f'"qcore.{side}.{name}" = "scale=…,zero_point=…" to say what they stand for'
                    )

    def encode(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The original's feed, in the types that this file takes."""
        encoded = {name: to_torch(value) for name, value in feed.items()}
        for name, kind in self.graph.inputs.items():
            value = encoded.get(name)
            if kind.dtype and isinstance(value, Tensor) and value.is_floating_point():
                if grid := self.grid("input", name):
                    limits = (torch.finfo if kind.dtype.is_floating_point else torch.iinfo)(kind.dtype)
                    value = value.float() / grid[0]
                    value = value if kind.dtype.is_floating_point else value.round()
                    value = (value + grid[1]).clamp(limits.min, limits.max)
                encoded[name] = value.to(kind.dtype)
        return encoded

    def decode(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs, with codes turned into the numbers that they stand for."""
        decoded = dict(outputs)
        for name, value in outputs.items():
            if (grid := self.grid("output", name)) and value.dtype == self.graph.outputs[name].dtype:
                decoded[name] = (value.float() - grid[1]) * grid[0]
        return decoded
