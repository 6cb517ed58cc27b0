"""Running one operation that has no torch kernel: in ONNX Runtime, or else in onnx's reference evaluator."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import onnx
import torch
from onnx import ModelProto
from torch import Tensor

from qcore.errors import InputError, first_line, is_out_of_memory
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation, ValueType
from qcore.graph.tensors import ONNX_TYPES, to_torch
from qcore.graph.writing import node_proto, to_onnx
from qcore.onnx.session import Session, as_arrays, has_runtime, import_runtime

log = logging.getLogger(__name__)


def _type_of(value: Any) -> ValueType:
    if isinstance(value, Tensor):
        return ValueType(value.dtype)
    item = value[0] if isinstance(value, list) and value else value
    if isinstance(item, Tensor):
        element = ONNX_TYPES[item.dtype]
    elif hasattr(item, "dtype"):
        element = (
            onnx.TensorProto.STRING if item.dtype.kind in "OU" else onnx.helper.np_dtype_to_tensor_dtype(item.dtype)
        )
    else:
        element = onnx.TensorProto.FLOAT
    proto = onnx.helper.make_tensor_type_proto(element, None)
    proto = onnx.helper.make_sequence_type_proto(proto) if isinstance(value, list) else proto
    return ValueType(opaque=proto.SerializeToString())


def extract(graph: Graph, operation: Operation, inputs: dict[str, ValueType]) -> ModelProto:
    """A model of one operation, which takes everything that it reads as `inputs`."""
    model = to_onnx(_empty_like(graph, inputs, filter(None, operation.outputs)))
    if operation.domain not in {item.domain for item in model.opset_import}:
        model.opset_import.add(domain=operation.domain, version=graph.opsets[operation.domain])
    model.graph.node.append(node_proto(graph, operation))
    return model


def _empty_like(graph: Graph, inputs: dict[str, ValueType], outputs: Iterable[str]) -> Graph:
    empty = Graph(inputs, {name: graph.declared.get(name, ValueType()) for name in outputs})
    empty.opsets, empty.envelope = graph.opsets, graph.envelope
    return empty


class Fallback:
    """One operation as a function from the values that it reads to its outputs. No gradient passes through it."""

    def __init__(self, graph: Graph, operation: Operation) -> None:
        self.graph, self.operation = graph, operation
        self._runners: dict[tuple[ValueType, ...], Callable[[dict[str, Any]], Any]] = {}

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        types = {name: _type_of(value) for name, value in values.items()}
        key = tuple(types.values())
        if key not in self._runners:
            self._runners[key] = self._open(extract(self.graph, self.operation, types))
        try:
            results = iter(self._runners[key](as_arrays(values)))
        except Exception as error:  # the runtime's exceptions share no base class
            raise (MemoryError if is_out_of_memory(error) else InputError)(first_line(error)) from error
        outputs = [to_torch(next(results)) if name else None for name in self.operation.outputs]
        devices = [value.device for value in values.values() if isinstance(value, Tensor) and not value.is_cpu]
        return [item.to(devices[0]) if devices and isinstance(item, Tensor) else item for item in outputs]

    @staticmethod
    def unknown(graph: Graph, operations: list[Operation]) -> list[Operation]:
        """One of each kind that neither ONNX, its runtime nor the model's own functions define."""
        unknown = [op for op in operations if not onnx.defs.has(op.type, graph.opsets[op.domain], op.domain)]
        known = {(function.domain, function.name) for function in onnx.ModelProto.FromString(graph.envelope).functions}
        if unknown and has_runtime():
            kernels = import_runtime().capi._pybind_state.get_all_opkernel_def()
            known.update(
                (kernel.domain, kernel.op_name) for kernel in kernels if kernel.provider == "CPUExecutionProvider"
            )
        missing = {op.kind: op for op in unknown if (op.domain, op.type) not in known}
        if graph.custom_ops:
            passthrough = {"x": ValueType(torch.float32)}
            _session(graph, to_onnx(Graph(passthrough, passthrough)))  # it names a library that cannot be loaded
            missing = {kind: op for kind, op in missing.items() if not _is_registered(graph, op)}
        return list(missing.values())

    def _open(self, model: onnx.ModelProto) -> Callable[[dict[str, Any]], Any]:
        refusal = "it is not installed"
        if has_runtime():
            try:
                return partial(_session(self.graph, model).native.run, None)
            except InputError as error:
                refusal = first_line(error.__cause__ or error)
        from onnx.reference import ReferenceEvaluator

        try:
            evaluator = ReferenceEvaluator(model)
        except (NotImplementedError, RuntimeError) as error:
            raise InputError(f"it has no kernel, nor does ONNX Runtime run it: {refusal}") from error
        log.warning("%s runs in onnx.reference, which is slow; ONNX Runtime cannot: %s", self.operation.kind, refusal)
        return partial(evaluator.run, None)


def _session(graph: Graph, model: onnx.ModelProto) -> Session:
    def without_arena(options: Any) -> None:
        options.enable_cpu_mem_arena = False  # there is a session for each node, and each would keep its peak

    return Session(model, custom_ops=graph.custom_ops, configure=without_arena)


def _is_registered(graph: Graph, operation: Operation) -> bool:
    """Whether a custom-op library has the operator. The runtime lists none of theirs, so ask it to load one."""
    guess = ValueType(torch.float32)
    try:
        _session(graph, extract(graph, operation, dict.fromkeys(operation.reads, guess)))
    except InputError as error:
        return "not a registered" not in str(error)  # any other complaint is about the guessed types
    return True
