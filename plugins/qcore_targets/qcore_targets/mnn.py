"""Alibaba's MNN. Its converter is given the float model, and the scales as a file of compression parameters."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

import qcore
from qcore.onnx import Shapes, write_onnx
from qcore.pipeline import WrittenFile
from qcore_targets.baking import bake
from qcore_targets.running import Feed, Worker, WorkerRunner, check_installed
from qcore_targets.table import built_in
from qcore_targets.target import ChipTarget, Requests, naming

#: What the converter adds to the name of a Gemm that it has turned into a convolution.
_FROM_GEMM = "__matmul_converted"
#: The opset from which a ReduceMean takes its axes as an input.
_AXES_AS_INPUT = 18
_WORKER = Worker("MNN", "with_mnn", sys.executable)
_FROM_ONNX = ["-f", "ONNX", "--modelFile", "float.onnx", "--MNNModel", "float.mnn", "--bizCode", "qcore"]
#: Codes from 0 to 127.
_UPPER_HALF = qcore.QuantSpec(bits=7, signed=False, symmetric=False, rounding="half_away")


@dataclass(frozen=True, kw_only=True)
class MnnTarget(ChipTarget):
    """Two of MNN 3.6's kernels are wrong on negative codes, so their grids have none.

    On x86 a MaxPool takes them for larger than the others, and an Add's Relu cuts at the code 0, not at the zero point.
    """

    def adjust(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        super().adjust(graph, config, requested)
        for operation in graph.walk():
            fused = config.fused(graph, operation)
            quantizer = config.output([operation, *fused][-1])
            if quantizer and (operation.kind == "MaxPool" or (operation.kind == "Add" and fused)):
                quantizer.spec = _UPPER_HALF

    def check(self, spec: qcore.QuantSpec, role: Literal["weights", "activations"]) -> None:
        if spec != _UPPER_HALF:
            super().check(spec, role)


@dataclass(frozen=True)
class Mnn:
    """Alibaba's MNN, for phones: an int8 .mnn file.

    It takes asymmetric int8, with weights per channel. 2-D Conv and Gemm are quantized, and a global average stays in
    float. MaxPool and Add with Relu get 7 bits, because their kernels are wrong on negative codes. qcore avoids the
    command `mnnconvert`, which reports each use to a server.
    """

    @property
    def target(self) -> ChipTarget:
        return MnnTarget.of(built_in("mnn"))

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        check_installed("MNN", "writing a .mnn file")  # this is asked before any work
        return []

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            folder = Path(scratch)
            write_onnx(_with_float_means(bake(graph, config, registry)), folder / "float.onnx")
            # In two steps: on its way from ONNX the converter parks large weights in a file, and then quantizes none.
            # It also renames tensors, so a copy without weights tells what each convolution's are called.
            commands = [
                _FROM_ONNX,
                _from_float("outline.mnn", "--benchmarkModel"),
                ["-f", "MNN", "--modelFile", "outline.mnn", "--JsonFile", "outline.json"],
            ]
            _convert(folder, commands, "outline.json")
            names = dict(_convolutions(json.loads((folder / "outline.json").read_bytes())))
            integer = [op for op in graph.walk() if op.kind in self.target.layers and config.input(op, 1)]
            found = [layer for layer in integer if layer.outputs[0] in names]
            layers = [_parameters(graph, config, layer, *names[layer.outputs[0]]) for layer in found]
            content = {"version": "0.0.0", "algo": [{"type": "QUANTIZE", "quantParams": {"layer": layers}}]}
            (folder / "scales.json").write_text(json.dumps(content), encoding="utf-8")
            _convert(folder, [_from_float("model.mnn", "--compressionParamsFile", "scales.json")], "model.mnn")
            (folder / "model.mnn").replace(path)
        lost = [layer.name for layer in integer if layer not in found]
        return [f"MNN's converter rewrote {naming(lost)}, which will run in float and not as simulated."] * bool(lost)

    def open(self, file: WrittenFile) -> qcore.Runner:
        return _InMnn(file)

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        write_onnx(file.graph, scratch / "float.onnx")
        _convert(scratch, [_FROM_ONNX], "float.mnn")
        return _InMnn(replace(file, path=scratch / "float.mnn"))


class _InMnn(WorkerRunner):
    def __init__(self, file: WrittenFile) -> None:
        check_installed("MNN", "running a .mnn file")
        graph = file.graph
        request = {"model": str(file.path.absolute()), "inputs": list(graph.inputs), "outputs": list(graph.outputs)}
        super().__init__(_WORKER, request, graph)

    def timer(self, feed: Feed) -> Callable[[], float]:
        """The script takes the time itself, as passing arrays to it takes longer than a small model."""

        def milliseconds() -> float:
            self.run(feed)
            return float((self.folder / "milliseconds").read_bytes())

        return milliseconds


def _with_float_means(graph: qcore.Graph) -> qcore.Graph:
    """MNN would pool on its input's coarse grid, and round down. It computes a ReduceMean in float."""
    shapes = Shapes(graph)
    for operation in graph.walk():
        if operation.kind == "GlobalAveragePool" and (rank := shapes.rank(operation.inputs[0])):
            axes = list(range(2, rank))
            if graph.opset < _AXES_AS_INPUT:
                graph.replace(operation, "ReduceMean", operation.inputs, axes=axes)
            else:
                graph.replace(operation, "ReduceMean", [*operation.inputs, torch.tensor(axes)])
    return graph


def _from_float(output: str, *options: str) -> list[str]:
    return ["-f", "MNN", "--modelFile", "float.mnn", "--MNNModel", output, "--optimizeLevel", "0", *options]


def _convert(folder: Path, commands: list[list[str]], result: str) -> None:
    check_installed("MNN", "writing a .mnn file")
    _WORKER.call({"commands": commands}, folder, result)


def _convolutions(outline: dict[str, Any]) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """By the output of the ONNX layer that it was: each convolution's name, and those of its input and output."""
    tensors = outline["tensorName"]
    for op in outline["oplists"]:
        if op["type"] in ("Convolution", "ConvolutionDepthwise"):
            ends = tensors[op["inputIndexes"][0]], tensors[op["outputIndexes"][0]]
            yield op["name"].removesuffix(_FROM_GEMM), (op["name"], *ends)


def _parameters(
    graph: qcore.Graph, config: qcore.QuantConfig, layer: qcore.Operation, name: str, source: str, result: str
) -> dict[str, Any]:
    """A LayerQuantizeParams message."""
    last = [layer, *config.fused(graph, layer)][-1]
    matrix = qcore.Layer.of(graph, layer)
    assert matrix is not None
    return {
        "opName": name,
        "input": [_grid(source, config.input(layer, 0))],
        "weight": [_grid(name, config.input(layer, 1), matrix.output_channels)],
        "output": [_grid(result, config.output(last))],
    }


def _grid(name: str, quantizer: qcore.Quantizer | None, channels: int | None = None) -> dict[str, Any]:
    """A weight has a scale for each of its `channels`, and an activation has a zero point."""
    if quantizer is None or quantizer.scale is None:
        raise qcore.InputError(f'MNN needs a scale for "{name}"; quantize the model with --backend mnn')
    spec, scales = quantizer.spec, quantizer.scale.expand(channels or 1).tolist()
    grid = {
        "name": name,
        "bits": 8,
        "scales": scales,
        "clampMin": int(spec.lowest),
        "clampMax": int(spec.highest),
    }
    return grid if channels else grid | {"zeroPoint": 0 if quantizer.zero_point is None else int(quantizer.zero_point)}
