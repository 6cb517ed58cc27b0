"""Qualcomm's NPU: Q/DQ for ONNX Runtime's QNN provider, and encodings for the QNN and SNPE converters."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

import qcore
from qcore.onnx import QdqReader, Session, with_fixed_shapes, write_onnx
from qcore.pipeline import Findings, WrittenFile
from qcore_targets.backend import QdqBackend, with_float_model
from qcore_targets.baking import activation_grids, bake
from qcore_targets.running import Feed, failures_of, is_installed, require, sizes_of
from qcore_targets.writer import ChipWriter

#: What a graph keeps on the CPU without any harm.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


class QnnWriter(ChipWriter):
    def lower(self) -> qcore.Graph:
        """An input that a float operation reads too is quantized from a copy.

        By default the provider quantizes a graph's inputs on the CPU, and 2.7 then fails if the NPU also needs one in
        float. The copy is a LeakyRelu with a slope of 1: after an Identity, a Reshape or a Max it still fails.
        """
        graph = super().lower()
        for name in graph.inputs:
            readers = [reader for reader in graph.consumers(name) if reader.type not in ("Shape", "Size")]
            encoders = [reader for reader in readers if reader.type == "QuantizeLinear"]
            if 0 < len(encoders) < len(readers):
                for encoder in encoders:
                    graph.set_input(encoder, 0, graph.add("LeakyRelu", [name], before=encoder, alpha=1.0).outputs[0])
        return graph


@dataclass(frozen=True)
class Qnn(QdqBackend):
    """Qualcomm's NPU, with 8-bit activations, or 16-bit ones where the recipe asks.

    The recipes `int8` and `w8a16` give asymmetric uint8 or uint16, and int8 weights per channel. Embedding tables,
    LayerNorm, Gelu, masks, arithmetic on sizes and a Concat that makes an output stay float.

    Beside the Q/DQ file it writes `m.encodings`, in AIMET's format 0.6.1. aimet-onnx 2.42 loads them with
    `strict=False`, as they cover more values than its own. They have been through no QNN or SNPE converter.
    """

    #: Also write the encodings, and the float model that they are for.
    encodings: bool = True

    writer = QnnWriter
    table = "qnn"

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        return super().side_files(graph, path) + (with_float_model(graph, path, ".encodings") if self.encodings else [])

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        notes = super().write(graph, config, path, registry)
        if not self.encodings or not config.quantizers():
            return notes
        baked = with_fixed_shapes(bake(graph, config, registry), only_chosen=True)
        activations, parameters = activation_grids(graph, config), dict[str, qcore.Quantizer]()
        for port, quantizer in config.items():
            if port.value(graph) in graph.constants:
                is_weight = graph[port.operation].kind in self.chip.operators.layers
                (parameters if is_weight else activations)[port.value(baked)] = quantizer
        content = {
            "version": "0.6.1",
            "activation_encodings": {name: _encodings(quantizer) for name, quantizer in activations.items()},
            "param_encodings": {name: _encodings(quantizer) for name, quantizer in parameters.items()},
        }
        table, model, *_ = with_float_model(graph, path, ".encodings")
        table.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n", encoding="utf-8")
        write_onnx(baked, model)
        return [*notes, f"For the QNN and SNPE converters, use {model.name} with {table.name}."]

    def open(self, file: WrittenFile) -> qcore.Runner:
        return _Htp(file) if is_installed("onnxruntime_qnn") else super().open(file)


class _Htp(qcore.Runner):
    """It opens the file anew whenever the shapes change."""

    runtime = "QNN's HTP backend"

    def __init__(self, file: WrittenFile) -> None:
        self._path, self._sizes = file.path, sizes_of(QdqReader(file.path).graph, file)
        self._sessions: dict[tuple[Any, ...], Session] = {}

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._sizes.fit(samples)

    def run(self, feed: Feed) -> dict[str, Any]:
        with failures_of("QNN", self._path):
            return self._sizes.run(self._run_sample, feed)

    def _run_sample(self, feed: Feed) -> dict[str, Any]:
        shapes = {name: tuple(value.shape) for name, value in feed.items()}
        if (key := tuple(shapes.items())) not in self._sessions:
            self._sessions.clear()
            self._sessions[key] = _open_on_htp(self._path, shapes)
        return self._sessions[key].run(feed)

    def inspect(self, feed: Feed) -> Findings:
        with failures_of("QNN", self._path):
            return Findings(notes=[_assignment(session) for session in self._sessions.values()])


def _encodings(quantizer: qcore.Quantizer) -> list[dict[str, Any]]:
    """AIMET's format 0.6.1, in which every grid is unsigned and a value is (code + offset) × scale."""
    spec, scales = quantizer.spec, quantizer.scale
    assert scales is not None
    zero_points = torch.zeros_like(scales) if quantizer.zero_point is None else quantizer.zero_point
    offsets = -zero_points - (1 << (spec.bits - 1)) * spec.signed
    return [
        {
            "bitwidth": spec.bits,
            "dtype": "int",
            "is_symmetric": str(spec.symmetric),
            "min": offset * scale,
            "max": (offset + (1 << spec.bits) - 1) * scale,
            "offset": int(offset),
            "scale": scale,
        }
        for scale, offset in zip(scales.flatten().tolist(), offsets.flatten().tolist(), strict=True)
    ]


def _open_on_htp(path: Path, shapes: dict[str, tuple[int, ...]]) -> Session:
    """The NPU takes only static shapes. Without one, as on x86, the backend emulates it."""
    runtime, provider = (require(module, "running on QNN") for module in ("onnxruntime", "onnxruntime_qnn"))
    if not any(device.ep_name == provider.EP_NAME for device in runtime.get_ep_devices()):
        with suppress(RuntimeError):  # it is registered already, but found no device
            runtime.register_execution_provider_library(provider.EP_NAME, provider.get_library_path())
    devices = [device for device in runtime.get_ep_devices() if device.ep_name == provider.EP_NAME]
    model = onnx.load(path, format="protobuf")
    for given in (given for given in model.graph.input if given.name in shapes):
        for dimension, size in zip(given.type.tensor_type.shape.dim, shapes[given.name], strict=False):
            dimension.dim_value = size
    return Session(
        model,
        settings={"session.record_ep_graph_assignment_info": "1"},
        providers=(),
        configure=lambda options: options.add_provider_for_devices(
            devices[:1], {"backend_path": provider.get_qnn_htp_path()}
        ),
    )


def _assignment(session: Session) -> str:
    on_npu, on_cpu = Counter[str](), Counter[str]()
    for part in session.native.get_provider_graph_assignment_info():
        kinds = (node.op_type for node in part.get_nodes() if node.op_type not in _CONVERSIONS)
        (on_cpu if part.ep_name == "CPUExecutionProvider" else on_npu).update(kinds)
    left = ", ".join(f"{count} {kind}" for kind, count in on_cpu.most_common()) or "none"
    return f"QNN took {on_npu.total()} operators for the HTP, and left {left} to the CPU."
