"""Comparing the tensors that a device dumped with what a quantized file says they should be, layer by layer.

Each layer is computed from the device's own earlier tensors, so one wrong kernel shows as one wrong layer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcore.accuracy.layerwise import Difference, compare_layer
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.errors import InputError, first_line, listing
from qcore.files import files_in
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.quant.quantizer import Quantizer

_ENDINGS = (".npy", ".raw", ".bin")
_FOLDED = ("BatchNormalization", "Relu", "Clip", "Identity")
#: A device may round a tie otherwise, and may hold decoded values in float16.
_MOST_STEPS = 1.5
#: What a value that has no grid must reach. Float16 arithmetic does.
_LEAST_DB = 40.0


def compare_dumps(original: Graph, file: QuantizedFile, folder: Path, feed: Mapping[str, Any]) -> dict[str, Any]:
    """JSON data: a row for each dumped tensor in running order, the first that is wrong, and files that fit nothing."""
    if not folder.is_dir():
        raise InputError(f'the dumps "{folder}" are no folder')
    names = _names(original, file)
    paths = {path: _key(path.stem) for path in sorted(files_in(folder)) if path.suffix.casefold() in _ENDINGS}
    dumps = {names[key]: path for path, key in paths.items() if key in names}
    if not dumps:
        raise InputError(
            f'"{folder}" has no {", ".join(_ENDINGS)} file that is named after a value or an operation of the model, '
            f"such as {listing(list(names)[:3])}"
        )
    coded, rows = file.interface.encode(feed), []
    with torch.no_grad():
        undisturbed = file.executor.run(coded, dumps)

        def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
            for index, name in enumerate(operation.outputs):
                if name in dumps:
                    grid, expected = _grid(file, operation), outputs[index]
                    layouts = _read(dumps[name], expected, grid)
                    own = compare_layer(expected, *layouts, step=grid.scale if grid else None)
                    row = {"layer": _layer(file, operation).name, "file": dumps[name].name}
                    rows.append(row | _figures(own, compare_layer(undisturbed[name], own.found), grid))
                    outputs[index] = own.found

        file.executor.run(coded, dumps, watch=watch)
    return {
        "layers": rows,
        "first_mismatch": next((row for row in rows if not row["agrees"]), None),
        "unmatched": [path.name for path in paths if path not in dumps.values()],
    }


def describe_dumps(dumps: Mapping[str, Any]) -> Iterator[str]:
    yield "Against the device's tensors, each layer from the device's own inputs:"
    for row in dumps["layers"]:
        yield f"  {row['layer']}: {describe_gap(row)}; {row['total_db']:.1f} dB with the errors before it"
    if dumps["unmatched"]:
        yield f"  Not compared, as they name no value or one that another file has: {listing(dumps['unmatched'], 3)}"


def describe_gap(row: Mapping[str, Any]) -> str:
    return f"{row['own_db']:.1f} dB" if row["steps"] is None else f"at most {row['steps']:g} steps off"


def _key(name: str) -> str:
    """Each tool has its own way to make a file's name of a tensor's."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _names(original: Graph, file: QuantizedFile) -> dict[str, str]:
    """By each name that a dump may have, the file's value. The file's own names come last, and so win."""
    graph = file.graph
    computing = {op.name: op for op in graph.operations if file.static.isdisjoint(op.outputs)}
    values: dict[str, str] = {}
    for operation in original.operations:  # the file may have renamed values, and folded an operation into its layer
        if twin := computing.get(operation.name):
            values |= dict(zip(operation.outputs, twin.outputs, strict=False))
        elif operation.kind in _FOLDED and operation.inputs[0] in values:
            values[operation.outputs[0]] = values[operation.inputs[0]]
    operations = {op.name: values[op.outputs[0]] for op in original.operations if op.outputs[0] in values}
    operations |= {name: operation.outputs[0] for name, operation in computing.items()}
    own = {name: name for operation in computing.values() for name in operation.outputs}
    names = {_key(name): _decoded(graph, value) for name, value in (operations | values | own).items() if value}
    return {key: value for key, value in names.items() if key}


def _decoded(graph: Graph, value: str) -> str:
    """A kernel gives its result only after its activation and its rounding, so any name on the way stands for that."""
    source, end = graph.producer(value), value
    if source and source.type == "DequantizeLinear":
        return value
    while reader := graph.sole_consumer(end, "Relu", "Clip", "QuantizeLinear", "DequantizeLinear"):
        end = reader.outputs[0]
        if reader.type == "DequantizeLinear":
            return end
    return value


def _grid(file: QuantizedFile, operation: Operation) -> Quantizer | None:
    quantizer = file.quantizer(operation) if operation.type == "DequantizeLinear" else None
    return quantizer if quantizer and quantizer.spec.kind == "int" and quantizer.spec.granularity == "tensor" else None


def _layer(file: QuantizedFile, operation: Operation) -> Operation:
    """The operation that computed a value, before its rounding and the activation in its kernel."""
    while operation.type in ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip"):
        source = file.graph.producer(operation.inputs[0])
        if source is None or (source.type == "DequantizeLinear" and operation.type in ("Relu", "Clip")):
            break
        operation = source
    return operation


def _read(path: Path, expected: Tensor, grid: Quantizer | None) -> list[Tensor]:
    """Floats or codes as numbers in the model's layout: once if they were stored in that, and once if channels-last."""
    array = _load(path, expected, grid)
    if array.size != expected.numel() or array.dtype.kind not in "fiub":
        raise InputError(f'"{path}" is {array.dtype}{list(array.shape)}, but its value is {list(expected.shape)}')
    values = torch.from_numpy(array.astype(np.float64))
    if array.dtype.kind != "f" and grid and grid.scale is not None and grid.zero_point is not None:
        # A device may hold signed codes as unsigned ones, half of their range higher, or the reverse.
        shift = ((array.dtype.kind == "i") - grid.spec.signed) << (grid.spec.bits - 1)
        same_width = 8 * array.itemsize == grid.spec.bits
        values = (values + shift * same_width - grid.zero_point) * grid.scale
    layouts = [values.reshape(expected.shape)]
    if expected.ndim > 2:
        layouts.append(values.reshape(expected.movedim(1, -1).shape).movedim(-1, 1))
    # A raw file does not say which it is, and neither does a shape with equal sizes.
    return [layout.to(expected.dtype) for layout in layouts]


def _load(path: Path, expected: Tensor, grid: Quantizer | None) -> np.ndarray[Any, Any]:
    if path.suffix.casefold() == ".npy":
        try:
            return np.asarray(np.load(path))
        except (ValueError, EOFError) as error:
            raise InputError(f'"{path}" cannot be read: {first_line(error)}') from error
    content = path.read_bytes()
    for dtype in (expected.dtype, grid.spec.dtype if grid else torch.float16, torch.float16):
        if len(content) == expected.numel() * dtype.itemsize:
            return np.frombuffer(content, torch.empty(0, dtype=dtype).numpy().dtype)
    raise InputError(f'"{path}" has {len(content)} bytes, which fit neither floats nor codes of {list(expected.shape)}')


def _figures(own: Difference, total: Difference, grid: Quantizer | None) -> dict[str, Any]:
    own_db, steps = round(own.decibels, 1), None
    if grid and grid.scale is not None:
        steps = round(own.steps, 1) if own.found.isfinite().all() else 2.0**grid.spec.bits
    agrees = own_db >= _LEAST_DB if steps is None else steps <= _MOST_STEPS
    return {"steps": steps, "own_db": own_db, "total_db": round(total.decibels, 1), "agrees": agrees}
