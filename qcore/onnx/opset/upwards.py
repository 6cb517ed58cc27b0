"""Adapters to newer opsets, after ONNX's Changelog. Where that leaves a meaning open, ONNX Runtime's is kept."""

from __future__ import annotations

from functools import partial

import torch

from qcore.graph.operation import Operation
from qcore.onnx.opset.editing import REDUCTIONS, SOFTMAXES, Adapter, Editor, NotConvertible


def _to_inputs(*names: str) -> Adapter:
    """Integer attributes that became the inputs after the first."""

    def adapt(editor: Editor, operation: Operation) -> None:
        for index, name in enumerate(names, 1):
            editor.to_input(operation, name, index)

    return adapt


def _batchnorm_9(editor: Editor, operation: Operation) -> None:
    """With spatial=0 every position has statistics of its own, which is a plain multiply and add."""
    if operation.attributes.pop("spatial", 1) or editor.shapes.rank(operation.inputs[1]) == 1:
        return
    x, scale, shift, mean, variance = operation.inputs
    epsilon = torch.tensor(operation.attributes.get("epsilon", 1e-5), dtype=editor.dtype(operation))
    add = partial(editor.before, operation)
    factor = add("Div", scale, add("Sqrt", add("Add", variance, epsilon)))
    editor.become(operation, "Add", add("Mul", add("Sub", x, mean), factor), shift)


def _scan_9(editor: Editor, operation: Operation) -> None:
    raise NotConvertible("Scan lost its batch axis at opset 9; export the model again")


def _affine_10(editor: Editor, operation: Operation) -> None:
    """Affine and ImageScaler, experimental operators that were withdrawn."""
    given, dtype = operation.attributes, editor.dtype(operation)
    factor = torch.tensor(given.get("alpha", given.get("scale", 1.0)), dtype=dtype)
    shift = torch.tensor(given.get("beta", given.get("bias", 0.0)), dtype=dtype)
    scaled = editor.before(operation, "Mul", operation.inputs[0], factor)
    editor.become(operation, "Add", scaled, shift.reshape(-1, 1, 1) if shift.ndim else shift)


def _upsample_10(editor: Editor, operation: Operation) -> None:
    operation.type = "Resize"
    if operation.attributes.get("mode") == "bilinear":
        operation.attributes["mode"] = "linear"


def _top_k_10(editor: Editor, operation: Operation) -> None:
    editor.graph.set_constant(operation, 1, torch.tensor([operation.attributes.pop("k")]))


def _dropout_10(editor: Editor, operation: Operation) -> None:
    if any(editor.graph.consumers(mask) or editor.graph.is_output(mask) for mask in operation.outputs[1:]):
        raise NotConvertible("its mask is used, and has no defined value outside training")


def _clip_11(editor: Editor, operation: Operation) -> None:
    editor.to_input(operation, "min", 1, editor.dtype(operation))
    editor.to_input(operation, "max", 2, editor.dtype(operation))


def _pad_11(editor: Editor, operation: Operation) -> None:
    editor.to_input(operation, "pads", 1)
    if operation.attributes.get("value") == 0:
        del operation.attributes["value"]
    editor.to_input(operation, "value", 2, editor.dtype(operation))


def _resize_11(editor: Editor, operation: Operation) -> None:
    """The old Resize has no half-pixel offset, and its nearest pixel is the lower when growing, else the upper."""
    (x, scales), factors = operation.inputs, editor.graph.constant(operation, 1)
    attributes = operation.attributes | {"coordinate_transformation_mode": "asymmetric"}
    add, region = partial(editor.before, operation), torch.empty(0)
    if attributes.get("mode", "nearest") == "nearest":
        attributes["nearest_mode"] = "floor"
        source = editor.shapes.graph.producer(operation.outputs[0])
        if factors is not None and (factors < 1).any():
            if (factors > 1).any():
                x = add("Resize", x, region, factors.clamp(min=1), **attributes)
                scales = editor.graph.add_constant(scales, factors.clamp(max=1))
            attributes["nearest_mode"] = "ceil"
        elif factors is None and source and source.type == "Resize":  # an Upsample can only grow
            x = add("Resize", x, region, add("Max", scales, torch.ones(1)), **attributes)
            scales, attributes["nearest_mode"] = add("Min", scales, torch.ones(1)), "ceil"
    editor.become(operation, "Resize", x, region, scales, **attributes)


def _scatter_11(editor: Editor, operation: Operation) -> None:
    operation.type = "ScatterElements"


def _dropout_12(editor: Editor, operation: Operation) -> None:
    editor.to_input(operation, "ratio", 1, torch.float32)


def _softmax_13(editor: Editor, operation: Operation) -> None:
    """Before opset 13 it works on all the axes from `axis` on, as if they were one."""
    x, axis = operation.inputs[0], operation.attributes.get("axis", 1)
    shape = editor.shapes.shape(x)
    operation.attributes["axis"] = axis
    if axis == -1 or (shape and all(size == 1 for size in shape[axis:][1:])):
        return
    editor.become(operation, operation.type, editor.before(operation, "Flatten", x, axis=axis), axis=-1)
    editor.after(operation, "Reshape", editor.before(operation, "Shape", x))


def _resize_13(editor: Editor, operation: Operation) -> None:
    """Empty inputs became omitted ones. The mode tf_half_pixel_for_nn left the list, though runtimes still take it."""
    for index in (1, 2):
        if (tensor := editor.graph.constant(operation, index)) is not None and not tensor.numel():
            editor.take(operation, index)


def _batchnorm_14(editor: Editor, operation: Operation) -> None:
    if any(operation.outputs[1:]):
        raise NotConvertible("it is in training mode; export the model for inference")
    editor.graph.rewire(operation, outputs=operation.outputs[:1])


def _roi_align_16(editor: Editor, operation: Operation) -> None:
    operation.attributes["coordinate_transformation_mode"] = "output_half_pixel"


def _split_18(editor: Editor, operation: Operation) -> None:
    if not operation.input(1):
        editor.graph.rewire(operation, operation.inputs[:1])
        operation.attributes["num_outputs"] = len(operation.outputs)


def _dft_20(editor: Editor, operation: Operation) -> None:
    operation.attributes.setdefault("axis", 1)  # the default changed too
    editor.to_input(operation, "axis", 2)


def _grid_sample_20(editor: Editor, operation: Operation) -> None:
    operation.attributes["mode"] = operation.attributes.get("mode", "bilinear").removeprefix("bi")


def _group_normalization_21(editor: Editor, operation: Operation) -> None:
    """The scale and bias were given for each group, and now are for each channel."""
    x, groups = operation.inputs[0], operation.attributes["num_groups"]
    channels = (editor.shapes.shape(x) or ("", ""))[1]
    add = partial(editor.before, operation)
    for index in (1, 2):
        if isinstance(channels, int) and (tensor := editor.graph.constant(operation, index)) is not None:
            editor.graph.set_constant(operation, index, tensor.repeat_interleave(channels // len(tensor)))
            continue
        width = add("Shape", x, start=1, end=2)
        column = add("Reshape", operation.inputs[index], torch.tensor([-1, 1]))
        spread = add("Expand", column, add("Div", width, torch.tensor(groups)))
        editor.graph.set_input(operation, index, add("Reshape", spread, torch.tensor([-1])))


ADAPTERS: dict[int, dict[str, Adapter]] = {
    9: {
        "BatchNormalization": _batchnorm_9,
        "Scan": _scan_9,
        "Upsample": lambda editor, operation: editor.to_input(operation, "scales", 1, torch.float32),
    },
    10: {
        "Affine": _affine_10,
        "Dropout": _dropout_10,
        "ImageScaler": _affine_10,
        "Slice": _to_inputs("starts", "ends", "axes"),
        "TopK": _top_k_10,
        "Upsample": _upsample_10,
    },
    11: {"Clip": _clip_11, "Pad": _pad_11, "Resize": _resize_11, "Scatter": _scatter_11},
    12: {"Dropout": _dropout_12},
    13: {
        **dict.fromkeys(SOFTMAXES, _softmax_13),
        **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), _to_inputs("axes")),
        "Resize": _resize_13,
        "Split": _to_inputs("split"),
    },
    14: {"BatchNormalization": _batchnorm_14},
    16: {"RoiAlign": _roi_align_16},
    18: {**dict.fromkeys(REDUCTIONS, _to_inputs("axes")), "Split": _split_18},
    20: {"DFT": _dft_20, "GridSample": _grid_sample_20},
    21: {"GroupNormalization": _group_normalization_21},
}
