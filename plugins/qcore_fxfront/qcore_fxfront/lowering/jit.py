"""Running torch's older ONNX exporter, which records one real call, for modules that torch.export cannot capture.

It takes sizes that depend on the data, as a detector's boxes and a packed sequence have. But it would also record a
branch on a tensor's values as the example took it, so those are refused here.
"""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qcore import Graph
from qcore_fxfront import failures, trees
from qcore_fxfront.lowering.exporter import OPSET, Origin, as_graph
from qcore_fxfront.lowering.sequences import CELLS

#: The functions by which a tensor's values reach Python, and those that tell only its size.
_READING = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist", "numpy"}
_MEASURING = {"size", "numel", "__len__", "_shape_as_tensor"}


class Watcher(TorchFunctionMode):
    """Refuses to let Python read what was computed from the values of these inputs. torch's own checks may."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._computed = WeakIdKeyDictionary(dict.fromkeys(inputs))
        #: The data and the batch sizes of each packed sequence that a recurrent layer gave and no other has read.
        self._packed: list[tuple[Tensor, Tensor]] = []
        self._padded: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in (*CELLS, "_pad_packed_sequence"):
            self._packed = [pair for pair in self._packed if pair[0] is not args[0]]
        if name in CELLS and args[0].ndim == 2:
            self._packed.append((result[0], args[1]))
        if name == "_pad_packed_sequence":
            self._padded.append(result[0])
        is_size = name in _MEASURING or func == Tensor.shape.__get__  # type: ignore[attr-defined]
        if is_size or not any(tensor in self._computed for tensor in trees.tensors([args, kwargs])):
            return result
        if name in _READING and failures.is_users(_caller()):
            raise RuntimeError(f"{name} makes the trace data-dependent")
        self._computed.update(dict.fromkeys(trees.tensors(args[0] if name == "__setitem__" else result)))
        return result

    def sequences(self) -> list[Tensor]:
        """The packed sequences, padded. The exporter fails unless they are outputs, or lead to one."""
        padded = [torch._pad_packed_sequence(data, sizes, False, 0, len(sizes))[0] for data, sizes in self._packed]
        return self._padded + padded


def _caller() -> str:
    """The file that called the torch function which is being watched."""
    files = (frame.filename for frame in inspect.stack(0))
    return next(file for file in files if not file.endswith((__file__, "_tensor.py", "overrides.py")))


def export(module: nn.Module, example: Sequence[Tensor], interface: Graph) -> tuple[Graph, dict[str, Origin]]:
    """A graph with the inputs of `interface` and then the module's weights, and the origin of each operation."""
    inputs, file = {f"input {index}": kind for index, kind in enumerate(interface.inputs.values())}, io.BytesIO()
    open_axes = {
        name: {axis: size for axis, size in enumerate(kind.shape or ()) if isinstance(size, str)}
        for name, kind in inputs.items()
    }
    with failures.quiet(), _without_native_output():
        torch.onnx.export(
            module,
            tuple(tensor.clone() for tensor in example),
            file,  # type: ignore[arg-type]
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            opset_version=OPSET,
            input_names=list(inputs),
            dynamic_axes=open_axes,
        )
    model = ir.from_proto(onnx.ModelProto.FromString(file.getvalue()))
    while len(model.graph.outputs) > len(interface.outputs):  # see Watcher.sequences
        model.graph.outputs.pop()
    graph, origins = as_graph(model, _origin)
    graph.inputs = inputs | graph.inputs  # it leaves out those that nothing reads
    return graph, origins


@contextmanager
def _without_native_output() -> Iterator[None]:
    """The exporter's C++ writes warnings, and on failure the whole graph, to the descriptors themselves."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with Path(os.devnull).open("wb") as sink:
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
            yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _origin(node: ir.Node) -> Origin:
    """A node is named "/layer1/layer1.0/conv1/Conv": a numbered layer repeats its parent's name."""
    paths, parts = list[str](), list[str]()
    for scope in (node.name or "").split("/")[1:-1]:
        words = scope.split(".")
        overlap = next(count for count in range(len(words) - 1, -1, -1) if not count or parts[-count:] == words[:count])
        parts += words[overlap:]
        paths.append(".".join(parts))
    return Origin(tuple(paths))
