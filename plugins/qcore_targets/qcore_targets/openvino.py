"""OpenVINO's CPU plugin."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import qcore
from qcore.onnx import FixedSizes, float_file
from qcore.pipeline import Findings, WrittenFile
from qcore_targets.backend import QdqBackend
from qcore_targets.limits import grouping
from qcore_targets.running import (
    Feed,
    StandIn,
    as_arrays,
    as_tensor,
    failures_of,
    how_to_install,
    is_installed,
    require,
)
from qcore_targets.target import ChipTarget, Requests, naming

_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")
#: By default the plugin rounds the input of a weight-only product to int8, in groups of this many.
_DYNAMIC_GROUP = 32
#: No file can set the precision.
_BFLOAT16 = "On a CPU with bfloat16, OpenVINO computes float parts in that, unless INFERENCE_PRECISION_HINT is f32."


@dataclass(frozen=True, kw_only=True)
class OpenVinoTarget(ChipTarget):
    """Without VNNI, x86 adds the products of two neighbouring input channels in 16 bits, and saturates."""

    assume_vnni: bool = False

    def weight_spec(self, graph: qcore.Graph, operation: qcore.Operation, spec: qcore.QuantSpec) -> qcore.QuantSpec:
        spec = super().weight_spec(graph, operation, spec)
        return replace(spec, pair_bound=self._saturates(graph, operation) and not _is_padded(graph, operation))

    def adjust(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        super().adjust(graph, config, requested)
        for layer in graph.walk():
            is_product = layer.kind in ("Gemm", "MatMul") and config.mode(graph, layer) == "weight-only"
            if is_product and (weight := config.input(layer, 1)):
                weight.input_block = _DYNAMIC_GROUP
                if weight.spec.bits == 4 and weight.spec.units(graph.constants[layer.inputs[1]]).shape[-1] % 2:
                    weight.spec = replace(weight.spec, bits=8)
                    config.reasons[layer.name] = "with AVX2, openvino misreads an odd number of 4-bit weights per scale"

    def constrain(self, graph: qcore.Graph, config: qcore.QuantConfig) -> None:
        """An odd number of channels is filled up with zeros, so the pairs are not those of `pair_bound`."""
        super().constrain(graph, config)
        for layer in graph.walk():
            quantizer = config.input(layer, 1)
            if quantizer and config.input(layer) and self._saturates(graph, layer) and _is_padded(graph, layer):
                weight, groups = graph.constants[layer.inputs[1]], layer.attributes.get("group", 1)
                if layer.kind == "ConvTranspose":
                    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
                pairs = torch.cat([weight[:, :-1:2] + weight[:, 1::2], weight[:, -1:]], 1)
                least = pairs.abs().flatten(1).amax(1) / quantizer.spec.highest
                quantizer.widen(least)

    def _saturates(self, graph: qcore.Graph, operation: qcore.Operation) -> bool:
        return not self.assume_vnni and operation.kind in self.layers and grouping(graph, operation) != "depthwise"


def _is_padded(graph: qcore.Graph, layer: qcore.Operation) -> bool:
    """Whether a convolution's groups have an odd number of input channels."""
    shape = graph.constants[layer.inputs[1]].shape
    if layer.kind == "ConvTranspose":
        return bool(shape[0] // layer.attributes.get("group", 1) % 2)
    return layer.kind == "Conv" and bool(shape[1] % 2)


@dataclass(frozen=True)
class OpenVino(QdqBackend):
    """OpenVINO on a CPU: Q/DQ ONNX, or IR where the output ends in .xml.

    Activations are asymmetric uint8, and weights int8 per channel; weights alone may have 8 or 4 bits. `-o m.xml` also
    writes `m.bin`. Products of two activations, as in attention, stay float.

    Blocks get an even length, and an odd number of 4-bit weights under one scale gets 8 bits, as OpenVINO's kernels
    compute the others wrongly. OpenVINO computes float parts in bfloat16 where the CPU has it. qcore turns its usage
    reports off.
    """

    #: Use the full range of weight codes, which only CPUs with VNNI sum without saturating.
    assume_vnni: bool = False

    table = "openvino"

    @property
    def target(self) -> ChipTarget:
        return replace(OpenVinoTarget.of(self.chip), assume_vnni=self.assume_vnni)

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        return [path.with_suffix(".bin")] if _is_ir(path) else super().side_files(graph, path)

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        if not _is_ir(path):
            return [*super().write(graph, config, path, registry), _BFLOAT16]
        openvino = require("openvino", "writing IR")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            notes = super().write(graph, config, source := Path(folder, "model.onnx"), registry)
            with failures_of("OpenVINO", path):
                openvino.save_model(openvino.Core().read_model(source), path, compress_to_fp16=False)
        return [*notes, _BFLOAT16]

    def check(self, file: WrittenFile) -> Findings:
        """OpenVINO has read an IR once already, so there is no rule left to break."""
        return Findings() if _is_ir(file.path) else super().check(file)

    def open(self, file: WrittenFile) -> qcore.Runner:
        if _is_ir(file.path) or is_installed("openvino"):
            return _Compiled(file)
        return StandIn(file, self.chip.name, missing=how_to_install("openvino", "running the file"))

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        return _Compiled(float_file(file, scratch))


def _is_ir(path: Path) -> bool:
    return path.suffix.casefold() == ".xml"


class _Compiled(qcore.Runner):
    runtime = "openvino"

    def __init__(self, file: WrittenFile) -> None:
        self._path, core = file.path, require("openvino", "running the file").Core()
        with failures_of("OpenVINO", self._path):
            self._model = core.compile_model(
                core.read_model(self._path), "CPU", {"INFERENCE_NUM_THREADS": file.threads}
            )
        self._outputs = {name: port for port in self._model.outputs for name in port.get_names()}
        shapes = {name: _sizes(port) for port in self._model.inputs for name in port.get_names()}
        self._sizes = FixedSizes(file.graph, shapes)

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._sizes.fit(samples)

    def run(self, feed: Feed) -> dict[str, Any]:
        return self._sizes.run(self._run_batch, feed)

    def _run_batch(self, feed: Feed) -> dict[str, Any]:
        with failures_of("OpenVINO", self._path):
            results = self._model(as_arrays(feed), share_outputs=True)
        return {name: as_tensor(results[port]) for name, port in self._outputs.items()}

    def inspect(self, feed: Feed) -> Findings:
        kernels = _kernel_precisions(self._model)
        floats = [name for name, precision in kernels.items() if precision not in ("u8", "i8")]
        note = f"OpenVINO runs {len(kernels) - len(floats)} of {len(kernels)} layers on int8 kernels"
        return Findings(notes=[f"{note}, but not {naming(floats)}." if floats else f"{note}."])


def _sizes(port: Any) -> list[int | None] | None:
    shape = port.get_partial_shape()
    return [size.get_length() if size.is_static else None for size in shape] if shape.rank.is_static else None


def _kernel_precisions(compiled: Any) -> dict[str, str]:
    """The type that each layer of a compiled model computes in."""
    precisions = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        if facts["layerType"].astype(str) in _LAYERS:
            precisions[node.get_friendly_name()] = facts["runtimePrecision"].astype(str)
    return precisions
