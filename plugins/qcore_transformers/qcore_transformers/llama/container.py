"""GGUF files as keys and tensors.

gguf's own reader makes two arrays of each token, which takes a large vocabulary half a minute and a gigabyte, and its
writer needs each tensor whole.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from qcore import InputError

Keys = dict[str, GGUFValue]

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
#: Models are published in this type, so a converter's float file may hold it. Such tensors are kept as they are.
PUBLISHED = "MXFP4"
#: The weights that are in memory at once, while a tensor is read or written.
PIECE = 1 << 20
#: How `struct` spells each of GGUF's types of number. The gaps are strings and arrays.
_NUMBERS = "BbHhIif?  Qqd"
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Stored:
    """A tensor as a file holds it."""

    #: As torch orders it: the last axis is a row.
    shape: tuple[int, ...]
    type: str
    #: It gives the bytes, some whole rows at a time.
    pieces: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size

    def rows(self) -> Iterator[Tensor]:
        """The values, some rows at a time."""
        for piece in self.pieces():
            if self.type in FLOAT_TYPES:
                values = piece.view(FLOAT_TYPES[self.type])
            else:
                values = torch.from_numpy(gguf.dequantize(piece.numpy(), gguf.GGMLQuantizationType[self.type]))
            yield values.reshape(-1, self.shape[-1])

    def value(self) -> Tensor:
        return torch.cat(list(self.rows())).reshape(self.shape)


def rows_at_once(length: int) -> int:
    return max(1, PIECE // length)


def as_bytes(values: Tensor, type: str) -> Tensor:
    """Rows in one of the float types."""
    return values.to(FLOAT_TYPES[type]).contiguous().view(torch.uint8)


def key(keys: Keys, name: str, default: Any = None) -> Any:
    """A key's value. `{arch}` in its name stands for the architecture's."""
    name = name.format(arch=keys["general.architecture"].value)
    return keys[name].value if name in keys else default


def write_file(path: Path, keys: Keys, tensors: Mapping[str, Stored]) -> None:
    header = gguf.GGUFWriter(path, key(keys, "general.architecture"))
    header.kv_data[0].update(keys)
    header.data_alignment = key(keys, "general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    for name, tensor in tensors.items():
        header.add_tensor_info(
            name, tensor.shape, np.dtype(np.float32), tensor.nbytes, gguf.GGMLQuantizationType[tensor.type]
        )
    try:
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    finally:
        header.close()
    with path.open("ab") as file:
        for tensor in tensors.values():
            header.write_padding(file, file.tell())
            written = sum(file.write(piece.contiguous().numpy().data) for piece in tensor.pieces())
            assert written == tensor.nbytes
        header.write_padding(file, file.tell())


def shards_of(path: Path) -> list[Path]:
    """The file; or all the files, if it is one of a model that was split."""
    if not (found := _SHARD.search(path.name)):
        return [path]
    stem, count = path.name[: found.start()], int(found[1])
    return [path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def read_file(path: Path) -> tuple[Keys, dict[str, Stored]]:
    """The keys, and tensors that are read when they are asked for. The strings of an array stay bytes."""
    keys: Keys = {}
    tensors: dict[str, Stored] = {}
    for shard in shards_of(path):
        try:
            with shard.open("rb") as file:
                found_keys, found_tensors = _Header(file, shard).read()
        except OSError as error:
            raise InputError(f'"{shard}" cannot be read: {error.strerror}') from error
        except (ValueError, IndexError, struct.error) as error:
            raise InputError(f'"{shard}" is no whole GGUF file: {error}') from error
        keys |= {name: value for name, value in found_keys.items() if not name.startswith("split.")}
        tensors |= found_tensors
    if "general.architecture" not in keys:
        raise InputError(f'"{path}" names no architecture, so it is no model')
    return keys, tensors


def read_float_file(path: Path) -> tuple[Keys, dict[str, Stored]]:
    keys, tensors = read_file(path)
    for name, tensor in tensors.items():
        if tensor.type not in (*FLOAT_TYPES, PUBLISHED, "I8", "I16", "I32", "I64"):
            raise InputError(
                f'"{path}" is quantized already: it holds "{name}" in {tensor.type}; give a file in F16, BF16 or F32'
            )
    if "token_embd.weight" not in tensors:
        raise InputError(f'"{path}" has no embedding of tokens, so it is no language model, but perhaps a part of one')
    return keys, tensors


class _Header:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._size = file, path, path.stat().st_size

    def read(self) -> tuple[Keys, dict[str, Stored]]:
        if self._file.read(4) != b"GGUF":
            raise ValueError("it does not begin as one")
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, and not 2 or 3")
        keys = {self._string().decode(): self._value() for _ in range(key_count)}
        places = [self._place() for _ in range(tensor_count)]
        alignment = keys["general.alignment"].value if "general.alignment" in keys else gguf.GGUF_DEFAULT_ALIGNMENT
        start = gguf.GGUFWriter.ggml_pad(self._file.tell(), alignment)
        tensors = {}
        for name, shape, type, offset in places:
            row_bytes = gguf.quant_shape_to_byte_shape(shape, type)[-1]
            tensors[name] = Stored(shape, type.name, partial(_pieces, self._path, start + offset, shape, row_bytes))
            if start + offset + tensors[name].nbytes > self._size:
                raise ValueError(f'it ends before the tensor "{name}" does')
        return keys, tensors

    def _bytes(self, count: int) -> bytes:
        if count > self._size or len(content := self._file.read(count)) < count:
            raise ValueError("it ends in its header")
        return content

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _string(self) -> bytes:
        return self._bytes(int.from_bytes(self._bytes(8), "little"))

    def _value(self) -> GGUFValue:
        type = GGUFValueType(*self._numbers("I"))
        if type == GGUFValueType.STRING:
            return GGUFValue(self._string().decode(errors="replace"), type)
        if type != GGUFValueType.ARRAY:
            return GGUFValue(self._numbers(_NUMBERS[type])[0], type)
        number, count = self._numbers("IQ")
        if (item_type := GGUFValueType(number)) == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read")
        if item_type == GGUFValueType.STRING:
            return GGUFValue([self._string() for _ in range(count)], type, item_type)
        return GGUFValue(list(self._numbers(f"{count}{_NUMBERS[item_type]}")), type, item_type)

    def _place(self) -> tuple[str, tuple[int, ...], gguf.GGMLQuantizationType, int]:
        name, (axes,) = self._string().decode(), self._numbers("I")
        *lengths, type, offset = self._numbers(f"{axes}QIQ")
        return name, tuple(reversed(lengths)) or (1,), gguf.GGMLQuantizationType(type), offset


def _pieces(path: Path, start: int, shape: tuple[int, ...], row_bytes: int) -> Iterator[Tensor]:
    rows, step = math.prod(shape[:-1]), rows_at_once(shape[-1])
    for row in range(0, rows, step):
        content = np.fromfile(path, np.uint8, min(step, rows - row) * row_bytes, offset=start + row * row_bytes)
        yield torch.from_numpy(content).reshape(-1, row_bytes)
