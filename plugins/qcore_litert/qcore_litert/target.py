"""LiteRT's quantization specification as a `qcore.Target`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch

import qcore
from qcore.quant import Format, RequestedFormat, Rule
from qcore_litert.costs import LiteRtCosts
from qcore_litert.file.program import Grid
from qcore_litert.fusion import CLAMPS, bias_add, joining, output_quantizer, reordering

Requests = Mapping[qcore.Operation, RequestedFormat]

#: The output grids that kernels insist on.
FIXED_GRIDS = {
    ("Sigmoid", torch.int8): Grid(torch.int8, 1 / 256, -128),
    ("Softmax", torch.int8): Grid(torch.int8, 1 / 256, -128),
    ("Tanh", torch.int8): Grid(torch.int8, 1 / 128),
    ("LogSoftmax", torch.int8): Grid(torch.int8, 16 / 256, 127),
    ("Sigmoid", torch.int16): Grid(torch.int16, 1 / 32768),
    ("Softmax", torch.int16): Grid(torch.int16, 1 / 32768),
    ("Tanh", torch.int16): Grid(torch.int16, 1 / 32768),
}
_MATRICES = ("Gemm", "MatMul")
_LAYERS = frozenset({"Conv", "ConvTranspose", *_MATRICES})
_REQUANTIZING = frozenset(
    {"Add", "Sub", "Mul", "MatMul", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Softmax", "LogSoftmax"}
    | {"Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "Exp", "Abs"}
)
_SAME_GRID = frozenset(
    {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Gather", "Pad", "Tile"}
    | {"Expand", "MaxPool", "AveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Max", "Min", "Resize"}
    | {"DepthToSpace", "SpaceToDepth", "GatherElements", "GatherND"}
)
#: Operators with an int8 kernel and none for int16.
_ONLY_INT8 = ("LogSoftmax", "PRelu", "DepthToSpace", "SpaceToDepth")
#: XNNPACK's kernels for 4-bit blocks read this many weights at a time.
_BLOCK_UNIT = 32
#: XNNPACK refuses a layer that scales its sums by 256 or more, which only an output that never changes leads to.
_LARGEST_MULTIPLIER = 128.0
#: LiteRT's QuantizeMultiplier makes zero of any below 2^-32. This one still resolves an output to far less than a step.
_SMALLEST_MULTIPLIER = 2.0**-30
#: By the type of the input: a bias's share of the sums, which have 32 bits, or 48 in the 16-bit kernels.
_BIAS_ROOM = {torch.int8: 2.0**30, torch.int16: 2.0**45}
#: How far back a value is followed to see whether it comes from shapes alone.
_SHAPE_DEPTH = 64

_FLOAT = Format(quantize=False)
_EIGHT = Format(bits=8)
#: A phone's CPU has fast kernels for these. Those for 16-bit activations are plain loops, far slower than float.
_FALLBACKS = {
    "4-bit": Rule(weights=Format(bits=4), reason="4-bit weights"),
    "8-bit": Rule(weights=_EIGHT, reason="8-bit weights"),
    "dynamic": Rule(weights=_EIGHT, activations=Format(dynamic=True), reason="dynamic ranges"),
    "weight-only": Rule(weights=_EIGHT, activations=_FLOAT, reason="float arithmetic"),
    "float": Rule(weights=_FLOAT, activations=_FLOAT, reason="float"),
}
#: A microcontroller or an NPU has only integers.
_INTEGER_FALLBACKS = {
    "4-bit": _FALLBACKS["4-bit"],
    "8-bit": _FALLBACKS["8-bit"],
    "16-bit": Rule(weights=_EIGHT, activations=Format(bits=16), reason="16-bit activations"),
}


@dataclass(frozen=True, kw_only=True)
class LiteRtTarget(qcore.Target):
    channels_last: bool = True
    split_outputs: bool = False

    @classmethod
    def of(cls, *, integer_io: bool, channels_last: bool, split_outputs: bool) -> LiteRtTarget:
        return cls(
            "litert",
            activations=qcore.QuantSpec(symmetric=False),
            layers=_LAYERS,
            dynamic=frozenset(() if integer_io else ("Conv", *_MATRICES, "LSTM", "GRU", "RNN")),
            fusions=dict.fromkeys((*_LAYERS, "Add", "Sub", "Mul"), CLAMPS),
            requantizing=_REQUANTIZING,
            same_grid=_SAME_GRID,
            whole_graph=integer_io,
            integer_io=integer_io,
            costs=LiteRtCosts.of(integer_io=integer_io),
            formats=frozenset({"int"}),
            fallbacks=_INTEGER_FALLBACKS if integer_io else _FALLBACKS,
            passes=("fix-shapes", "prepare-litert"),
            min_opset=20,  # which has Gelu
            recipe="int8-npu" if integer_io else "",
            channels_last=channels_last,
            split_outputs=split_outputs,
        )

    def check(self, spec: qcore.QuantSpec, role: Literal["weights", "activations"]) -> None:
        if rule := _broken_by_weights(spec) if role == "weights" else _broken_by_activations(spec):
            raise qcore.InputError(f"litert takes {role} {rule}")
        if self.integer_io and (spec.dynamic or spec.granularity == "block"):
            raise qcore.InputError(
                f"with integer_io, litert computes on static integers, and takes no {role} in {spec}"
            )

    def obstacle(self, graph: qcore.Graph, operation: qcore.Operation) -> str | None:
        kind, weight = operation.kind, graph.constant(operation, 1)
        if _comes_from_shapes(graph, operation):
            return "it is computed from shapes alone, as the file is written"
        if kind in _MATRICES and (operation.inputs[0] in graph.constants or (weight is not None and weight.ndim != 2)):
            return "its integer kernel takes one constant matrix, on the right"
        if kind == "Gemm" and (layer := qcore.Layer.of(graph, operation)) and not layer.is_plain:
            return "its integer kernel takes no alpha, beta or transposed input, and one constant bias a channel"
        if kind == "Pad" and (filler := graph.constant(operation, 2)) is not None and filler.any():
            return "its value may lie outside its input's range"
        if self.split_outputs and any(operation in (joining(graph, n), reordering(graph, n)) for n in graph.outputs):
            return "its parts are given as separate outputs"
        return None

    def prefers_dynamic(self, operation: qcore.Operation) -> bool:
        """A transformer's activations have outliers that no fixed range holds. Other layers run on static integers."""
        return operation.kind == "MatMul" and operation.kind in self.dynamic

    def adjust(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        for operation in graph.walk():
            if operation.kind in _LAYERS:
                _adjust_blocks(graph, config, operation, self.activations)
            if config.mode(graph, operation) == "dynamic":
                _adjust_dynamic(graph, config, operation)
            elif config.mode(graph, operation) == "integer" and not _has_wide_kernel(config, operation):
                _keep_float(config, operation, f"litert has no 16-bit {operation.kind}")
            elif lacks_four_bit_kernel(config, operation) and (weight := config.input(operation, 1)):
                weight.spec = replace(weight.spec, bits=8, narrow=True)
                config.reasons[operation.name] = "litert has no kernel for it with 4-bit weights"
        for operation in graph.walk():
            if (add := bias_add(graph, operation)) and config.mode(graph, operation) != "float":
                _fuse_bias(graph, config, operation, add)
        if self.integer_io:
            self._adjust_borders(graph, config, requested)
        _centre_wide_grids(graph, config, requested)
        _fix_output_grids(graph, config)

    def _adjust_borders(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        """A border has the recipe's width, whichever layers are widened. Each part of a split output has a grid."""
        for border in (operation for operation in graph.operations if operation.kind == "Identity"):
            if (shared := config.output(border)) is None:
                continue
            spec = requested[border].activations.spec(self.activations)
            concat = joining(graph, border.outputs[0]) if self.split_outputs else None
            own = None
            if concat:
                for index, part in enumerate(concat.inputs):
                    config.set_input(concat, index, _of_width(config.source(graph, part), spec))
            else:
                own = _of_width(shared, spec)
            config.set_input(border, 0, own)
            config.set_output(border, 0, own)

    def constrain(self, graph: qcore.Graph, config: qcore.QuantConfig) -> None:
        for layer in (operation for operation in graph.walk() if operation.kind in _LAYERS):
            data, weight = config.input(layer, 0), config.input(layer, 1)
            if not (data and weight) or weight.scale is None:
                continue
            if weight.spec.granularity == "block":  # their scales are stored in float16
                weight.scale = weight.scale.half().float().clamp(min=torch.finfo(torch.float16).smallest_normal)
            output = output_quantizer(graph, config, bias_add(graph, layer) or layer)
            if data.scale is not None and output and output.scale is not None:
                least = float(data.scale) * float(weight.scale.max()) / _LARGEST_MULTIPLIER
                output.scale = output.scale.clamp(min=least) if output.scale < least else output.scale
                _keep_faint_channels(graph, layer, data, weight, output)


def _keep_faint_channels(
    graph: qcore.Graph, layer: qcore.Operation, data: qcore.Quantizer, weight: qcore.Quantizer, output: qcore.Quantizer
) -> None:
    """A channel whose weights are nearly zero gives its bias, which a step as fine as those weights would lose."""
    assert data.scale is not None
    assert weight.scale is not None
    assert output.scale is not None
    least = (_SMALLEST_MULTIPLIER * output.scale / data.scale).to(weight.scale)
    add = bias_add(graph, layer)
    biases = [graph.constants[name] for name in (add.inputs if add else layer.inputs[2:]) if name in graph.constants]
    if biases:
        room = _BIAS_ROOM[data.spec.dtype] * float(data.scale)
        needed = biases[0].abs().flatten().to(least) / room
        least = torch.maximum(least, needed if len(needed) == weight.scale.numel() else needed.max())
    if (weight.scale < least).any():
        weight.widen(2 * least)  # with a margin, or tuning the other scales would drop the codes again


def _of_width(quantizer: qcore.Quantizer | None, spec: qcore.QuantSpec) -> qcore.Quantizer:
    """The quantizer if its codes have the spec's type, or else a new one that chooses its range the same way."""
    if quantizer is None:
        return qcore.Quantizer(spec)
    return quantizer if quantizer.spec.dtype == spec.dtype else qcore.Quantizer(spec, observer=quantizer.observer)


def _broken_by_weights(spec: qcore.QuantSpec) -> str | None:
    if not (spec.signed and spec.symmetric):
        return 'only signed and symmetric; for 4 bits, its recipes are "dynamic-w4" and "w4a8"'
    if spec.bits > 8 or (spec.bits == 8 and not spec.narrow):
        return f"with codes from -127 to 127 at most, not from {spec.lowest:g} to {spec.highest:g}"
    if spec.granularity == "block" and (spec.bits != 4 or spec.block % _BLOCK_UNIT):
        return f"in blocks only with 4 bits and a multiple of {_BLOCK_UNIT}, not as {spec}"
    return None


def _broken_by_activations(spec: qcore.QuantSpec) -> str | None:
    if not spec.signed or spec.narrow or spec.bits not in (8, 16):
        return f"only in the whole range of int8 or int16, not as {spec}; quantize with --backend litert"
    if spec.dynamic and (spec.bits != 8 or spec.symmetric or spec.power_of_two or spec.granularity == "block"):
        return f"with ranges taken at run time only as asymmetric int8, not as {spec}"
    return None


def _comes_from_shapes(graph: qcore.Graph, operation: qcore.Operation) -> bool:
    pending, seen = [operation], {operation}
    while pending and len(seen) < _SHAPE_DEPTH:
        current = pending.pop()
        for name in () if current.kind in ("Shape", "Size") else current.reads:
            if name not in graph.constants:
                if (producer := graph.producer(name)) is None:
                    return False
                pending += {producer} - seen
                seen.add(producer)
    return not pending


def _adjust_blocks(
    graph: qcore.Graph, config: qcore.QuantConfig, layer: qcore.Operation, activations: qcore.QuantSpec
) -> None:
    """The one kernel for blocks is FULLY_CONNECTED with ranges taken at run time, and it takes only whole blocks."""
    for index in (0, 1):
        quantizer, weight = config.input(layer, index), graph.constant(layer, index)
        if quantizer is None or weight is None or (spec := quantizer.spec).granularity != "block":
            continue
        if layer.kind not in _MATRICES or index != 1 or weight.ndim != 2 or config.input(layer):
            raise qcore.InputError(
                f'litert takes weights in blocks only for a matrix on float activations, not for "{layer.name}"'
            )
        if weight.shape[spec.axis] % spec.block:
            quantizer.spec = replace(spec, granularity="channel", axis=1 - spec.axis)
        config.set_input(layer, 0, qcore.Quantizer(replace(activations, dynamic=True)))
        config.reasons[layer.name] = "its kernel for 4-bit weights takes ranges at run time"


def _adjust_dynamic(graph: qcore.Graph, config: qcore.QuantConfig, layer: qcore.Operation) -> None:
    data, weight = config.input(layer, 0), config.input(layer, 1)
    assert data is not None
    assert weight is not None
    if layer.kind != "Conv":  # FULLY_CONNECTED takes a range for each row
        data.spec = replace(data.spec, granularity="row")
    elif layer.attributes.get("group", 1) > 1 or weight.spec.bits <= 4:
        config.set_input(layer, 0, None)
        config.reasons[layer.name] = "with ranges taken at run time, litert has no fast kernel for groups or 4 bits"
    else:
        data.spec = replace(data.spec, granularity="tensor")


def _has_wide_kernel(config: qcore.QuantConfig, operation: qcore.Operation) -> bool:
    data = config.input(operation)
    return data is None or data.spec.bits == 8 or operation.kind not in _ONLY_INT8


def lacks_four_bit_kernel(config: qcore.QuantConfig, operation: qcore.Operation) -> bool:
    """On 16-bit activations, a depthwise Conv would take such weights and give wrong numbers."""
    data, weight = config.input(operation, 0), config.input(operation, 1)
    if not (data and weight and weight.spec.bits <= 4):
        return False
    return operation.kind == "ConvTranspose" or (operation.kind == "Conv" and data.spec.bits > 8)


def _keep_float(config: qcore.QuantConfig, operation: qcore.Operation, reason: str) -> None:
    for index in range(len(operation.inputs)):
        config.set_input(operation, index, None)
    config.set_output(operation, 0, None)
    config.reasons[operation.name] = reason


def _fuse_bias(graph: qcore.Graph, config: qcore.QuantConfig, matmul: qcore.Operation, add: qcore.Operation) -> None:
    """The bias is added to the sums, before they are rounded."""
    rounding, chain = config.output(matmul), [add, *config.fused(graph, add)]
    final = config.output(chain[-1])
    for operation in chain:
        _keep_float(config, operation, f'fused into "{matmul.name}"')
    if rounding:
        config.set_output(matmul, 0, None)
        config.set_output(chain[-1], 0, final if final and final.spec.dtype == rounding.spec.dtype else rounding)


def _centre_wide_grids(graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
    """The 16-bit kernels take no zero point."""
    for quantizer, ports in config.quantizers().items():
        if quantizer.spec.bits > 8:
            if any(requested[graph[port.operation]].activations.symmetric is False for port in ports):
                raise qcore.InputError("litert takes 16-bit activations only symmetric")
            quantizer.spec = replace(quantizer.spec, symmetric=True)


def _fix_output_grids(graph: qcore.Graph, config: qcore.QuantConfig) -> None:
    """Where the output is joined with other values, it keeps its own grid and is requantized on the way."""
    for shared, ports in config.quantizers().items():
        makers = [graph[port.operation] for port in ports if port.side == "output"]
        makers = [maker for maker in makers if maker.kind not in (*_SAME_GRID, "Identity")]
        made = {port.value(graph) for port in ports if port.side == "output"}
        alone = all(port.value(graph) in made for port in ports) and len({maker.kind for maker in makers}) == 1
        for maker in makers:
            if (grid := FIXED_GRIDS.get((maker.kind, shared.spec.dtype))) is None:
                continue
            low, high = ((code - grid.zero_point) * grid.scale for code in (shared.spec.lowest, shared.spec.highest))
            if alone and shared.fixed_range not in (None, (low, high)):
                raise qcore.InputError(f'litert gives the output of "{maker.name}" only the range {low:g} to {high:g}')
            own = shared if alone else qcore.Quantizer(shared.spec)
            own.spec, own.fixed_range = replace(own.spec, symmetric=grid.dtype == torch.int16), (low, high)
            for port in ports:
                joins = port.side == "input" and graph[port.operation].kind in _SAME_GRID
                if port.value(graph) == maker.outputs[0] and not joins:
                    config.set(port, own)
