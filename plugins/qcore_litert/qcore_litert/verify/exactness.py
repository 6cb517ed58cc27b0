"""Each integer operator against its simulation: the same operator in float, on the runtime's own inputs, rounded."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from qcore.accuracy import compare_layer
from qcore_litert.file.flatbuffer import pack
from qcore_litert.verify.reading import Array, LiteFile, has_scales, invoke, open_interpreter

_STORED = {
    schema.TensorType.FLOAT32: np.float32,
    schema.TensorType.INT8: np.int8,
    schema.TensorType.UINT8: np.uint8,
    schema.TensorType.INT16: np.int16,
    schema.TensorType.INT32: np.int32,
    schema.TensorType.INT64: np.int64,
}


def inner_values(file: LiteFile, inputs: Sequence[Array]) -> dict[int, Array]:
    """Each tensor that depends on the inputs, by index, from the kernels that an app would get."""
    computed = dict.fromkeys(map(int, file.main.inputs))
    for operator in file.operators:
        if any(index in computed for index in operator.inputs):
            computed.update(dict.fromkeys(map(int, operator.outputs)))
    inner = list(computed)[len(inputs) :]
    results = invoke(open_interpreter(file.with_outputs(inner)), inputs) if inner else []
    return dict(zip(computed, [*inputs, *results], strict=True))


def gaps(file: LiteFile, values: Mapping[int, Array]) -> Iterator[tuple[Any, float]]:
    """For each operator with an integer output: how far it is from its simulation, in 255ths of the output's range."""
    for operator in file.operators:
        index = operator.outputs[0]
        output = file.main.tensors[index]
        if index not in values or not has_scales(output) or not values[index].size:
            continue
        if (exact := _in_float(file, operator, values)) is None:
            continue
        limits, grid = np.iinfo(values[index].dtype), output.quantization
        codes = np.round(np.nan_to_num(exact / np.float64(grid.scale[0]))) + grid.zeroPoint[0]
        expected = torch.tensor(codes).clamp(limits.min, limits.max)
        step = (limits.max - limits.min) / 255
        yield operator, compare_layer(expected, torch.tensor(values[index]), step=step).steps


def _in_float(file: LiteFile, operator: Any, values: Mapping[int, Array]) -> Array | None:
    """None if there is no float form of it."""
    indices = [int(index) for index in operator.inputs if index >= 0]
    given = {index: values[index] if index in values else _constant(file, index) for index in indices}
    inputs = {index: file.decode(index, value) for index, value in given.items() if value is not None}
    if len(inputs) < len(given):
        return None
    if file.code(operator) == "QUANTIZE":
        return inputs[indices[0]]
    order, twin = [*inputs, *map(int, operator.outputs)], copy.copy(operator)
    twin.inputs = [order.index(index) if index >= 0 else -1 for index in operator.inputs]
    twin.outputs, twin.intermediates, twin.opcodeIndex = list(range(len(inputs), len(order))), None, 0
    tensors = []
    for index in order:
        tensor, shape = file.main.tensors[index], (inputs[index] if index in inputs else values[index]).shape
        tensors.append(schema.TensorT(list(shape), schema.TensorType.FLOAT32 if has_scales(tensor) else tensor.type))
    subgraph = schema.SubGraphT(tensors, list(range(len(inputs))), twin.outputs, [twin])
    model = schema.ModelT(3, [file.model.operatorCodes[operator.opcodeIndex]], [subgraph], buffers=[schema.BufferT()])
    try:
        return invoke(open_interpreter(pack(model), delegate=False), list(inputs.values()))[0]
    except (RuntimeError, ValueError):
        return None


def _constant(file: LiteFile, index: int) -> Array | None:
    tensor = file.main.tensors[index]
    stored, shape = file.stored(tensor.buffer), [] if tensor.shape is None else list(tensor.shape)
    if not len(stored) or tensor.sparsity:
        return None
    if tensor.type == schema.TensorType.INT4:
        pairs = np.stack([stored << 4, stored], -1).view(np.int8) >> 4
        return pairs.reshape(-1)[: math.prod(shape)].reshape(shape)
    return stored.view(_STORED[tensor.type]).reshape(shape) if tensor.type in _STORED else None
