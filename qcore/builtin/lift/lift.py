"""The pass that reads a quantized model as a float graph with notes on its grids."""

from __future__ import annotations

from dataclasses import dataclass

import onnx
import torch

from qcore.builtin.lift.decoding import Decoder
from qcore.builtin.lift.grids import MOVING
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation, ValueType
from qcore.onnx.refusals import has_coded_weights
from qcore.pipeline.job import Job
from qcore.quant.rules import remember_origins

_CODES = (torch.uint8, torch.int8, torch.uint16, torch.int16)


@dataclass(frozen=True)
class Lift:
    """Decode the weights of a Q/DQ model, take its Q/DQ nodes out, and note their scales for `keep-scales`.

    It does nothing to a float model. For a quantized one, the default recipe becomes `as-quantized`, and outputs are
    judged against the model as it was given.

    - Weights may be stored as codes, as floats behind a QuantizeLinear, or as codes behind Cast and Mul.
    - Where a range that starts at 0 stands in for a Relu or ReLU6, that operator is put back.
    - Inputs and outputs that hold codes become floats.
    """

    def run(self, job: Job) -> None:
        source = job.graph
        if not has_coded_weights(source):
            return
        for name in [*_decode_inputs(source), *_decode_outputs(source)]:
            job.notes.append(f'"{name}" holds codes in the source, and is read as the floats that they stand for.')
        decoder = Decoder(source, job.registry)
        job.original, job.graph = decoder.reader.graph, decoder.decode()
        job.graph.annotations.recipe = "as-quantized"
        _drop_own_properties(job.graph)
        remember_origins(job.graph)


def _mirror(graph: Graph, node: Operation, type: str, value: str, result: str, before: Operation | None) -> None:
    """Add the QuantizeLinear for a DequantizeLinear, or the reverse."""
    graph.add(type, [value, *node.inputs[1:]], [result], domain=node.domain, before=before)


def _decoder_of(graph: Graph, codes: str) -> Operation | None:
    """A converter from channels-last puts a Transpose before it."""
    readers = [reader for reader in graph.consumers(codes) if reader.inputs[0] == codes]
    if decoder := next((reader for reader in readers if reader.type == "DequantizeLinear"), None):
        return decoder
    return next(filter(None, (_decoder_of(graph, r.outputs[0]) for r in readers if r.kind in MOVING)), None)


def _decode_inputs(graph: Graph) -> list[str]:
    changed = []
    for name, kind in graph.inputs.items():
        if kind.dtype in _CODES and (decoder := _decoder_of(graph, name)):
            graph.replace_uses(name, codes := graph.unique_name(f"{name}_codes"))
            first = next(operation for operation in graph.operations if codes in operation.reads)
            _mirror(graph, decoder, "QuantizeLinear", name, codes, first)
            graph.inputs[name] = ValueType(torch.float32, kind.shape)
            changed.append(name)
    return changed


def _decode_outputs(graph: Graph) -> list[str]:
    changed = []
    for name, kind in graph.outputs.items():
        encoder = last = graph.producer(name)
        while encoder and encoder.type not in ("QuantizeLinear", "DequantizeLinear"):
            encoder = graph.producer(encoder.input(0))
        if kind.dtype in _CODES and last and encoder and encoder.type == "QuantizeLinear":
            graph.replace_uses(name, codes := graph.unique_name(f"{name}_codes"))
            graph.rewire(last, outputs=(codes if value == name else value for value in last.outputs))
            _mirror(graph, encoder, "DequantizeLinear", codes, name, None)
            graph.outputs[name] = ValueType(torch.float32, kind.shape)
            changed.append(name)
    return changed


def _drop_own_properties(graph: Graph) -> None:
    """What qcore wrote about the source, such as the scales of its inputs, is not true of the next file."""
    model = onnx.ModelProto.FromString(graph.envelope)
    kept = {item.key: item.value for item in model.metadata_props if not item.key.startswith("qcore.")}
    onnx.helper.set_model_props(model, kept)
    graph.envelope = model.SerializeToString()
