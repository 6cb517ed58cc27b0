"""A quantized file as ONNX Runtime is given it, with its integer inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx

from qcore.errors import InputError, listing
from qcore.graph.graph import Graph
from qcore.onnx.quantized import QdqReader
from qcore.onnx.runner import CodedInterface
from qcore.onnx.session import Session
from qcore.plugin.registry import Registry


class QuantizedFile(QdqReader):
    def __init__(
        self, path: str | os.PathLike[str], custom_ops: Iterable[str] = (), registry: Registry | None = None
    ) -> None:
        super().__init__(path, registry)
        self.path, self.graph.custom_ops = Path(path).expanduser(), tuple(custom_ops)
        metadata = {item.key: item.value for item in self.proto.metadata_props}
        self.interface = CodedInterface(self.path, metadata, {name: x.dtype for name, x in self.graph.inputs.items()})

    def open(self, edited: onnx.ModelProto, settings: Mapping[str, str], **options: Any) -> Session:
        """A session of an edited copy of the model, which finds external weights beside the file."""
        folder = {"session.model_external_initializers_file_folder_path": str(self.path.absolute().parent)}
        return Session(edited, custom_ops=self.graph.custom_ops, settings={**folder, **settings}, **options)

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
                if coded and kind.dtype and kind.dtype.is_floating_point and not self.interface.grid(side, name):
                    raise InputError(
                        f'the {side} "{name}" of "{self.path}" holds integers, but its metadata has no '
                        f'"qcore.{side}.{name}" = "scale=…,zero_point=…" to say what they stand for'
                    )
