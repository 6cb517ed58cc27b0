"""Operations as plain torch expressions. Each function gives None for a case that it cannot write exactly."""

from __future__ import annotations

from collections.abc import Callable

import torch

from qcore import Operation
from qcore_fxfront import dropouts
from qcore_fxfront.source.layers import call, compact, even_padding, short
from qcore_fxfront.source.values import Values
from qcore_fxfront.source.words import literal

_INFIX = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "**", "MatMul": "@", "And": "&", "Or": "|", "Xor": "^"},
    **{"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="},
}
_FUNCTIONS = (
    *("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Abs", "Neg", "Sin", "Cos"),
    *("Floor", "Ceil", "Round", "Sign", "Reciprocal"),
)
_PLAIN = {
    **{(kind, 1): f"torch.{kind.lower()}({{}})" for kind in _FUNCTIONS},
    **{(kind, 1): f"F.{kind.lower()}({{}})" for kind in ("Softplus", "Mish")},
    ("Identity", 1): "{}",
    ("Not", 1): "~{}",
    ("HardSwish", 1): "F.hardswish({})",
    ("Min", 2): "torch.minimum({}, {})",
    ("Max", 2): "torch.maximum({}, {})",
}
_REDUCTIONS = {"ReduceMean": "mean", "ReduceSum": "sum", "ReduceMax": "amax", "ReduceMin": "amin"}
_ENDLESS = 2**62


def expression(operation: Operation, values: Values) -> str | None:
    kind, inputs = operation.kind, operation.inputs
    if (kind, len(inputs)) in _PLAIN:
        return _PLAIN[kind, len(inputs)].format(*map(values.tensor, inputs))
    if dropouts.layer_class(values.graph, operation) == dropouts.DETACH:
        return f"{values.tensor(inputs[0])}.detach()"
    if kind in _INFIX:
        return _infix(operation, values)
    if kind == "Where":
        plain = values.shapes.dtype(operation.outputs[0]) in (torch.float32, torch.int64)
        choices = map(values.operand if plain else values.tensor, inputs[1:])
        return f"torch.where({values.tensor(inputs[0])}, {', '.join(choices)})"
    if kind == "Concat":
        return f"torch.cat([{', '.join(map(values.tensor, inputs))}], {literal(operation.attributes['axis'])})"
    if kind == "Einsum":
        return f"torch.einsum({literal(operation.attributes['equation'])}, {', '.join(map(values.tensor, inputs))})"
    if kind == "Range" and values.shapes.dtype(inputs[0]) == torch.int64:
        return f"torch.arange({', '.join(map(values.operand, inputs))}, device=device)"
    # Older opsets have as attributes much that is read from inputs here.
    if kind in _ON_A_TENSOR and values.graph.opset >= 13 and (len(operation.outputs) == 1 or kind == "Split"):
        return _ON_A_TENSOR[kind](operation, values, values.tensor(inputs[0]))
    return None


def _infix(operation: Operation, values: Values) -> str | None:
    left, right = operation.inputs
    dtype = values.shapes.dtype(left)
    if operation.kind in ("Div", "Pow") and not (dtype and dtype.is_floating_point):
        return None
    first = values.tensor(left) if values.number(right) or operation.kind == "Pow" else values.operand(left)
    return f"{first} {_INFIX[operation.kind]} {values.operand(right)}"


def _reshape(operation: Operation, values: Values, x: str) -> str | None:
    if (sizes := values.sizes(operation.inputs[1])) is None:
        return None
    if not operation.attributes.get("allowzero"):
        sizes = [f"{x}.shape[{axis}]" if size == "0" else size for axis, size in enumerate(sizes)]
    return f"{x}.reshape({', '.join(sizes) or '()'})"


def _expand(operation: Operation, values: Values, x: str) -> str | None:
    sizes, rank = values.sizes(operation.inputs[1]), values.shapes.rank(operation.inputs[0])
    if not sizes or rank is None:
        return None
    if not rank:
        return f"{x}.expand({', '.join(sizes)})"
    return f"{x}.expand(torch.broadcast_shapes({x}.shape, [{', '.join(sizes)}]))"


def _slice(operation: Operation, values: Values, x: str) -> str | None:
    starts, ends = (values.sizes(name) for name in operation.inputs[1:3])
    rank = values.shapes.rank(operation.inputs[0])
    if starts is None or ends is None or rank is None:
        return None
    axes = values.data(operation.input(3)) if operation.input(3) else range(len(starts))
    steps = values.data(operation.input(4)) if operation.input(4) else [1] * len(starts)
    if not axes or not steps or min(steps) < 1:
        return None
    cuts = [":"] * (max(axis % rank for axis in axes) + 1)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        end = "" if end.isdigit() and int(end) >= _ENDLESS else end
        cuts[axis % rank] = f"{'' if start == '0' else start}:{end}" + (f":{literal(step)}" if step > 1 else "")
    return f"{x}[{', '.join(cuts)}]"


def _gather(operation: Operation, values: Values, x: str) -> str | None:
    axis, rank = operation.attributes.get("axis", 0), values.shapes.rank(operation.inputs[0])
    if axis < 0 and not rank:
        return None
    return f"{x}[{':, ' * (axis % (rank or axis + 1))}{values.operand(operation.inputs[1])}]"


def _squeeze(operation: Operation, values: Values, x: str) -> str | None:
    axes = values.data(operation.input(1))
    return call(f"{x}.squeeze", compact(axes)) if axes else None


def _unsqueeze(operation: Operation, values: Values, x: str) -> str | None:
    axes = values.data(operation.input(1))
    if not axes or (len(axes) > 1 and min(axes) < 0):
        return None
    return x + "".join(call(".unsqueeze", axis) for axis in sorted(axes))


def _split(operation: Operation, values: Values, x: str) -> str | None:
    if not (sizes := values.sizes(operation.input(1))) or len(sizes) == 1:
        return None
    return f"{x}.split([{', '.join(sizes)}], {literal(operation.attributes.get('axis', 0))})"


def _reduce(operation: Operation, values: Values, x: str) -> str | None:
    axes = operation.attributes.get("axes") or values.data(operation.input(1))
    dtype = values.shapes.dtype(operation.inputs[0])
    if not axes or not dtype or not dtype.is_floating_point:
        return None
    keep = (bool(operation.attributes.get("keepdims", 1)), False)
    return call(f"{x}.{_REDUCTIONS[operation.kind]}", compact(axes), keepdim=keep)


def _clip(operation: Operation, values: Values, x: str) -> str | None:
    bounds = [values.number(name) if name else "None" for name in (operation.input(1), operation.input(2))]
    if None in bounds or bounds == ["None", "None"]:
        return None
    return f"F.relu6({x})" if bounds == ["0.0", "6.0"] else f"{x}.clamp({bounds[0]}, {bounds[1]})"


def _hard_sigmoid(operation: Operation, values: Values, x: str) -> str | None:
    slope, offset = short(operation.attributes.get("alpha", 0.2)), operation.attributes.get("beta", 0.5)
    return f"F.hardsigmoid({x})" if (slope, offset) == (short(1 / 6), 0.5) else None


def _pool(operation: Operation, values: Values, x: str) -> str | None:
    attributes, padding = operation.attributes, even_padding(operation)
    kernel, is_max = attributes["kernel_shape"], operation.kind == "MaxPool"
    too_wide = any(2 * pad > size for pad, size in zip(attributes.get("pads", ()), kernel, strict=False))
    if padding is None or too_wide or len(kernel) > 3 or max(attributes.get("dilations", [1])) > 1:
        return None
    window = (compact(kernel), compact(attributes.get("strides", [1])), padding)
    function = f"F.{'max' if is_max else 'avg'}_pool{len(kernel)}d"
    ceil_mode = bool(attributes.get("ceil_mode"))
    counts_padding = bool(is_max or not padding or attributes.get("count_include_pad"))
    return call(function, *window, on=x, ceil_mode=(ceil_mode, False), count_include_pad=(counts_padding, True))


def _global_pool(operation: Operation, values: Values, x: str) -> str | None:
    rank = values.shapes.rank(operation.inputs[0])
    return f"F.adaptive_avg_pool{rank - 2}d({x}, 1)" if rank in (3, 4, 5) else None


def _pad(operation: Operation, values: Values, x: str) -> str | None:
    pads, fill = values.sizes(operation.inputs[1]), values.number(operation.input(2)) if operation.input(2) else "0"
    if not pads or not fill or operation.input(3) or operation.attributes.get("mode", "constant") != "constant":
        return None
    rank = len(pads) // 2
    amounts = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
    value = "" if fill == "0" else f", value={fill}"
    return f"F.pad({x}, [{', '.join(amounts)}]{value})"


def _resize(operation: Operation, values: Values, x: str) -> str | None:
    attributes, rank = operation.attributes, values.shapes.rank(operation.inputs[0])
    factors, sizes = values.data(operation.input(2)), values.sizes(operation.input(3))
    if attributes.get("antialias") or attributes.get("exclude_outside") or "axes" in attributes:
        return None
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    method = [attributes.get(key) for key in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    if method == ["nearest", "asymmetric", "floor"]:
        how = ""
    elif method[:2] == ["linear", "half_pixel"] and rank == 4:
        how = ', mode="bilinear"'
    else:
        return None
    if factors and factors[:2] == [1, 1]:
        return f"F.interpolate({x}, scale_factor={literal(compact(factors[2:]))}{how})"
    before, after = (values.shapes.shape(name) for name in (operation.inputs[0], operation.outputs[0]))
    if sizes and before and after and before[:2] == after[:2]:
        return f"F.interpolate({x}, [{', '.join(sizes[2:])}]{how})"
    return None


def _cast(operation: Operation, values: Values, x: str) -> str | None:
    dtype = values.shapes.dtype(operation.outputs[0])
    return call(f"{x}.to", dtype) if dtype else None


_ON_A_TENSOR: dict[str, Callable[[Operation, Values, str], str | None]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "AveragePool": _pool,
    "Cast": _cast,
    "Clip": _clip,
    "Expand": _expand,
    "Flatten": lambda op, _, x: f"{x}.flatten(1)" if op.attributes.get("axis", 1) == 1 else None,
    "Gather": _gather,
    "GlobalAveragePool": _global_pool,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda op, _, x: f"F.leaky_relu({x}, {literal(short(op.attributes.get('alpha', 0.01)))})",
    "LogSoftmax": lambda op, _, x: call(f"{x}.log_softmax", op.attributes.get("axis", -1)),
    "MaxPool": _pool,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda op, _, x: call(f"{x}.softmax", op.attributes.get("axis", -1)),
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": lambda op, _, x: call(f"{x}.permute", *op.attributes["perm"]) if op.attributes else None,
    "Unsqueeze": _unsqueeze,
}
