"""Weights from the model's message, or mapped from the files beside it."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.damage import pointer_hint
from qcore.errors import InputError
from qcore.graph import paging, tensors


class WeightReader:
    """Reads tensors. External ones take no memory until they are used, and writing to one never reaches its file."""

    def __init__(self, model: Path | None) -> None:
        self.model = model
        self.files: list[Path] = []
        self._maps: dict[str, Tensor] = {}

    def read(self, proto: TensorProto) -> Tensor:
        if proto.data_location != TensorProto.EXTERNAL:
            return tensors.from_proto(proto)
        fields = {item.key: item.value for item in proto.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset") or 0)
        dtype, shape = tensors.TORCH_TYPES[proto.data_type], tuple(proto.dims)
        size = math.prod(shape) * dtype.itemsize
        if offset < 0 or int(fields.get("length") or size) not in (0, size):
            raise ValueError(f"its offset or length does not fit its shape {list(shape)}")
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        if location not in self._maps:
            self.files.append(self._locate(location, proto.name))
            self._maps[location] = paging.map_file(self.files[-1])
        content = self._maps[location]
        if offset + size > len(content):
            raise InputError(
                f'the weights file "{location}" is truncated: it has {len(content):,} bytes, '
                f'and "{proto.name}" ends at {offset + size:,}{pointer_hint(len(content))}'
            )
        raw = torch.from_numpy(content.numpy()[offset : offset + size])  # with a storage of its own size
        return (raw.clone() if offset % dtype.itemsize else raw).view(dtype).reshape(shape)  # kernels need alignment

    def _locate(self, location: str, weight: str) -> Path:
        if self.model is None:
            raise InputError(f'the weight "{weight}" is in the file "{location}", so give the model by its path')
        # A linked model has two folders. In a Hugging Face cache, model and weights are both links into the second.
        folders = (self.model.parent.resolve(), self.model.resolve().parent)
        for folder in folders:
            path = folder / location
            if Path(location).is_absolute() or not any(path.resolve().is_relative_to(home) for home in folders):
                raise InputError(f'the weight "{weight}" is in "{location}", which is outside the model\'s folder')
            if path.is_file():
                return path
        raise InputError(f'the weights file "{folders[0] / location}" is missing; it belongs beside the model')
