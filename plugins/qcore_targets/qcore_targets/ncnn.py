"""ncnn: a float model and its calibration table, and the int8 model where the output ends in .param."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import qcore
from qcore.files import read_text
from qcore.onnx import FixedSizes, OnnxRunner, QdqReader, onnx_side_files, with_fixed_shapes, write_onnx
from qcore.pipeline import Findings, WrittenFile
from qcore_targets import limits, ncnn_model
from qcore_targets.baking import bake
from qcore_targets.checker import sentences
from qcore_targets.inspection.partitions import describe_file
from qcore_targets.ncnn_table import Multipliers, read_table, table_name, write_table
from qcore_targets.running import Feed, check_installed, failures_of
from qcore_targets.table import built_in
from qcore_targets.target import ChipTarget, naming

_PNNX_TYPES = {torch.float32: "f32", torch.int32: "i32", torch.int64: "i64"}


@dataclass(frozen=True, kw_only=True)
class NcnnTarget(ChipTarget):
    def weight_spec(self, graph: qcore.Graph, operation: qcore.Operation, spec: qcore.QuantSpec) -> qcore.QuantSpec:
        """A grouped convolution has a scale for each group, not for each channel."""
        return replace(spec, granularity="tensor") if limits.grouping(graph, operation) == "grouped" else spec


@dataclass(frozen=True)
class Ncnn:
    """Tencent's ncnn, for phones and small boards.

    It takes symmetric int8, per channel. Only 2-D Conv and Gemm are quantized, and floats pass between them.

    `-o m.param` writes an int8 model. `ncnn2int8` can fuse its conversions from `m.float.param`, `m.float.bin` and
    `m.table`, but that has not been tried. `-o m.onnx` writes the float model with a table, which is only simulated,
    and no longer fits once ncnn's converter has renamed the layers.
    """

    #: The inputs' shapes for pnnx, such as [1,3,224,224], in place of those from --input-shape or the samples.
    shapes: str | None = None

    companions = ("*.table", "*.float.param", "*.float.bin")

    @property
    def target(self) -> ChipTarget:
        target = NcnnTarget.of(built_in("ncnn"))
        return target if self.shapes else replace(target, passes=("fix-shapes", *target.passes))

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        if _is_param(path):
            for module in ("pnnx", "ncnn"):
                check_installed(module, "writing a .param file")  # this is asked before any work
            return [path.with_suffix(ending) for ending in (".table", ".bin", ".float.param", ".float.bin")]
        return [path.with_suffix(".table"), *onnx_side_files(graph, path)]

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        baked = with_fixed_shapes(bake(graph, config, registry), only_chosen=True)
        table = path.with_suffix(".table")
        # pnnx turns a MatMul into a Gemm's kind of layer, which must not be taken for another of its size.
        layers = [qcore.Layer.of(baked, op) for op in baked.walk() if op.kind in (*self.target.layers, "MatMul")]
        weights = [_weight(layer, config) for layer in layers if layer and layer.layout.index == 1]
        wanted = {weight.name: weight.multipliers for weight in weights if weight.multipliers}
        if not _is_param(path):
            names = _rename(baked, wanted)
            write_onnx(baked, path)
            write_table(table, {names[name]: multipliers for name, multipliers in wanted.items()})
            return [f"{path.name} is float. Its int8 scales are in {table.name}, under the names of its nodes."]
        source = _float_param(path)
        ncnn_model.convert(baked, self.shapes or _shapes(baked), source)
        stored = ncnn_model.store_as_int8(source, weights, path)
        write_table(table, {name: weight.multipliers for name, weight in stored.items() if weight.multipliers})
        notes = [f"{path.name} is int8. For ncnn2int8, use {source.name} with {table.name}."]
        kept = {weight.name for weight in stored.values()}
        if lost := [name for name in wanted if name not in kept]:
            notes.append(f"pnnx rewrote {naming(lost)}, which will run in float and not as simulated.")
        return notes

    def check(self, file: WrittenFile) -> Findings:
        if _is_param(file.path):
            layers = ncnn_model.parse_param(read_text(file.path, "model"), file.path)
            able = [layer for layer in layers if layer.type in ncnn_model.LAYERS]
            note = f"ncnn runs {sum(layer.is_int8 for layer in able)} of {len(able)} layers on int8 kernels."
            return Findings(notes=[note])
        graph = QdqReader(file.path).graph
        if quantizing := _decoders(graph):
            return Findings(sentences((name, "ncnn takes a float model, not Q/DQ") for name in quantizing))
        config, faults = self._read_table(graph, file.path)
        return Findings(sentences(faults)) + describe_file(graph, config, self.target)

    def open(self, file: WrittenFile) -> qcore.Runner:
        if _is_param(file.path):
            return _InNcnn(file, self._sizes(file.graph))
        graph = QdqReader(file.path).graph
        if _decoders(graph):  # it breaks a rule, and has no table
            return OnnxRunner(file)
        return _Simulated(qcore.Executor(graph, self._read_table(graph, file.path)[0], registry=file.registry))

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        return self.open(replace(file, path=_float_param(file.path)))

    def _sizes(self, graph: qcore.Graph) -> FixedSizes:
        """pnnx builds the sizes that it is given into some layers."""
        if not self.shapes:
            return FixedSizes(graph, graph.annotations.fixed_shapes)
        shapes = [list(map(int, re.findall(r"\d+", shape))) for shape in re.findall(r"\[(.*?)\]", self.shapes)]
        return FixedSizes(graph, dict(zip(graph.inputs, shapes, strict=False)))

    def _read_table(self, graph: qcore.Graph, model: Path) -> tuple[qcore.QuantConfig, list[tuple[str, str]]]:
        """The quantizers that the table beside a model stands for, and its faults by layer."""
        config = qcore.QuantConfig()
        layers, faults = read_table(model.with_suffix(".table"))
        for name, multipliers in layers.items():
            if rule := self._apply(graph, config, name, multipliers):
                faults.append((name, rule))
        return config, faults

    def _apply(self, graph: qcore.Graph, config: qcore.QuantConfig, name: str, given: Multipliers) -> str | None:
        """Give a layer the quantizers that a table has for it, or say why ncnn could not."""
        target = self.target
        if name not in graph or graph[name].kind not in target.layers:
            return "the table must name a Conv or a Gemm of the model"
        if reason := target.obstacle(graph, graph[name]):
            return reason
        if (layer := qcore.Layer.of(graph, graph[name])) is None:
            return "its weight must be a float constant"
        count = _scale_count(layer)
        if len(given.weights) != count:
            return "a weight needs one number for each output channel, or for each group if it has groups"
        scales = 1 / torch.tensor(given.weights).repeat_interleave(layer.output_channels // count)
        spec = replace(target.weights, axis=layer.channel_axis)
        config.set_input(name, 0, qcore.Quantizer(target.activations, 1 / torch.tensor(given.input)))
        config.set_input(name, 1, qcore.Quantizer(spec, scales))
        return None


def _is_param(path: Path) -> bool:
    return path.suffix.casefold() == ".param"


def _float_param(path: Path) -> Path:
    return path.with_name(f"{path.stem}.float.param")


def _decoders(graph: qcore.Graph) -> list[str]:
    return [operation.name for operation in graph.walk() if operation.type == "DequantizeLinear"]


def _channels_first(layer: qcore.Layer, weight: torch.Tensor) -> torch.Tensor:
    return weight.movedim(layer.channel_axis, 0).cpu()


def _scale_count(layer: qcore.Layer) -> int:
    return layer.groups if layer.groups > 1 else layer.output_channels


def _weight(layer: qcore.Layer, config: qcore.QuantConfig) -> ncnn_model.Weight:
    values, data, quantizer = layer.weight, config.input(layer.name, 0), config.input(layer.name, 1)
    if not (data and quantizer) or data.scale is None or quantizer.scale is None:
        return ncnn_model.Weight(layer.name, _channels_first(layer, values))
    count = _scale_count(layer)
    if quantizer.scale.numel() not in (1, count):
        raise qcore.InputError(f'ncnn takes one scale for each group of "{layer.name}", not one for each channel')
    multipliers = Multipliers((1 / quantizer.scale).expand(count).tolist(), float(1 / data.scale))
    codes = _channels_first(layer, quantizer.encode(values))
    return ncnn_model.Weight(layer.name, _channels_first(layer, values), codes, multipliers)


def _rename(graph: qcore.Graph, layers: Mapping[str, object]) -> dict[str, str]:
    """Give the layers names that a table can hold. The graph is fit only for writing afterwards."""
    taken, names = {operation.name for operation in graph.walk()}, {}
    for name, operation in [(name, graph[name]) for name in layers]:
        if table_name(name) != name:
            candidates = (f"{table_name(name)}.{index}" for index in range(len(taken) + 1))
            operation.name = next(candidate for candidate in candidates if candidate not in taken)
            taken.add(operation.name)
        names[name] = operation.name
    return names


def _shapes(graph: qcore.Graph) -> str:
    shapes = []
    for name, kind in with_fixed_shapes(graph).inputs.items():
        if kind.dtype not in _PNNX_TYPES or not kind.shape:
            raise qcore.InputError(f'pnnx takes no input like "{name}", which is {kind}')
        shapes.append(f"[{','.join(map(str, kind.shape))}]{_PNNX_TYPES[kind.dtype]}")
    return ",".join(shapes)


@dataclass
class _Simulated(qcore.Runner):
    executor: qcore.Executor
    runtime: str = "qcore's simulator"
    is_stand_in: bool = True
    missing: str = 'ncnn runs only a .param file: write that, after "pip install ncnn pnnx"'

    @torch.no_grad()
    def run(self, feed: Feed) -> dict[str, Any]:
        return self.executor.run(feed)

    def inspect(self, feed: Feed) -> Findings:
        note = "The table was checked and simulated. To run ncnn itself, write and verify a .param file."
        return Findings(notes=[note])


class _InNcnn(qcore.Runner):
    """ncnn has no batch axis, so each sample runs alone, and the float model tells the shapes of the outputs."""

    runtime = "ncnn"

    def __init__(self, file: WrittenFile, sizes: FixedSizes) -> None:
        self._file, self._sizes, self._net = file, sizes, ncnn_model.Net(file.path, file.threads)
        self._executor = qcore.Executor(file.graph, registry=file.registry)
        self._shapes: dict[object, dict[str, torch.Size]] = {}

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._sizes.fit(samples)

    def run(self, feed: Feed) -> dict[str, Any]:
        inputs = [torch.as_tensor(feed[name]).cpu() for name in self._file.graph.inputs]
        if (key := tuple(value.shape for value in inputs)) not in self._shapes:
            with torch.no_grad():
                self._shapes[key] = {name: value.shape for name, value in self._executor.run(feed).items()}
        shapes = self._shapes[key]
        with failures_of("ncnn", self._file.path):
            columns = zip(*(self._net.run(sample, len(shapes)) for sample in zip(*inputs, strict=True)), strict=True)
            pairs = zip(shapes.items(), columns, strict=True)
            return {name: torch.stack(column).reshape(shape) for (name, shape), column in pairs}
