"""Writing a description's file with the model's matrices, some rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import gguf
import torch
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from qcore import InputError, QuantConfig, Quantizer
from qcore.accuracy import compare_layer
from qcore_transformers import origin
from qcore_transformers.llama import mixes
from qcore_transformers.llama.container import FLOAT_TYPES, Stored, as_bytes, read_file, write_file
from qcore_transformers.llama.description import Description, Matrix
from qcore_transformers.llama.placement import spec_of
from qcore_transformers.llama.source import USER, Source
from qcore_transformers.llama.types import TYPES

#: Rounding scales to float16 leaves a tensor above this SQNR.
_SAME_DB = 30.0
#: Where a tensor's columns move, its superblocks are others, whose scales are rounded again.
_SAME_DB_IF_MOVED = 15.0


def write_gguf(source: Source, config: QuantConfig, description: Description, path: Path, mix_name: str) -> list[str]:
    """It returns notes on the types."""
    origin.refuse_corrections(config, USER)
    if not config.quantizers() and mix_name not in mixes.FLOATS:
        mix_name = "F16"
    mix = mixes.Mix(mix_name, description)
    unknown = untuned(source, description)
    tensors = {}
    for name, tensor in description.tensors.items():
        if name in unknown and (type := mixes.fitting(mix.type_of(name), tensor.shape[-1])):
            rows = partial(tensor.values, source.value) if isinstance(tensor, Matrix) else tensor.rows
            tensors[name] = _rounded(tensor.shape, type, rows)
        else:
            tensors[name] = _of_model(source, config, name, tensor, mix) if isinstance(tensor, Matrix) else tensor
    types = {name: tensor.type for name, tensor in tensors.items()}
    shown = mix.name_for(types)
    file_type = gguf.LlamaFileType["ALL_F32" if shown == "F32" else f"MOSTLY_{shown}"]
    keys = description.keys | {
        "general.file_type": GGUFValue(file_type, GGUFValueType.UINT32),
        "general.quantization_version": GGUFValue(gguf.GGML_QUANT_VERSION, GGUFValueType.UINT32),
    }
    write_file(path, keys, tensors)
    return mix.notes_on(types)


def untuned(source: Source, description: Description) -> list[str]:
    """The matrices that are no layer of the model, such as those for drafting. They still get the mix's type."""

    def is_unknown(tensor: Matrix | Stored) -> bool:
        if isinstance(tensor, Matrix):
            return not any(map(source.is_layer, tensor.parameters))
        return tensor.type in FLOAT_TYPES

    tensors = description.tensors.items()
    return [name for name, tensor in tensors if mixes.is_quantized(name, tensor.shape) and is_unknown(tensor)]


def _of_model(source: Source, config: QuantConfig, name: str, matrix: Matrix, mix: mixes.Mix) -> Stored:
    quantizers = [source.parameters[parameter].quantizer(config) for parameter in matrix.parameters]
    types = {quantizer and quantizer.spec.format.name for quantizer in quantizers}
    if len(types) > 1:
        raise InputError(f'"{name}" holds {" and ".join(matrix.parameters)}, which must therefore have one type')
    type, values = types.pop(), partial(matrix.values, source.value)
    if type is None:
        if mix.name in ("F32", "BF16"):
            return _rounded(matrix.shape, mix.name, values)
        return _rounded(matrix.shape, "F16" if all(map(source.fits_float16, matrix.parameters)) else "F32", values)
    if type not in TYPES:
        raise InputError(f'{USER} cannot store "{name}" in {type}; quantize the model with this backend')
    if not matrix.keeps_blocks(TYPES[type].defaults["block"]):
        return _rounded(matrix.shape, type, values)
    return Stored(matrix.shape, type, partial(_blocks, source, config, matrix, type))


def _rounded(shape: tuple[int, ...], type: str, rows: Callable[[], Iterable[Tensor]]) -> Stored:
    """Each weight to the nearest value of the type."""

    def pieces() -> Iterator[Tensor]:
        for values in rows():
            if type in FLOAT_TYPES:
                yield as_bytes(values, type)
                continue
            spec, values = spec_of(type, axis=1), values.float()
            low, high = spec.extremes(values)
            scale, offset = spec.format.fit(spec, low.clamp(max=0), high.clamp(min=0))
            yield _packed(type, Quantizer(spec, scale, offset).encode(values), scale, offset)

    return Stored(shape, type, pieces)


def _blocks(source: Source, config: QuantConfig, matrix: Matrix, type: str) -> Iterator[Tensor]:
    for (codes, scale, offset), factors in matrix.pieces(partial(source.coded, config)):
        yield _packed(type, codes, *TYPES[type].storable(spec_of(type, axis=1), scale * factors, offset * factors))


def _packed(type: str, codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    spans = codes.numel() // TYPES[type].span
    return torch.cat(TYPES[type].pack(*(part.reshape(spans, -1).contiguous() for part in (codes, scale, offset))), 1)


def first_wrong_tensor(source: Source, config: QuantConfig, description: Description, path: Path) -> str | None:
    """The first matrix that gguf's own decoder reads otherwise than it was simulated."""

    def simulated(name: str) -> Tensor:
        if (quantizer := source.parameters[name].quantizer(config)) is None:
            return source.value(name)
        codes, scale, offset = source.coded(config, name)
        for axis, (length, blocks) in enumerate(zip(codes.shape, scale.shape, strict=True)):
            scale, offset = (part.repeat_interleave(length // blocks, axis) for part in (scale, offset))
        return quantizer.spec.format.decode(quantizer.spec, codes.float(), scale, offset)

    _, stored = read_file(path)
    for name, matrix in description.tensors.items():
        if not isinstance(matrix, Matrix):
            continue
        if name not in stored or stored[name].shape != matrix.shape:
            return name
        least = _SAME_DB if matrix.columns is None else _SAME_DB_IF_MOVED
        for expected, found in zip(matrix.values(simulated), stored[name].rows(), strict=True):
            if compare_layer(expected.float(), found.float()).decibels < least:
                return name
    return None
