"""Adapters to older opsets, for a runtime that accepts no newer one. What has no older form is refused."""

from __future__ import annotations

import math
from functools import partial

import onnx
import torch
from onnx import TensorProto

from qcore.graph.operation import Operation
from qcore.graph.tensors import ONNX_TYPES, element_type
from qcore.onnx.opset.editing import REDUCTIONS, SOFTMAXES, Adapter, Editor, NotConvertible

#: Attributes that have no default in their schema, but change nothing when all their items are this.
_NEUTRAL = {"dilations": 1, "scan_input_axes": 0, "scan_output_axes": 0}


def fit_schema(editor: Editor, operation: Operation, version: int) -> None:
    """Drop newer attributes that are at their defaults, and refuse whatever else the older operator lacks."""
    current = editor.shapes.graph.opset
    if not onnx.defs.has(operation.type, version):
        if onnx.defs.has(operation.type):
            raise NotConvertible("the operator is newer than that")
        return
    old = onnx.defs.get_schema(operation.type, version)
    new = onnx.defs.get_schema(operation.type, current)
    for name in sorted(operation.attributes.keys() - old.attributes.keys()):
        value = operation.attributes.pop(name)
        default = new.attributes[name].default_value if name in new.attributes else None
        if isinstance(value, list | tuple) and all(item == _NEUTRAL.get(name) for item in value):
            continue
        plain = value.encode() if isinstance(value, str) else value
        if not default or not default.type or onnx.helper.get_attribute_value(default) != plain:
            raise NotConvertible(f"the older operator has no {name}={value}")
    if not old.min_input <= len(operation.inputs) <= old.max_input or len(operation.outputs) > old.max_output:
        raise NotConvertible("the older operator takes other inputs or outputs")
    allowed = {item.type_param_str: item.allowed_type_strs for item in old.type_constraints}
    for names, formals in ((operation.inputs, old.inputs), (operation.outputs, old.outputs)):
        for name, formal in zip(names, formals, strict=False):
            tensor, dtype = editor.graph.constants.get(name), editor.shapes.dtype(name)
            code = element_type(tensor) if tensor is not None else ONNX_TYPES[dtype] if dtype else None
            text = code and TensorProto.DataType.Name(code).lower()
            if text and f"tensor({text})" not in allowed.get(formal.type_str, [formal.type_str]):
                raise NotConvertible(f"the older operator does not take {text}")
    if version < 11 <= current:
        _count_axes_from_the_front(editor, operation)


def _count_axes_from_the_front(editor: Editor, operation: Operation) -> None:
    for name in operation.attributes.keys() & {"axis", "axes"}:
        axes = torch.tensor(operation.attributes[name])
        if (axes < 0).any():
            rank = _rank(editor, operation) + (axes.numel() if operation.type in ("Unsqueeze", "OneHot") else 0)
            operation.attributes[name] = torch.where(axes < 0, axes + rank, axes).tolist()


def _rank(editor: Editor, operation: Operation) -> int:
    value = operation.inputs[0]
    while not editor.shapes.graph.producer(value) and (added := editor.graph.producer(value)):
        value = added.inputs[0]  # what the adapters here add keeps the rank
    if (rank := editor.shapes.rank(value)) is None:
        raise NotConvertible("the rank of its input is unknown")
    return rank


def _scalar(editor: Editor, operation: Operation, value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=editor.dtype(operation))


def _refuse(**newer: tuple[str, ...]) -> Adapter:
    """Values that an attribute gained."""

    def adapt(editor: Editor, operation: Operation) -> None:
        for name, values in newer.items():
            if operation.attributes.get(name) in values:
                raise NotConvertible(f"the older operator has no {name}={operation.attributes[name]}")

    return adapt


def _changed(editor: Editor, operation: Operation) -> None:
    raise NotConvertible("the older operator means something else")


def _to_attribute(name: str, index: int = 1, *, scalar: bool = False) -> Adapter:
    return lambda editor, operation: editor.to_attribute(operation, name, index, scalar=scalar)


def _reduction(editor: Editor, operation: Operation) -> None:
    editor.to_attribute(operation, "axes", 1)
    if "axes" in operation.attributes:
        operation.attributes.pop("noop_with_empty_axes", None)


def _mod_28(editor: Editor, operation: Operation) -> None:
    if not operation.attributes.get("fmod") and editor.dtype(operation).is_floating_point:
        raise NotConvertible("the older operator needs fmod=1 for floats")


def _gelu_20(editor: Editor, operation: Operation) -> None:
    x = operation.inputs[0]
    one, half, root = (_scalar(editor, operation, value) for value in (1, 0.5, math.sqrt(2)))
    add = partial(editor.before, operation)
    if operation.attributes.get("approximate") == "tanh":
        inner = add("Add", x, add("Mul", add("Pow", x, 3 * one), 0.044715 * one))
        gate = add("Tanh", add("Mul", inner, math.sqrt(2 / math.pi) * one))
    else:
        gate = add("Erf", add("Div", x, root))
    editor.become(operation, "Mul", add("Mul", x, add("Add", gate, one)), half)


def _dft_20(editor: Editor, operation: Operation) -> None:
    editor.to_attribute(operation, "axis", 2, scalar=True)
    operation.attributes["axis"] = operation.attributes.get("axis", -2) % _rank(editor, operation)


def _grid_sample_20(editor: Editor, operation: Operation) -> None:
    if _rank(editor, operation) != 4:
        raise NotConvertible("the older operator takes only images")
    mode = operation.attributes.get("mode", "linear")
    operation.attributes["mode"] = mode if mode == "nearest" else f"bi{mode}"


def _mish_18(editor: Editor, operation: Operation) -> None:
    x = operation.inputs[0]
    editor.become(operation, "Mul", x, editor.before(operation, "Tanh", editor.before(operation, "Softplus", x)))


def _split_18(editor: Editor, operation: Operation) -> None:
    """The older Split makes only equal parts unless it is given their sizes."""
    if parts := operation.attributes.pop("num_outputs", None):
        shape = editor.shapes.shape(operation.inputs[0])
        size = shape[operation.attributes.get("axis", 0)] if shape else None
        if isinstance(size, int) and size % parts:
            each = math.ceil(size / parts)
            editor.graph.set_constant(operation, 1, torch.tensor([each] * (parts - 1) + [size - each * (parts - 1)]))


def _layer_normalization_17(editor: Editor, operation: Operation) -> None:
    if any(operation.outputs[1:]):
        raise NotConvertible("its mean and deviation are used")
    x, scale, shift, axis = *operation.inputs[:2], operation.input(2), operation.attributes.get("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else _rank(editor, operation)))
    epsilon = _scalar(editor, operation, operation.attributes.get("epsilon", 1e-5))
    add = partial(editor.before, operation)
    centred = add("Sub", x, add("ReduceMean", x, axes=axes))
    variance = add("ReduceMean", add("Pow", centred, _scalar(editor, operation, 2)), axes=axes)
    normal = add("Div", centred, add("Sqrt", add("Add", variance, epsilon)))
    editor.graph.rewire(operation, outputs=operation.outputs[:1])
    if shift:
        editor.become(operation, "Add", add("Mul", normal, scale), shift)
    else:
        editor.become(operation, "Mul", normal, scale)


def _roi_align_16(editor: Editor, operation: Operation) -> None:
    if operation.attributes.pop("coordinate_transformation_mode", "half_pixel") != "output_half_pixel":
        raise NotConvertible("the older operator has no half-pixel offset")


def _shape_15(editor: Editor, operation: Operation) -> None:
    start, end = operation.attributes.pop("start", 0), operation.attributes.pop("end", None)
    if start or end is not None:
        editor.after(operation, "Slice", torch.tensor([start]), torch.tensor([2**62 if end is None else end]))


def _hard_swish_14(editor: Editor, operation: Operation) -> None:
    x = operation.inputs[0]
    editor.become(operation, "Mul", x, editor.before(operation, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _reshape_14(editor: Editor, operation: Operation) -> None:
    if 0 not in (editor.shapes.contents(operation.inputs[1]) or [0]):
        operation.attributes.pop("allowzero", None)


def _softmax_13(editor: Editor, operation: Operation) -> None:
    """The older operator works on all the axes from `axis` on, so that axis must come last."""
    axis = operation.attributes.setdefault("axis", -1)
    if axis != -1 and axis != (rank := _rank(editor, operation)) - 1:
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        moved = editor.before(operation, "Transpose", operation.inputs[0], perm=swap)
        editor.become(operation, operation.type, moved, axis=rank - 1)
        editor.after(operation, "Transpose", perm=swap)


def _resize_13(editor: Editor, operation: Operation) -> None:
    for index in (1, 2):
        if not operation.input(index):
            editor.graph.set_constant(operation, index, torch.empty(0))


def _quantize_13(editor: Editor, operation: Operation) -> None:
    if editor.shapes.shape(operation.inputs[1]) not in ((), (1,)):
        raise NotConvertible("scales for each channel need opset 13")
    operation.attributes.pop("axis", None)


def _dropout_12(editor: Editor, operation: Operation) -> None:
    if editor.take(operation, 2):
        raise NotConvertible("it is in training mode")
    editor.to_attribute(operation, "ratio", 1, scalar=True)
    operation.attributes.pop("seed", None)


def _clip_11(editor: Editor, operation: Operation) -> None:
    editor.to_attribute(operation, "max", 2, scalar=True)
    editor.to_attribute(operation, "min", 1, scalar=True)
    if operation.attributes.get("min", -math.inf) > operation.attributes.get("max", math.inf):
        operation.attributes["min"] = operation.attributes["max"]


def _gemm_11(editor: Editor, operation: Operation) -> None:
    if not operation.input(2):
        editor.graph.set_constant(operation, 2, _scalar(editor, operation, 0).reshape(1))


def _pad_11(editor: Editor, operation: Operation) -> None:
    editor.to_attribute(operation, "value", 2, scalar=True)
    editor.to_attribute(operation, "pads", 1)


def _resize_11(editor: Editor, operation: Operation) -> None:
    given, scales = operation.attributes, editor.graph.constant(operation, 2)
    mode, grows = given.get("mode", "nearest"), scales is not None and scales.numel() and bool((scales >= 1).all())
    same_pixels = mode == "linear" or (mode == "nearest" and given.get("nearest_mode") == "floor")
    if not (grows and same_pixels and given.get("coordinate_transformation_mode") == "asymmetric"):
        raise NotConvertible("the older operator samples other pixels")
    editor.become(operation, "Resize", operation.inputs[0], operation.inputs[2], mode=mode)


def _resize_10(editor: Editor, operation: Operation) -> None:
    if (scales := editor.graph.constant(operation, 1)) is None or (scales < 1).any():
        raise NotConvertible("Upsample cannot shrink")
    operation.type = "Upsample"


def _slice_10(editor: Editor, operation: Operation) -> None:
    if (steps := editor.take(operation, 4)) is not None and (steps != 1).any():
        raise NotConvertible("the older operator has no steps")
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        editor.to_attribute(operation, name, index)


ADAPTERS: dict[int, dict[str, Adapter]] = {
    28: {"Mod": _mod_28},
    21: {"GroupNormalization": _changed},
    20: {"DFT": _dft_20, "Gelu": _gelu_20, "GridSample": _grid_sample_20},
    19: {"Pad": _refuse(mode=("wrap",)), "Resize": _refuse(coordinate_transformation_mode=("half_pixel_symmetric",))},
    18: {
        **dict.fromkeys(REDUCTIONS, _reduction),
        **dict.fromkeys(("ScatterElements", "ScatterND"), _refuse(reduction=("max", "min"))),
        "Mish": _mish_18,
        "Split": _split_18,
    },
    17: {"LayerNormalization": _layer_normalization_17},
    16: {"RoiAlign": _roi_align_16},
    15: {"Shape": _shape_15},
    14: {"HardSwish": _hard_swish_14, "Reshape": _reshape_14},
    13: {
        **dict.fromkeys(SOFTMAXES, _softmax_13),
        **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), _reduction),
        **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize_13),
        "Resize": _resize_13,
        "Split": _to_attribute("split"),
    },
    12: {"Dropout": _dropout_12},
    11: {"Clip": _clip_11, "Gemm": _gemm_11, "Pad": _pad_11, "Resize": _resize_11},
    10: {"Resize": _resize_10, "Slice": _slice_10, "TopK": _to_attribute("k", scalar=True)},
    9: {"Scan": _changed, "Upsample": _to_attribute("scales")},
}
