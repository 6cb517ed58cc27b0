"""Writing a GGUF file, one tensor at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from qcore import Graph, InputError, QuantConfig, Quantizer
from qcore.accuracy import compare_layer
from qcore.graph import release
from qcore_transformers import origin
from qcore_transformers.llama.families import HEAD, TABLE, Architecture, role
from qcore_transformers.llama.formats import BlockFormat
from qcore_transformers.llama.halves import fits_float16
from qcore_transformers.llama.placement import USER, tensors_of
from qcore_transformers.llama.vocabulary import Vocabulary

#: Rounding scales to float16 leaves a tensor above this SQNR.
_SAME_DB = 30.0


@dataclass(frozen=True)
class _Entry:
    """A tensor of the file, whose content is computed only as it is written."""

    shape: torch.Size
    type: str
    content: Callable[[], Tensor]


def write_gguf(graph: Graph, config: QuantConfig, path: Path, mix: str) -> None:
    origin.refuse_corrections(config, USER)
    architecture, tensors = tensors_of(graph)
    if tensors[HEAD].equals(tensors[TABLE], graph, config):
        del tensors[HEAD]
    elif not architecture.has_own_head:
        raise InputError(f"llama.cpp's {architecture.name} takes the embedding for the head, but the two now differ")
    entries = {name: _Entry(tensor.shape, "F32", tensor.float) for name, tensor in architecture.rope_tensors().items()}
    for name, tensor in tensors.items():
        shape = architecture.arranged(name, tensor.value(graph).to("meta")).shape
        if quantizer := tensor.quantizer(config):
            content = partial(_blocks, architecture, name, graph, tensor, quantizer)
            entries[name] = _Entry(shape, quantizer.spec.format.name, content)
        else:
            is_wide = mix == "F32" or len(shape) == 1 or role(name) == "position_embd"
            is_wide = is_wide or not fits_float16(tensor.value(graph))
            type_name, dtype = ("F32", torch.float32) if is_wide else ("F16", torch.half)
            entries[name] = _Entry(shape, type_name, partial(_floats, architecture, name, tensor.value(graph), dtype))

    file = gguf.GGUFWriter(path, architecture.name)
    quantized = bool(config.quantizers())
    file.add_file_type(gguf.LlamaFileType["ALL_F32" if mix == "F32" else f"MOSTLY_{mix if quantized else 'F16'}"])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.describe(file)
    Vocabulary(origin.model_of(graph, USER)).describe(file)
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[entry.type]
        shape_in_bytes = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        file.add_tensor_info(name, shape_in_bytes, np.dtype(np.uint8), int(np.prod(shape_in_bytes)), kind)
    try:
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        for name, entry in entries.items():
            file.write_tensor_data(entry.content().contiguous().numpy())
            if name in tensors:
                release(tensors[name].value(graph))
    finally:
        file.close()


def first_wrong_tensor(graph: Graph, config: QuantConfig, path: Path) -> str | None:
    """The first tensor that gguf's own decoder reads otherwise than it was simulated."""
    architecture, tensors = tensors_of(graph)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, tensor in tensors.items():
        if name not in stored:  # a tied head
            continue
        weight, quantizer = graph.constants[tensor.operation.inputs[tensor.index]], tensor.quantizer(config)
        simulated = quantizer(weight) if quantizer else weight
        expected = _floats(architecture, name, simulated.t() if tensor.transposed else simulated, torch.float32)
        found = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
        if found.shape != expected.shape or compare_layer(expected, found).decibels < _SAME_DB:
            return name
        release(weight)
    return None


def _floats(architecture: Architecture, name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    arranged = architecture.arranged(name, value.detach().cpu())
    return ((arranged + architecture.offset(name)) * architecture.factor(name)).to(dtype)


def _blocks(
    architecture: Architecture, name: str, graph: Graph, tensor: origin.Parameter, quantizer: Quantizer
) -> Tensor:
    format, spec, factor = quantizer.spec.format, replace(quantizer.spec, axis=1), architecture.factor(name)
    assert isinstance(format, BlockFormat)
    codes, scale, offset = (architecture.arranged(name, part) for part in tensor.coded(graph, quantizer))
    scale, offset = format.storable(spec, scale * factor, offset * factor)
    spans = codes.numel() // format.span
    return torch.cat(format.pack(*(part.reshape(spans, -1).contiguous() for part in (codes, scale, offset))), 1)
