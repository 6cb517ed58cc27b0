"""What ships with the core. Each folder registers its own entries as any plugin does, and imports nothing heavy."""

from qcore.builtin import (
    accuracy,
    calibrate,
    commands,
    labels,
    lift,
    onnx,
    onnxruntime,
    operators,
    place,
    readers,
    recipes,
    simplify,
)

PLUGINS = (onnx, operators, readers, simplify, place, calibrate, lift, accuracy, labels, onnxruntime, recipes, commands)
