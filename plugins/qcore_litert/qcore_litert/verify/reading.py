"""A .tflite file as the schema's objects, and running it."""

from __future__ import annotations

import copy
import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qcore
from qcore_litert.file.flatbuffer import METADATA, AlignedBuffer, pack
from qcore_litert.lowering.interface import Interface

Array = np.ndarray[Any, Any]

_CODES: dict[int, str] = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


class LiteFile:
    """Only its main subgraph is looked into."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = path.read_bytes()
        except OSError as error:
            raise qcore.InputError(f'the model "{path}" cannot be read: {error.strerror}') from error
        if self.content[4:8] != b"TFL3":
            raise qcore.InputError(f'"{path}" is not a .tflite file')
        try:
            self.model = schema.ModelT.InitFromPackedBuf(self.content, 0)
            self.main = self.model.subgraphs[0]
            self.operators = list(self.main.operators or ())
            ours = [item for item in self.model.metadata or () if item.name == METADATA.encode()]
            #: None for another tool's file.
            self.interface = Interface(**json.loads(self.stored(ours[0].buffer).tobytes())) if ours else None
        except (struct.error, ValueError, TypeError, IndexError) as error:
            raise qcore.InputError(f'"{path}" is damaged or cut short') from error

    def code(self, operator: Any) -> str:
        entry = self.model.operatorCodes[operator.opcodeIndex]
        return _CODES.get(max(entry.builtinCode, entry.deprecatedBuiltinCode), "CUSTOM")

    def name(self, index: int) -> str:
        return bytes(self.main.tensors[index].name or b"").decode(errors="replace")

    def stored(self, index: int) -> Array:
        """The bytes of a buffer, which may lie behind the flatbuffer."""
        buffer = self.model.buffers[index]
        if buffer.offset > 1:
            return np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        return np.asarray(() if buffer.data is None else buffer.data, np.uint8)

    def decode(self, index: int, values: Array) -> Array:
        """What a tensor's codes stand for. Without scales, they are its values."""
        tensor = self.main.tensors[index]
        if not has_scales(tensor):
            return values
        grid = tensor.quantization
        shape = [-1 if axis == grid.quantizedDimension or values.ndim == 1 else 1 for axis in range(values.ndim)]
        scale, zero_point = (np.reshape(part, shape) for part in (grid.scale, grid.zeroPoint))
        return np.asarray((values.astype(np.float64) - zero_point) * scale, np.float32)

    def with_outputs(self, outputs: list[int]) -> bytes:
        """The file with other tensors as its outputs."""
        model, main = copy.copy(self.model), copy.copy(self.main)
        main.outputs = outputs
        model.subgraphs, model.signatureDefs, model.metadata = [main, *model.subgraphs[1:]], None, None
        contents = map(self.stored, range(len(model.buffers)))
        model.buffers = [AlignedBuffer(data) if len(data) else schema.BufferT() for data in contents]
        return pack(model)

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except qcore.InputError:
            raise
        except (RuntimeError, ValueError) as error:
            raise qcore.InputError(f'LiteRT cannot run "{self.path}": {" ".join(str(error).split())[:400]}') from error


def has_scales(tensor: Any) -> bool:
    grid, floats = tensor.quantization, (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16)
    return grid is not None and grid.scale is not None and len(grid.scale) > 0 and tensor.type not in floats


def open_interpreter(content: bytes, *, delegate: bool = True) -> Any:
    """As an app gets it, with XNNPACK, or else with LiteRT's own kernels alone."""
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)


def invoke(interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
    """The outputs as the file gives them. Sizes that it leaves open are taken from the inputs."""
    for port, value in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(port["shape"]) != value.shape:
            interpreter.resize_tensor_input(port["index"], value.shape)
    interpreter.allocate_tensors()
    for port, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(port["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]
