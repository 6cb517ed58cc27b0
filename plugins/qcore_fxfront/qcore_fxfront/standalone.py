"""A quantized model as a file that torch alone loads: TorchScript, or a program of torch.export.

The simulator reads sizes from tensors, which neither tracer can follow. So the quantization is written into the graph,
and the module that is generated from that graph is traced.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import qcore
from qcore import Executor, Graph, InputError, Operation, QuantConfig, Quantizer, QuantSpec, Result, WeightInput
from qcore.onnx import Shapes
from qcore_fxfront import failures
from qcore_fxfront.notes import flat_arguments, interface
from qcore_fxfront.source import generate


class FakeQuantize(nn.Module):
    """An activation's quantizer, without the means to train it."""

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        self.spec = quantizer.spec
        for name in ("scale", "zero_point"):
            tensor = None if self.spec.dynamic else getattr(quantizer, name)
            self.register_buffer(name, None if tensor is None else tensor.clone())

    def forward(self, x: Tensor) -> Tensor:
        if self.scale is None or self.zero_point is None:
            return Quantizer(self.spec, self.scale)(x)
        codes = self.spec.format.encode(self.spec, x, self.scale, self.zero_point)
        return self.spec.format.decode(self.spec, codes, self.scale, self.zero_point)


class _Inlining:
    """A copy of a graph with rounded weights and biases, and a Dropout in the place of each activation's quantizer."""

    def __init__(self, result: Result) -> None:
        self.graph = result.graph.copy()
        #: By the name of a Dropout: what takes its place.
        self.quantizers: dict[str, Quantizer] = {}
        config, executor = result.config, Executor(result.graph, registry=result.registry)
        for original in result.graph.operations:
            operation = self.graph[original.name]
            for index, name in enumerate(original.inputs):
                quantizer = config.input(original, index)
                if quantizer and quantizer is not config.source(result.graph, name):
                    self._round_input(operation, index, quantizer)
            # What is appended later comes earlier, so a correction lands before the output's quantizer.
            for index in range(len(original.outputs)):
                if quantizer := config.output(original, index):
                    self.quantizers[self._append(operation, index, "Dropout").name] = quantizer
            if layouts := executor.weights(original):
                self._finish_layer(operation, layouts[0], config)
        self.graph.prune()

    def _round_input(self, operation: Operation, index: int, quantizer: Quantizer) -> None:
        if (weight := self.graph.constant(operation, index)) is not None:
            self.graph.set_constant(operation, index, quantizer(weight))
            return
        dropout = self.graph.add("Dropout", [operation.inputs[index]], before=operation)
        self.graph.set_input(operation, index, dropout.outputs[0])
        self.quantizers[dropout.name] = quantizer

    def _append(self, operation: Operation, index: int, kind: str, *constants: Tensor) -> Operation:
        value = operation.outputs[index]
        before = self.graph.unique_name(value)
        self.graph.rewire(operation, outputs=[before if name == value else name for name in operation.outputs])
        return self.graph.add(kind, [before, *constants], [value], after=operation)

    def _finish_layer(self, operation: Operation, layout: WeightInput, config: QuantConfig) -> None:
        weight, correction = config.input(operation, layout.index), config.corrections.get(operation.name)
        if weight and weight.input_block:
            spec = QuantSpec(narrow=True, granularity="block", axis=-1, block=weight.input_block, dynamic=True)
            self._round_input(operation, 0, Quantizer(spec))
        if layout.bias is not None:
            bias = config.bias(operation, layout, self.graph.constant(operation, layout.bias))
            if bias is not None:
                self.graph.set_constant(operation, layout.bias, bias)
        elif correction is not None and layout.output_axis is not None:
            axis = layout.output_axis
            if axis >= 0:
                axis -= Shapes(self.graph).rank(operation.outputs[0]) or 0
            self._append(operation, 0, "Add", correction.reshape(-1, *[1] * (-1 - axis)))


def _plain_interface(graph: Graph) -> None:
    """Tensors go in one by one. They come out alone, in a dict or in a tuple, which need no class to be loaded."""
    notes = interface(graph)
    kind, content = result = notes.result
    if kind in ("dict", "record") and all(isinstance(key, str) and tree[0] == "tensor" for key, tree in content):
        result = ["dict", content]
    elif kind != "tensor":
        result = ["tuple", [[index, ["tensor", name]] for index, name in enumerate(graph.outputs)]]
    replace(notes, arguments=flat_arguments(graph), result=result).store(graph)


def _module(result: Result) -> nn.Module:
    inlined = _Inlining(result)
    _plain_interface(inlined.graph)
    source, module = generate(inlined.graph)
    for name, quantizer in inlined.quantizers.items():
        module.set_submodule(source.layers[name], FakeQuantize(quantizer))
    return module.eval().requires_grad_(False)


def _resized(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def _examples(graph: Graph, feed: Mapping[str, Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """One call to trace, and one with other values and another batch size to check the trace on."""
    traced, checked = [], []
    for name, kind in graph.inputs.items():
        tensor, shape = feed[name].detach().to("cpu", copy=True).contiguous(), kind.shape or ()
        # torch.export takes a size of 1 for fixed.
        tensor = _resized(tensor, {axis: max(tensor.shape[axis], 2) for axis in _open_axes(graph, name)})
        other = _resized(tensor, {axis: tensor.shape[axis] + 1 for axis, size in enumerate(shape) if size == "batch"})
        traced.append(tensor)
        checked.append(other * 0.9 if other.is_floating_point() else other)
    return tuple(traced), tuple(checked)


def _open_axes(graph: Graph, name: str) -> list[int]:
    return [axis for axis, size in enumerate(graph.inputs[name].shape or ()) if not isinstance(size, int)]


def _save(module: nn.Module, graph: Graph, example: tuple[Tensor, ...], path: Path) -> Callable[..., Any]:
    """Write the file, and return what torch loads from it."""
    loaded: Callable[..., Any]
    if path.suffix == ".pt2":
        shapes = tuple(dict.fromkeys(_open_axes(graph, name), torch.export.Dim.AUTO) or None for name in graph.inputs)
        torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes, strict=False), path)
        loaded = torch.export.load(path).module()
    else:
        torch.jit.save(torch.jit.trace(module, example, check_trace=False, strict=False), path)
        loaded = torch.jit.load(path)
    return loaded


def write(result: Result, path: Path, feed: Mapping[str, Tensor]) -> None:
    """The ending chooses the format. `feed` is one call's inputs."""
    if path.suffix not in (".pt", ".pt2"):
        raise InputError(f'"{path}" must end in .pt2, for torch.export, or in .pt, for TorchScript')
    if branch := next((operation for operation in result.graph.operations if operation.bodies), None):
        raise InputError(f'a trace would keep only one path through the {branch.kind} "{branch.name}"; export ONNX')
    example, other = _examples(result.graph, feed)
    with qcore.FilePlan().write(path, result.graph) as scratch, torch.no_grad(), failures.quiet():
        module = _module(result)
        try:
            loaded = _save(module, result.graph, example, scratch)
            torch.testing.assert_close(loaded(*other), module(*other), equal_nan=True)
        except OSError:
            raise
        except Exception as error:  # the tracers raise many kinds
            advice = f"Try the other of .pt2 and .pt, or export ONNX. ({failures.summary(error)})"
            raise InputError(f'torch cannot trace the module for "{path}". {advice}') from error
