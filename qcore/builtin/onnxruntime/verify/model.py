"""A quantized file: its graph, its constants however they are stored, and its integer inputs and outputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import TensorProto
from torch import Tensor

from qcore.builtin.onnx.frontend.parsing import parse_model
from qcore.builtin.onnx.frontend.weights import WeightReader
from qcore.builtin.onnxruntime.session import Libraries, Session
from qcore.errors import InputError, first_line, listing
from qcore.execute.executor import Executor
from qcore.graph.graph import CUSTOM_OPS, Graph
from qcore.graph.reading import from_onnx, nested_graphs
from qcore.graph.tensors import to_torch
from qcore.plugin.registry import Registry

_FOUR_BITS: dict[int, Any] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}


class QuantizedFile:
    """Unlike the ONNX frontend, this reads a model that is quantized already, and keeps its message as written."""

    def __init__(
        self, path: str | os.PathLike[str], custom_ops: Libraries = (), registry: Registry | None = None
    ) -> None:
        self.path, self.custom_ops = Path(path).expanduser(), [str(Path(item).resolve()) for item in custom_ops]
        proto = parse_model(self.path)
        self.proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        self._name_nodes()
        weights, side_files = WeightReader(self.path), self._load_external_nibbles()
        self.graph = from_onnx(self.proto, weights.read)
        self.graph.metadata[CUSTOM_OPS] = self.custom_ops
        self.size = sum(file.stat().st_size for file in {f.resolve() for f in (self.path, *weights.files, *side_files)})
        #: The constants that the file holds in four bits, and the graph in bytes.
        self.nibbles = self._widen_nibbles()
        self.executor = Executor(self.graph, registry=registry)
        #: The values that depend on no input.
        self.static = set(self.graph.constants)
        for operation in self.graph.walk():
            if not operation.bodies and self.static.issuperset(operation.reads):
                self.static.update(filter(None, operation.outputs))

    def _name_nodes(self) -> None:
        """Name each node once, so that the graph and the message agree on the names."""
        taken: set[str] = set()
        for node in (node for body in nested_graphs(self.proto.graph) for node in body.node):
            node.name = node.name or f"{node.op_type}_{len(taken)}"
            while node.name in taken:
                node.name += f"_{len(taken)}"
            taken.add(node.name)

    def _load_external_nibbles(self) -> list[Path]:
        files = []
        for tensor in (tensor for body in nested_graphs(self.proto.graph) for tensor in body.initializer):
            if tensor.data_type in _FOUR_BITS and tensor.data_location == TensorProto.EXTERNAL:
                files += [self.path.parent / item.value for item in tensor.external_data if item.key == "location"]
                try:
                    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(self.path.parent))
                except (onnx.checker.ValidationError, OSError, ValueError) as error:
                    raise InputError(f'the weight "{tensor.name}" cannot be read: {first_line(error)}') from error
                tensor.data_location = TensorProto.DEFAULT
                del tensor.external_data[:]
        return files

    def _widen_nibbles(self) -> set[str]:
        names = set()
        for operation in self.graph.walk():
            value = operation.attributes.get("value") if operation.kind == "Constant" else None
            if isinstance(value, onnx.AttributeProto) and value.t.data_type in _FOUR_BITS:
                array = onnx.numpy_helper.to_array(value.t).astype(_FOUR_BITS[value.t.data_type])
                self.graph.remove(operation)
                self.graph.constants[operation.outputs[0]] = to_torch(array)
                names.add(operation.outputs[0])
        return names

    def open(self, edited: onnx.ModelProto, settings: Mapping[str, str], **options: Any) -> Session:
        """A session of an edited copy of the model, which finds external weights beside the file."""
        folder = {"session.model_external_initializers_file_folder_path": str(self.path.absolute().parent)}
        return Session(edited, custom_ops=self.custom_ops, settings={**folder, **settings}, **options)

    def constant(self, name: str) -> Tensor | None:
        """A value that depends on no input, also where it is cast, transposed or quantized on its way."""
        if name not in self.static or (producer := self.graph.producer(name)) is None:
            return self.graph.constants.get(name)
        outputs = self.executor.apply(producer, [self.constant(item) for item in producer.inputs])
        value = outputs[producer.outputs.index(name)]
        return value if isinstance(value, Tensor) else None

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
                    "give the model that it was made from"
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
