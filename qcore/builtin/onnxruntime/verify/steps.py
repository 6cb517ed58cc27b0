"""Layer by layer: the optimized runtime against exact arithmetic on the same inputs.

Rounding differences grow from layer to layer, so outputs alone cannot tell them from a wrong kernel. Here the runtime
shows the codes of every activation, and each is computed again from the runtime's own codes upstream.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor

from qcore.accuracy.layerwise import compare_layer
from qcore.builtin.onnxruntime.verify.kernels import INTEGER, weight_index
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.tensors import Nibbles
from qcore.quant.quantizer import round_in_blocks

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_CLAMPS = ("Relu", "Clip", "Min", "Max")
#: The input that holds the zero point of an integer operator's activation, where that may be signed.
_DATA_ZERO_POINT = {"QLinearConv": 2, "QLinearMatMul": 2, "QGemm": 2, "MatMulInteger": 2, "MatMulIntegerToFloat": 4}


@dataclass(frozen=True)
class Gap:
    """The largest difference in one value, in steps of its grid. A float output's step is 1/127 of its peak."""

    #: The layers that this value is the first to show: usually one, but the three before an attention share theirs.
    layers: tuple[str, ...]
    value: str
    steps: float


def compare_layers(model: QuantizedFile | str | os.PathLike[str], feed: Mapping[str, Any]) -> list[Gap]:
    """The gap at each quantized activation and float output of the top level, in running order.

    The feed is the float model's. A right kernel is within one step, since a value on a rounding tie goes either way.
    """
    file = model if isinstance(model, QuantizedFile) else QuantizedFile(model)
    feed, executor = file.interface.encode(feed), Executor(_unsaturated(file), registry=file.executor.registry)
    shown = {op.name: op for op in file.graph.operations if _gives_codes(file, op) or _rounds_inside(op) or op.bodies}
    found = _run_exposed(file, feed, [name for operation in shown.values() for name in operation.outputs if name])
    gaps: list[Gap] = []
    claimed: set[str] = set()

    def watch(operation: Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation.name not in shown:
            return
        exact, outputs[:] = list(outputs), [found.get(name) for name in operation.outputs]
        if operation.bodies:  # the runtime cannot show values inside, so carry on from its results
            return
        expected, given = exact[0], outputs[0]
        if operation.type == "DynamicQuantizeLinear":  # the zero point can be on a tie too
            expected, given = expected.int() - exact[2].int(), given.int() - outputs[2].int()
        layers = _layers_behind(file, operation.outputs[0], shown, claimed)
        steps = compare_layer(expected, given, step=1).steps
        if steps and _rounds_inside(operation):
            rounded = round_in_blocks(inputs[0], operation.attributes["block_size"])
            allowed = exact[0], executor.apply(operation, [rounded, *inputs[1:]])[0]
            steps = min(_float_steps(outputs[0], result) for result in allowed)
        gaps.append(Gap(layers or (_source(file, shown[operation.name]),), operation.outputs[0], steps))

    with torch.no_grad():
        outputs = executor.run(feed, watch=watch)
    for name, exact in outputs.items():
        is_float = isinstance(exact, Tensor) and exact.is_floating_point() and exact.shape == found[name].shape
        if is_float and exact.any() and (layers := _layers_behind(file, name, shown, claimed)):
            gaps.append(Gap(layers, name, _float_steps(found[name], exact)))
    return gaps


def _float_steps(found: Tensor, exact: Tensor) -> float:
    peak = exact.double().nan_to_num(0, 0, 0).abs().max()
    return compare_layer(exact, found, step=peak / 127).steps


def _rounds_inside(operation: Operation) -> bool:
    """Whether the file lets a kernel round its input to int8. It shows no codes, so its output is compared."""
    return operation.type == "MatMulNBits" and operation.attributes.get("accuracy_level") == 4


def _gives_codes(file: QuantizedFile, operation: Operation) -> bool:
    if file.static.issuperset(operation.outputs):
        return False
    if operation.type == "QuantizeLinear":
        zero_point = file.constant(operation.input(2))
        if isinstance(zero_point, Nibbles) or (zero_point is not None and zero_point.is_floating_point()):
            raise InputError("ONNX Runtime cannot show activations in FP8 or in four bits")
    requantizes = operation.type.startswith("QLinear") or (operation.type == "QGemm" and bool(operation.input(7)))
    return operation.type in _QUANTIZERS or requantizes


def _run_exposed(file: QuantizedFile, feed: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    exposed = onnx.ModelProto()
    exposed.CopyFrom(file.proto)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in file.graph.outputs)
    # Else a MatMulNBits that the optimizer makes of another tool's DQ rounds activations, and hides any other fault.
    settings = {"session.qdq_matmulnbits_accuracy_level": "1"}
    return file.open(exposed, settings).run(feed)


def _unsaturated(file: QuantizedFile) -> Graph:
    """The executor hands integer operators to the runtime, which is exact on every CPU for unsigned weights."""
    graph = file.graph.copy()
    for operation in graph.walk():
        data_zero = file.constant(operation.input(_DATA_ZERO_POINT.get(operation.type, len(operation.inputs))))
        if data_zero is not None and data_zero.dtype == torch.int8:
            continue  # there is no kernel for signed activations with unsigned weights
        for weight, zero in INTEGER.get(operation.type, {}).items():
            codes = file.constant(operation.input(weight))
            zero_point = file.constant(operation.input(zero)) if operation.input(zero) else torch.zeros(())
            if codes is not None and zero_point is not None and codes.dtype == torch.int8:
                graph.set_constant(operation, weight, (codes.short() + 128).to(torch.uint8))
                graph.set_constant(operation, zero, (zero_point.short() + 128).to(torch.uint8))
    return graph


def _layers_behind(
    file: QuantizedFile, value: str, shown: Mapping[str, Operation], claimed: set[str]
) -> tuple[str, ...]:
    """The layers between a value and the codes that it is computed from, except those that an earlier value showed."""
    layers, pending = [], [value]
    while pending:
        name = pending.pop()
        operation = file.graph.producer(name)
        if operation is None or operation.name in claimed or (operation.name in shown and name != value):
            continue
        claimed.add(operation.name)
        if weight_index(file, operation) is not None:
            layers.append(operation.name)
        pending += operation.reads
    return tuple(reversed(layers))


def _source(file: QuantizedFile, operation: Operation) -> str:
    """The operation whose result a quantizer rounds."""
    while operation.type in (*_QUANTIZERS, *_CLAMPS) and (producer := file.graph.producer(operation.inputs[0])):
        operation = producer
    return operation.name
