"""A checkpoint as safetensors files, written one shard at a time."""

from __future__ import annotations

import errno
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from qcore import Graph
from qcore.errors import first_line
from qcore_transformers import attachments, origin

#: A file's tensors are all in memory while it is written.
_SHARD_BYTES = 500 << 20
_WEIGHTS, _INDEX, _SHARD = "model.safetensors", "model.safetensors.index.json", "model-{:05}.safetensors"


def folder_files(graph: Graph, folder: Path, user: str) -> list[Path]:
    """What a model's folder may get, with as many shards as the weights would fill in float32."""
    values = [parameter.value(graph) for parameter in origin.parameters(graph, user).values()]
    size = sum(value.nbytes for value in values) + sum(map(len, graph.attachments.values()))
    shards = map(_SHARD.format, range(1, size // _SHARD_BYTES + 2))
    return [folder / name for name in (_WEIGHTS, _INDEX, *shards, *origin.files(graph), *attachments.READ_BY_LOADERS)]


def narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in the checkpoint's own type, unless a pass has left values that it cannot hold."""
    fits = tensor.dtype == torch.float32 and tensor.to(dtype).float().equal(tensor)
    return tensor.to(dtype if fits else tensor.dtype, copy=True, memory_format=torch.contiguous_format)


def save(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    homes: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = folder / _SHARD.format(number)
        file.touch()
        mode = file.stat().st_mode  # the library makes its file readable only by its owner
        try:
            safetensors.torch.save_file(shard, file, {"format": "pt"})
        except safetensors.SafetensorError as error:  # its name for a full disk too
            raise OSError(errno.EIO, first_line(error), str(file)) from error
        file.chmod(mode)
        homes |= dict.fromkeys(shard, file.name)
        total += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        file.rename(folder / _WEIGHTS)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if sum(item.nbytes for item in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard
