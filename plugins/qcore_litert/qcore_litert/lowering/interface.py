"""A whole graph as a program, with the inputs and outputs that an app sees."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

import qcore
from qcore.onnx import convert_opset, with_fixed_shapes
from qcore_litert.file.flatbuffer import TYPES
from qcore_litert.file.program import Grid, Program, Tensor
from qcore_litert.fusion import joining, reordering
from qcore_litert.lowering.layout import Value, arranged, channels_last
from qcore_litert.lowering.micro import convolve_matrices
from qcore_litert.lowering.node import grid_of
from qcore_litert.lowering.table import ELEMENTWISE
from qcore_litert.lowering.walk import Walk
from qcore_litert.target import LiteRtTarget

NHWC = channels_last(4)
#: Ends the name of a tensor that holds an output before it is converted.
INNER = ":inner"
#: For an input that nothing reads.
UNUSED = Grid(torch.int8, 1.0)
_SPATIAL = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "SpaceToDepth")
#: What may lie between an image and the first operator that shows it to be one.
_KEEPING_AXES = (
    *ELEMENTWISE,
    "Pad",
    "Slice",
    "Split",
    "Concat",
    "Resize",
    "BatchNormalization",
    "InstanceNormalization",
)


@dataclass
class Interface:
    """How a file's inputs and outputs differ from its model's. The file keeps this as metadata."""

    channels_last: list[str] = field(default_factory=list)
    #: For each output that is given in parts: the model's axis that joins them, and their names.
    parts: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    #: For each of those whose parts the model interleaves: for each slice of that axis, its place in the joined parts.
    orders: dict[str, list[int]] = field(default_factory=dict)


def lower(
    graph: qcore.Graph, config: qcore.QuantConfig, target: LiteRtTarget, registry: qcore.Registry
) -> tuple[Program, Interface]:
    """Raise one error that lists all that LiteRT cannot take."""
    graph = with_fixed_shapes(graph)
    if graph.opset < target.min_opset:  # it was quantized for another backend
        graph = convert_opset(graph, target.min_opset)
    interface = Interface()
    sources = _output_sources(graph, config, target, interface)
    graph.outputs = {value: qcore.ValueType() for value, _ in sources.values()}
    graph.prune()
    walk = Walk(graph, config, registry, integer_io=target.integer_io)
    with torch.no_grad():
        for name in graph.inputs:
            _add_input(walk, name, target, interface)
        walk.lower(graph)
    if walk.refused:
        raise qcore.InputError(_refusal(walk))
    outputs = {}
    for name, (value, grid) in sources.items():
        tensor = _output(walk.program, walk.value(value), name, target, interface)
        outputs[name] = walk.program.convert(tensor, (grid or tensor.grid) if target.integer_io else None)
    walk.program.finish(list(outputs.values()))
    if target.integer_io:
        convolve_matrices(walk.program)
    _name_outputs(walk.program, list(outputs))
    if target.integer_io and any(t.dtype == torch.float32 for t in (*walk.program.inputs, *walk.program.outputs)):
        raise qcore.InputError("integer inputs and outputs need ranges; quantize with --backend litert:integer_io=true")
    return walk.program, interface


def _output_sources(
    graph: qcore.Graph, config: qcore.QuantConfig, target: LiteRtTarget, interface: Interface
) -> dict[str, tuple[str, Grid | None]]:
    """For each of the file's outputs the value that it gives, and for a part of a split output its grid."""
    sources: dict[str, tuple[str, Grid | None]] = {}
    for name in graph.outputs:
        concat = joining(graph, name) if target.split_outputs else None
        if concat is None:
            sources[name] = name, None
            continue
        parts = [f"{name}_{index}" for index in range(len(concat.inputs))]
        if taken := {*graph.inputs, *graph.outputs}.intersection(parts):
            raise qcore.InputError(f'"{name}" cannot be split, as the model has a "{min(taken)}" already')
        interface.parts[name] = concat.attributes["axis"], parts
        if gather := reordering(graph, name):
            interface.orders[name] = graph.constants[gather.inputs[1]].tolist()
        for index, part in enumerate(parts):
            sources[part] = concat.inputs[index], grid_of(config.input(concat, index))
    return sources


def _add_input(walk: Walk, name: str, target: LiteRtTarget, interface: Interface) -> None:
    graph, kind = walk.graph, walk.graph.inputs[name]
    if kind.dtype not in TYPES or kind.dtype == torch.float16:
        raise qcore.InputError(f'litert takes inputs of float32, integers and bool, but "{name}" is {kind}')
    shape = tuple(int(size or 0) for size in kind.shape or ())
    order = tuple(range(len(shape)))
    if target.channels_last and len(shape) == 4 and _is_image(graph, name):
        order = NHWC
        interface.channels_last.append(name)
    grid = None
    if target.integer_io and kind.dtype == torch.float32:
        readers = graph.consumers(name)
        grid = grid_of(walk.config.input(readers[0], readers[0].inputs.index(name))) if readers else UNUSED
    tensor = Tensor(tuple(shape[axis] for axis in order), grid.dtype if grid else kind.dtype, grid, name=name)
    walk.program.inputs.append(tensor)
    walk.values[name], walk.examples[name] = Value(tensor, order), torch.zeros(shape, dtype=kind.dtype)


def _is_image(graph: qcore.Graph, name: str) -> bool:
    pending, seen = [name], set()
    while pending:
        value = pending.pop()
        for reader in graph.consumers(value):
            if reader.kind in _SPATIAL and reader.inputs[0] == value:
                return True
            if reader.kind in _KEEPING_AXES and reader not in seen:
                seen.add(reader)
                pending += reader.outputs
    return False


def _output(program: Program, value: Value, name: str, target: LiteRtTarget, interface: Interface) -> Tensor:
    if target.channels_last and value.order == NHWC:
        interface.channels_last.append(name)
        return value.tensor
    return arranged(program, value)


def _name_outputs(program: Program, names: list[str]) -> None:
    """An output takes its name from any tensor before it, such as its own codes."""
    for operator in program.operators:
        for tensor in operator.outputs:
            if tensor.name in names:
                tensor.name += INNER
    for tensor, name in zip(program.outputs, names, strict=True):
        tensor.name = name


def _refusal(walk: Walk) -> str:
    lines = []
    for (kind, reason), names in sorted(walk.refused.items()):
        where = f'"{names[0]}" and {len(names) - 1} more' if len(names) > 1 else f'"{names[0]}"'
        lines.append(f"{kind} ({where}): {reason}" if reason else f"{kind} ({where})")
    advice = "Export the model without them, and compute that part in the app"
    return f"litert cannot write these operators: {'; '.join(lines)}. {advice}"
