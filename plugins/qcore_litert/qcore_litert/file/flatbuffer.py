"""A program as the bytes of a .tflite file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

import qcore
from qcore_litert.file.program import Operator, Program, Scales, Tensor
from qcore_litert.file.versions import version

SIGNATURE = "serving_default"
#: The name of the metadata that says how the file's inputs and outputs differ from the model's.
METADATA = "qcore"

TYPES = {
    torch.float32: schema.TensorType.FLOAT32,
    torch.float16: schema.TensorType.FLOAT16,
    torch.int8: schema.TensorType.INT8,
    torch.uint8: schema.TensorType.UINT8,
    torch.int16: schema.TensorType.INT16,
    torch.int32: schema.TensorType.INT32,
    torch.int64: schema.TensorType.INT64,
    torch.bool: schema.TensorType.BOOL,
}
#: The options of each operator whose kernel reads some.
_OPTIONS = {
    "ADD": "Add",
    "ARG_MAX": "ArgMax",
    "ARG_MIN": "ArgMin",
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D",
    "CUMSUM": "Cumsum",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DEPTH_TO_SPACE": "DepthToSpace",
    "DIV": "Div",
    "FULLY_CONNECTED": "FullyConnected",
    "GATHER": "Gather",
    "GELU": "Gelu",
    "IF": "If",
    "LEAKY_RELU": "LeakyRelu",
    "MAX_POOL_2D": "Pool2D",
    "MIRROR_PAD": "MirrorPad",
    "MUL": "Mul",
    "RESIZE_BILINEAR": "ResizeBilinear",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    "SOFTMAX": "Softmax",
    "SPACE_TO_DEPTH": "SpaceToDepth",
    "STRIDED_SLICE": "StridedSlice",
    "SUB": "Sub",
    "TRANSPOSE_CONV": "TransposeConv",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}
#: The options whose values are given by name.
_ENUMS = {
    "fusedActivationFunction": schema.ActivationFunctionType,
    "padding": schema.Padding,
    "mode": schema.MirrorPadMode,
}
#: Kernels read weights in place, with vector loads.
_ALIGNMENT = 16
_LARGEST_FILE = 2**31 - 1


class AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """The schema asks for the alignment, and its Python classes leave it out."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def serialize(program: Program, metadata: Mapping[str, Any]) -> bytes:
    """The file, with a signature that has the names of the program's inputs and outputs."""
    file = _File(list(program.walk()))
    model, main = file.model, file.model.subgraphs[0]
    inputs, outputs = (
        [schema.TensorMapT(tensor.name, index) for tensor, index in zip(tensors, indices, strict=True)]
        for tensors, indices in ((program.inputs, main.inputs), (program.outputs, main.outputs))
    )
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, SIGNATURE)]
    text = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    model.metadata = [schema.MetadataT(METADATA, file.buffer(text))]
    return pack(model)


def pack(model: Any) -> bytes:
    stored = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
    room = stored + 1024 * sum(len(subgraph.tensors) for subgraph in model.subgraphs)
    if room > _LARGEST_FILE:
        raise qcore.InputError(f"the weights take {stored / 1e9:.1f} GB, and a flatbuffer holds 2.1; use fewer bits")
    builder = flatbuffers.Builder(room)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


class _File:
    def __init__(self, programs: list[Program]) -> None:
        self.programs = programs
        self.model = schema.ModelT(version=3, operatorCodes=[], description="qcore", buffers=[schema.BufferT()])
        self._buffers: dict[bytes, int] = {}
        self._codes: dict[str, int] = {}
        self.model.subgraphs = [self._subgraph(program) for program in programs]

    def buffer(self, data: np.ndarray[Any, Any]) -> int:
        """The index of a buffer with these bytes, which are stored once."""
        key = hashlib.blake2b(data.data, digest_size=16).digest()
        if key not in self._buffers:
            self._buffers[key] = len(self.model.buffers)
            self.model.buffers.append(AlignedBuffer(data))
        return self._buffers[key]

    def _subgraph(self, program: Program) -> Any:
        table = _Tensors(self)
        inputs = [table.index(tensor) for tensor in program.inputs]
        operators = [self._operator(operator, table) for operator in program.operators]
        outputs = [table.index(tensor) for tensor in program.outputs]
        name = "main" if program is self.programs[0] else f"branch_{self.programs.index(program)}"
        return schema.SubGraphT(table.records, inputs, outputs, operators, name)

    def _operator(self, operator: Operator, table: _Tensors) -> Any:
        inputs, outputs = ([table.index(tensor) for tensor in side] for side in (operator.inputs, operator.outputs))
        record = schema.OperatorT(self._code(operator), inputs, outputs)
        if kind := _OPTIONS.get(operator.code):
            options = {key: self._option(key, value) for key, value in operator.options.items()}
            if kind in ("Add", "Sub"):  # or int16 scales would have to be powers of two
                options["potScaleInt16"] = False
            record.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            record.builtinOptions = getattr(schema, f"{kind}OptionsT")(**options)
        return record

    def _option(self, key: str, value: Any) -> Any:
        if isinstance(value, Program):
            return self.programs.index(value)
        if isinstance(value, torch.dtype):
            return TYPES[value]
        return getattr(_ENUMS[key], value) if key in _ENUMS else value

    def _code(self, operator: Operator) -> int:
        """An operator has one entry, with the highest version that any of its uses needs."""
        codes = self.model.operatorCodes
        if operator.code not in self._codes:
            self._codes[operator.code] = len(codes)
            number = getattr(schema.BuiltinOperator, operator.code)
            short = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=short, builtinCode=number))
        entry = codes[self._codes[operator.code]]
        entry.version = max(entry.version, version(operator))
        return self._codes[operator.code]


class _Tensors:
    """The tensors of one subgraph. Equal constants without scales are one tensor."""

    def __init__(self, file: _File) -> None:
        self.file = file
        self.records: list[Any] = []
        self._indices: dict[object, int] = {}

    def index(self, tensor: Tensor) -> int:
        if tensor not in self._indices:
            buffer = 0 if tensor.data is None else self.file.buffer(_stored(tensor))
            key = (buffer, tensor.shape, tensor.dtype, tensor.grid) if buffer and not tensor.scales else tensor
            if key not in self._indices:
                self._indices[key] = self._add(tensor, buffer)
            self._indices[tensor] = self._indices[key]
        return self._indices[tensor]

    def _add(self, tensor: Tensor, buffer: int) -> int:
        record = schema.TensorT(list(tensor.shape), TYPES[tensor.dtype], buffer, hasRank=True)
        if grid := tensor.grid:
            record.quantization = schema.QuantizationParametersT(scale=[grid.scale], zeroPoint=[grid.zero_point])
        elif scales := tensor.scales:
            record.quantization = self._quantization(scales)
            record.type = schema.TensorType.INT4 if scales.nibbles else record.type
        record.name = tensor.name or f"#{len(self.records)}"
        self.records.append(record)
        return len(self.records) - 1

    def _quantization(self, scales: Scales) -> Any:
        if scales.block:
            halves = scales.values.half()
            index = self.index(Tensor(tuple(halves.shape), halves.dtype, data=halves))
            blocks = schema.BlockwiseQuantizationT(scales=index, zeroPoints=-1, blockSize=scales.block)
            kind = schema.QuantizationDetails.BlockwiseQuantization
            return schema.QuantizationParametersT(detailsType=kind, details=blocks)
        values = scales.values.float().flatten().numpy()
        zeros = np.zeros(len(values), np.int64)
        return schema.QuantizationParametersT(scale=values, zeroPoint=zeros, quantizedDimension=scales.axis)


def _stored(tensor: Tensor) -> np.ndarray[Any, Any]:
    assert tensor.data is not None
    flat = np.ascontiguousarray(tensor.data.numpy()).reshape(-1).view(np.uint8)
    if not (tensor.scales and tensor.scales.nibbles):
        return flat
    nibbles = np.append(flat, np.zeros(len(flat) % 2, np.uint8)) & 15
    packed: np.ndarray[Any, Any] = nibbles[0::2] | (nibbles[1::2] << 4)
    return packed
