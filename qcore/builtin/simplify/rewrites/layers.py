"""Moving work into layers, and writing them in the forms that runtimes have integer kernels for."""

from __future__ import annotations

import torch

from qcore.builtin.simplify.affine import absorb, fold_arithmetic, owns_weight
from qcore.builtin.simplify.rewrites.rewriter import REACH, VIEWS, Rewriter, integers
from qcore.execute.layer import Layer
from qcore.graph.operation import Operation

#: What may lie between a Conv and a mean over its image. Sub and Pow are left out: they mark a normalization.
_IMAGE_OPERATORS = (
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Mish", "Elu"),
    *("Add", "Mul", "Div", "Concat", "BatchNormalization", "MaxPool", "AveragePool"),
)


def arithmetic_into_layer(at: Rewriter, operation: Operation) -> bool:
    return fold_arithmetic(at.graph, operation)


def pad_into_conv(at: Rewriter, conv: Operation) -> bool:
    pad, weight_rank = at.source(conv.inputs[0], "Pad"), at.shapes.rank(conv.inputs[1])
    if not pad or not weight_rank or pad.attributes.get("mode", "constant") != "constant":
        return False
    pads_with_zeros = not pad.input(2) or at.fill(pad.input(2)) == 0
    if not pads_with_zeros or conv.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    amounts = at.shapes.numbers(pad.input(1))
    axes = at.shapes.numbers(pad.input(3)) if pad.input(3) else list(range(weight_rank))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return False
    sides = torch.zeros(2, weight_rank, dtype=torch.int64)
    sides[:, axes] = integers(amounts).reshape(2, -1)
    if sides[:, :2].any() or (sides < 0).any():
        return False
    extra = sides[:, 2:].flatten()
    conv.attributes.pop("auto_pad", None)
    conv.attributes["pads"] = (extra + integers(conv.attributes.get("pads", [0]))).tolist()
    return at.set_input(conv, 0, pad.inputs[0])


def plain_gemm(at: Rewriter, gemm: Operation) -> bool:
    """alpha = beta = 1, and one bias for each output."""
    graph, changed = at.graph, False
    layer, bias = Layer.of(graph, gemm), graph.constant(gemm, 2)
    if layer is None or layer.layout.index != 1:
        return False
    if layer.gain != 1 and owns_weight(graph, gemm):
        layer.set_weight(layer.weight * gemm.attributes.pop("alpha"))
        changed = True
    if not gemm.input(2):
        gemm.attributes.pop("beta", None)
    channels = layer.output_channels
    if bias is None or bias.shape[:-1].numel() != 1:
        return changed
    if gemm.attributes.get("beta", 1) != 1 or bias.shape != (channels,):
        graph.set_constant(gemm, 2, bias.reshape(-1).expand(channels) * gemm.attributes.pop("beta", 1))
        return True
    return changed


def matmul_bias(at: Rewriter, add: Operation) -> bool:
    """MatMul and Add are a Gemm on a matrix. At other ranks, the bias at least becomes a vector."""
    graph, operands = at.graph, at.with_constant(add)
    if not operands or not (matmul := at.private_source(operands[0], "MatMul")):
        return False
    weight, bias, rank = graph.constant(matmul, 1), operands[1], at.shapes.rank(matmul.inputs[0])
    if weight is None or weight.ndim != 2 or not weight.is_floating_point() or rank is None or bias.ndim > rank:
        return False
    if bias.shape[-1:] != weight.shape[1:] or bias.numel() != weight.shape[1]:
        return False
    index = 1 - add.inputs.index(operands[0])
    if bias.ndim > 1:
        graph.set_constant(add, index, bias.reshape(-1))
    if rank == 2:
        graph.replace(matmul, "Gemm", [*matmul.inputs, add.inputs[index]])
        absorb(graph, matmul, add)
    return rank == 2 or bias.ndim > 1


def scale_into_matmul(at: Rewriter, operation: Operation) -> bool:
    """A scalar factor after a linear layer and any reshaping, as on attention's queries, goes into the layer."""
    graph, operands = at.graph, at.with_constant(operation)
    if not operands or operands[1].numel() != 1 or not operands[1].is_floating_point():
        return False
    scaled, factor = operands[0], operands[1].reshape(())
    if scaled in graph.annotations.grids:  # the values before it would leave the grids that the source has for them
        return False
    if operands[1].ndim > (at.shapes.rank(scaled) or 0) or (operation.kind == "Div" and scaled != operation.inputs[0]):
        return False
    value, places = scaled, []
    for _ in range(REACH):
        if moved := at.private_source(value, "Transpose", *VIEWS):
            value = moved.inputs[0]
    if (add := at.private_source(value, "Add")) and (addends := at.with_constant(add)):
        value = addends[0]
        places.append((add, 1 - add.inputs.index(value)))
    if not (matmul := at.private_source(value, "MatMul")) or graph.constant(matmul, 1) is None:
        return False
    if not owns_weight(graph, matmul):
        return False
    places.append((matmul, 1))
    factor = 1 / factor if operation.kind == "Div" else factor
    tensors = [graph.constants[layer.inputs[index]] * factor for layer, index in places]
    if not all(torch.isfinite(tensor).all() for tensor in tensors):
        return False
    for (layer, index), tensor in zip(places, tensors, strict=True):
        graph.set_constant(layer, index, tensor)
    return at.bypass(operation, scaled)


def one_hot_lookup(at: Rewriter, matmul: Operation) -> bool:
    """A one-hot vector, made by comparing with 0, 1, 2…, times a matrix is a row of that matrix."""
    table, cast = at.graph.constant(matmul, 1), at.source(matmul.inputs[0], "Cast")
    equal = at.source(cast.inputs[0], "Equal") if cast else None
    if table is None or table.ndim != 2 or not equal or not (operands := at.with_constant(equal)):
        return False
    (ids, classes), shape = operands, at.shapes.shape(operands[0])
    if not shape or shape[-1] != 1 or classes.ndim > len(shape) or classes.dtype not in (torch.int32, torch.int64):
        return False
    if classes.shape[-1:] != table.shape[:1] or classes.flatten().tolist() != list(range(len(table))):
        return False
    if not owns_weight(at.graph, matmul) or not torch.isfinite(table).all():
        return False
    # An id outside the classes gives zeros: both -1 and the first id past them name the row added here.
    bounds = (torch.tensor(bound, dtype=classes.dtype) for bound in (-1, len(table)))
    rows = at.before(matmul, "Clip", at.before(matmul, "Squeeze", ids, integers([-1])), *bounds)
    at.graph.set_constant(matmul, 1, torch.cat([table, torch.zeros_like(table[:1])]))
    return at.become(matmul, "Gather", matmul.inputs[1], rows)


def _follows_a_conv(at: Rewriter, value: str) -> bool:
    values = [value]
    for index in range(2 * REACH):
        if index < len(values) and (source := at.source(values[index], *_IMAGE_OPERATORS)):
            values += [name for name in source.inputs[:2] if name not in at.graph.constants]
    return any(at.source(name, "Conv", "ConvTranspose") for name in values)


def mean_as_pool(at: Rewriter, mean: Operation) -> bool:
    """GlobalAveragePool has an integer kernel, and ReduceMean has none."""
    value, rank = mean.inputs[0], at.shapes.rank(mean.inputs[0])
    axes = mean.attributes.get("axes") or at.shapes.numbers(mean.input(1))
    if not axes or not rank or rank < 3 or sorted(axis % rank for axis in axes) != list(range(2, rank)):
        return False
    centres = any(reader.kind == "Sub" for reader in at.graph.consumers(mean.outputs[0]))
    if centres or at.shapes.dtype(value) != torch.float32 or not _follows_a_conv(at, value):
        return False
    if mean.attributes.get("keepdims", 1):
        return at.become(mean, "GlobalAveragePool", value)
    return at.become(mean, "Flatten", at.before(mean, "GlobalAveragePool", value), axis=1)


def undilated_pool(at: Rewriter, pool: Operation) -> bool:
    """ONNX Runtime cannot load a quantized AveragePool that has the attribute at all."""
    return set(pool.attributes.get("dilations", ())) == {1} and bool(pool.attributes.pop("dilations"))
