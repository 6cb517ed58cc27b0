"""Convolutions and matrix products: in float, on integers, or with ranges taken at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from qcore_litert.file.program import Scales, Tensor, Unsupported, constant, integers
from qcore_litert.fusion import bias_add
from qcore_litert.lowering.elementwise import combine
from qcore_litert.lowering.layout import Value, arranged, reshaped, with_last
from qcore_litert.lowering.node import Arrangement, Node
from qcore_litert.lowering.windows import Window, as_image, from_image, pair

#: The 16-bit kernels multiply their sums in 64 bits, which leaves a bias this much.
_WIDE_BIAS_LIMIT = 2.0**46


def operands(node: Node, x: Tensor, weight: Tensor, bias: torch.Tensor | None, channels: int) -> list[Tensor]:
    """The data, weight and bias of a layer's kernel."""
    bias = torch.zeros(channels) if bias is None else bias.cpu()
    if x.grid is None:
        in_blocks = weight.scales and weight.scales.block
        return [x, weight if node.is_dynamic or in_blocks else node.decoded(weight), constant(bias)]
    if weight.scales is None:
        raise Unsupported("with integer activations its weights must be integers too")
    scale = weight.scales.values * x.grid.scale
    dtype, limit = (torch.int32, 2.0**31 - 1) if x.dtype == torch.int8 else (torch.int64, _WIDE_BIAS_LIMIT)
    codes = (bias.double() / scale).round().clamp(-limit, limit).to(dtype)
    return [x, weight, constant(codes, scales=Scales(scale))]


def _bias(node: Node) -> torch.Tensor | None:
    return node.bias(node.constant(2, "bias") if node.has(2) else None)


def _as_2d(weight: torch.Tensor) -> torch.Tensor:
    return weight if weight.ndim == 4 else weight.unsqueeze(2)


def conv(node: Node) -> Value:
    x, kernel = node.input(), node.constant(1, "weight").shape[2:]
    window = Window.of(node, kernel)
    if x.rank == 4 and x.order == (0, 3, 2, 1) and window == Window((1, 1), (1, 1), (1, 1), (0, 0), pair(x.shape[2:])):
        # One pixel at a time, it does not matter that height and width are stored the other way round.
        window = Window((1, 1), (1, 1), (1, 1), (0, 0), pair(x.tensor.shape[1:3]))
        return x.holding(_convolved(node, x.tensor, window, _as_2d))
    return from_image(node, _convolved(node, as_image(node.program, x), window, _as_2d))


def _convolved(node: Node, image: Tensor, window: Window, arrange: Arrangement) -> Tensor:
    """`arrange` gives the weight as ONNX's Conv has it."""
    image, options = window.padded(node.program, image)
    options |= {"dilationHFactor": window.dilations[0], "dilationWFactor": window.dilations[1]}
    channels, groups = node.shape[1], node.attribute("group", 1)
    if 1 < groups == image.shape[3]:
        code, weight = "DEPTHWISE_CONV_2D", node.weight(1, lambda w: arrange(w).permute(1, 2, 3, 0), axis=3)
        options["depthMultiplier"] = channels // groups
    else:
        code, weight = "CONV_2D", node.weight(1, lambda w: arrange(w).permute(0, 2, 3, 1))
    inputs = operands(node, image, weight, _bias(node), channels)
    return node.program.emit(code, inputs, (image.shape[0], *window.output, channels), node.grid or image, **options)


def conv_transpose(node: Node) -> Value:
    program, kernel = node.program, pair(node.constant(1, "weight").shape[2:])
    image, output = as_image(program, node.input()), pair(node.shape[2:])
    strides, dilations = pair(node.attribute("strides")), pair(node.attribute("dilations"))
    groups = node.attribute("group", 1)
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    whole = [(n - 1) * stride + span + 1 for n, stride, span in zip(image.shape[1:3], strides, spans, strict=True)]
    crops = _crops(node, whole)
    ends = [crop + size for crop, size in zip(crops, output, strict=True)]
    if groups == 1 and dilations == (1, 1) and strides != (1, 1) and all(map(int.__le__, ends, whole)):
        same = Window(kernel, strides, dilations, crops, pair(image.shape[1:3])).is_same(output)
        shape = (image.shape[0], *(output if same else whole), node.shape[1])
        weight = node.weight(1, lambda w: _as_2d(w).permute(1, 2, 3, 0))
        x, weight, bias = operands(node, image, weight, _bias(node), shape[3])
        options = {"padding": "SAME" if same else "VALID", "strideH": strides[0], "strideW": strides[1]}
        result = program.emit("TRANSPOSE_CONV", [integers(shape), weight, x, bias], shape, node.grid or x, **options)
        cuts = {} if same else {1: range(crops[0], ends[0]), 2: range(crops[1], ends[1])}
        return from_image(node, program.slice(result, cuts))

    # LiteRT's kernel has no groups or dilations. A Conv with the weight turned round, on a spread image, is the same.
    def turned(weight: torch.Tensor) -> torch.Tensor:
        by_group = torch.unflatten(_as_2d(weight), 0, (groups, -1))
        return by_group.transpose(1, 2).flatten(0, 1).flip(2, 3)

    image = _spread(node, image, strides)
    sides = [
        (span - crop, end - size) for span, crop, end, size in zip(spans, crops, ends, image.shape[1:3], strict=True)
    ]
    image = program.pad(image, [(0, 0), *sides, (0, 0)])
    return from_image(node, _convolved(node, image, Window(kernel, (1, 1), dilations, (0, 0), output), turned))


def _crops(node: Node, whole: Sequence[int]) -> tuple[int, int]:
    """How much a ConvTranspose cuts from the start of each axis."""
    mode, rank = node.attribute("auto_pad", "NOTSET"), len(node.shape) - 2
    if not (node.attribute("output_shape") or mode.startswith("SAME")):
        return pair(node.attribute("pads", ())[:rank] if mode == "NOTSET" else (), 0)
    axes = zip(whole, pair(node.attribute("output_padding"), 0), pair(node.shape[2:]), strict=True)
    return pair([(max(0, size + extra - wanted) + (mode != "SAME_UPPER")) // 2 for size, extra, wanted in axes])


def _spread(node: Node, image: Tensor, strides: Sequence[int]) -> Tensor:
    """With stride - 1 zeros after each row and each column."""
    for axis, stride in enumerate(strides, 1):
        shape = list(image.shape)
        lines = node.program.reshape(image, (math.prod(shape[: axis + 1]), math.prod(shape[axis + 1 :])))
        shape[axis] *= stride
        image = node.program.reshape(node.program.pad(lines, [(0, 0), (0, lines.shape[1] * (stride - 1))]), shape)
    return image


def fully_connected(node: Node, inputs: list[Tensor]) -> Tensor:
    x, weight, _ = inputs
    options = {"keepNumDims": len(x.shape) != 2, "asymmetricQuantizeInputs": bool(weight.scales and not x.grid)}
    return node.program.emit("FULLY_CONNECTED", inputs, (*x.shape[:-1], weight.shape[0]), node.grid or x, **options)


def _linear(node: Node, bias: torch.Tensor | None, *, by_output: bool) -> Value:
    """The first input times a constant matrix, whose rows are the outputs or else the inputs."""
    x, program = with_last(node.program, node.stored(0), -1), node.program
    quantizer = node.config.input(node.operation, 1)
    in_blocks = quantizer is not None and quantizer.spec.granularity == "block"
    tensor, columns = (x.tensor, slice(None)) if in_blocks else _untransposed(node, x.tensor)
    weight = node.weight(1, lambda matrix: (matrix if by_output else matrix.T)[:, columns])
    tensor = program.convert(tensor, node.input_grid(0))
    return x.holding(fully_connected(node, operands(node, tensor, weight, bias, weight.shape[0])))


def _untransposed(node: Node, rows: Tensor) -> tuple[Tensor, torch.Tensor | slice]:
    """A flattened image stays channels-last, and the weight's columns are put in its order."""
    moved = rows.unreshaped
    if (image := moved.source("TRANSPOSE")) is None or moved.producer is None:
        return rows, slice(None)
    order = moved.producer.inputs[1].data
    assert order is not None
    places = (
        torch.arange(math.prod(rows.shape)).reshape(image.shape).permute(order.tolist()).reshape(-1, rows.shape[-1])
    )
    if not torch.equal(places, places[0] + torch.arange(len(places))[:, None] * rows.shape[-1]):
        return rows, slice(None)
    return node.program.reshape(image, rows.shape), places[0].argsort()


def gemm(node: Node) -> Value:
    alpha, beta, program = node.attribute("alpha", 1.0), node.attribute("beta", 1.0), node.program
    has_bias = not node.has(2) or (node.is_constant(2) and node.example(2).shape == node.shape[1:] and beta == 1)
    if node.is_constant(1) and has_bias and alpha == 1 and not node.attribute("transA"):
        return _linear(node, _bias(node), by_output=bool(node.attribute("transB")))
    a, b = (
        Value(x.tensor, tuple(1 - axis for axis in x.order)) if node.attribute(key) else x
        for x, key in ((node.input(0), "transA"), (node.input(1), "transB"))
    )
    result = _product(node, a, b)
    if alpha != 1:
        result = result.holding(program.compute("MUL", result.tensor, alpha))
    if node.has(2):
        addend = node.input(2)
        result = combine(node, "ADD", [result, addend.holding(program.compute("MUL", addend.tensor, beta))])
    return _corrected(node, result)


def matmul(node: Node) -> Value:
    graph = node.executor.graph
    if not node.example(0).is_floating_point():
        raise Unsupported("its inputs must be float")
    if node.is_constant(1) and node.example(1).ndim == 2:
        add = bias_add(graph, node.operation)
        bias = next(graph.constants[name] for name in add.inputs if name in graph.constants) if add else None
        return _linear(node, node.bias(bias), by_output=False)
    a, b = node.inputs()
    a = reshaped(node.program, a, (1, *a.shape)) if a.rank == 1 else a
    b = reshaped(node.program, b, (*b.shape, 1)) if b.rank == 1 else b
    return _corrected(node, reshaped(node.program, _product(node, a, b), node.shape))


def _product(node: Node, a: Value, b: Value) -> Value:
    """The kernel can read its second matrix transposed."""
    turned = b.tensor.data is None and b.place(-1) < b.place(-2)
    last = (b.rank - 1, b.rank - 2) if turned else (b.rank - 2, b.rank - 1)
    left, right = arranged(node.program, a), arranged(node.program, b, (*range(b.rank - 2), *last))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Value.plain(node.program.emit("BATCH_MATMUL", [left, right], shape, node.grid or left, adjY=turned))


def _corrected(node: Node, result: Value) -> Value:
    correction = node.config.corrections.get(node.operation.name)
    return result if correction is None else combine(node, "ADD", [result, Value.plain(constant(correction.cpu()))])
