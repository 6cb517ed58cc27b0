"""From a module and a call to a graph, through torch.export or by tracing."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from qcore import Graph, InputError, ValueType
from qcore_fxfront import failures, trees
from qcore_fxfront.capture.axes import Axis, may_vary
from qcore_fxfront.capture.calls import Call
from qcore_fxfront.capture.stand_ins import StandIns
from qcore_fxfront.lowering import lower, lower_by_tracing
from qcore_fxfront.lowering.interface import declare_types
from qcore_fxfront.lowering.jit import Watcher
from qcore_fxfront.lowering.naming import WRAPPED
from qcore_fxfront.notes import Notes


def private_copy(module: nn.Module) -> nn.Module:
    """A copy on the CPU, in eval mode."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("_orig_mod" if hasattr(module, "_orig_mod") else "module")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise InputError("TorchScript cannot be captured; give the nn.Module that it was scripted or traced from")
    # Copying these here spares a GPU's memory, and deepcopy refuses a tensor that was computed from a parameter.
    memo: dict[int, Any] = {}
    for path, layer in module.named_modules():
        for name, tensor in (vars(layer) | layer._parameters | layer._buffers).items():
            if not isinstance(tensor, Tensor) or id(tensor) in memo or nn.parameter.is_lazy(tensor):
                continue
            if tensor.is_meta:
                raise InputError(f'"{f"{path}.{name}".lstrip(".")}" is on the meta device; load the weights first')
            twin = tensor.detach().to("cpu", copy=True)
            memo[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
    try:
        twin_module = copy.deepcopy(module, memo)
    except Exception as error:  # any attribute may refuse
        raise InputError(
            f"{type(module).__name__} is captured from a copy, but copy.deepcopy fails with "
            f"{failures.summary(error)}; keep what cannot be copied outside the module"
        ) from error
    twin_module.eval()
    return twin_module


class _Flat(nn.Module):
    """Tensors in and tensors out, so that torch.export need not know the user's containers."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.training = False
        self.add_module(WRAPPED, module)
        # Behind a method, torch.export does not take the example's tensors for constants.
        self.call = call.with_tensors

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return trees.tensors(self.call(tensors).into(self.get_submodule(WRAPPED)))


class _ForExport(_Flat):
    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with StandIns():
            return super().forward(*tensors)


class _ForTracing(_Flat):
    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with Watcher(tensors) as watcher:
            results: list[Tensor] = super().forward(*tensors)
        return [*results, *watcher.sequences()]


def name_interface(graph: Graph, call: Call, result: Any) -> tuple[list[str], list[str]]:
    """Note the trees in the graph, and return the names of the tensors that go in and come out."""
    inputs: list[str] = []
    outputs: list[str] = []

    def name(names: list[str], path: trees.Path) -> str:
        named = path and isinstance(path[0], str)
        names.append(graph.unique_name(".".join(map(str, path if named else ("output", *path)))))
        return names[-1]

    arguments = trees.describe(call.arguments, lambda path: name(inputs, path))[1]
    tree = trees.describe(result, lambda path: name(outputs, path))
    Notes(arguments, call.positional, tree).store(graph)
    return inputs, outputs


def by_export(module: nn.Module, call: Call, axes: Collection[Axis], batch: Axis) -> Graph:
    """`axes` stay open unless the module needs them fixed."""
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for index, axis in axes if index == position} or None
        for position in range(len(call.tensors))
    )
    graph = Graph(name=type(module).__name__)
    inputs, outputs = name_interface(graph, call, call.run(module))
    try:
        with failures.quiet():
            program = torch.export.export(
                _ForExport(module, call), tuple(call.tensors), dynamic_shapes=(shapes,), strict=False
            )
    except Exception as error:  # it runs the user's code
        raise failures.not_captured(graph.name, error) from error
    lower(program, graph, inputs, outputs, batch)
    return graph


def by_tracing(module: nn.Module, call: Call, axes: Collection[Axis], batch: Axis) -> Graph:
    """The same, from a record of one real call."""
    graph, result = Graph(name=type(module).__name__), call.run(module)
    inputs, outputs = name_interface(graph, call, result)
    shapes: list[list[int | str]] = [list(tensor.shape) for tensor in call.tensors]
    batch_size = shapes[batch[0]][batch[1]] if batch in axes else None
    for index, axis in may_vary(module, call, axes):
        shapes[index][axis] = "batch" if shapes[index][axis] == batch_size else f"{index}.{axis}"
    taken = [ValueType(tensor.dtype, tuple(shape)) for tensor, shape in zip(call.tensors, shapes, strict=True)]
    given = [ValueType(tensor.dtype, (None,) * tensor.ndim) for tensor in trees.tensors(result)]
    declare_types(graph, dict(zip(inputs, taken, strict=True)), dict(zip(outputs, given, strict=True)), batch)
    try:
        lower_by_tracing(_ForTracing(module, call), call.tensors, graph)
    except Exception as error:  # it runs the user's code
        raise failures.not_captured(graph.name, error) from error
    return graph


def run_traced(call: Call, module: nn.Module) -> Any:
    """What the module computes while it is traced. torchvision's detectors then take a path that is meant for ONNX."""
    example = tuple(tensor.clone() for tensor in call.tensors)
    with failures.quiet(), torch.no_grad():
        traced = torch.jit.trace(_Flat(module, call), example, check_trace=False, strict=False)
        return traced(*(tensor.clone() for tensor in call.tensors))
