"""ncnn's own files: converting to them with pnnx, storing layers as int8 as ncnn2int8 does, and running them."""

from __future__ import annotations

import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import qcore
from qcore.files import read_text
from qcore.onnx import write_onnx
from qcore_targets.ncnn_table import Multipliers
from qcore_targets.running import require

_MAGIC = "7767517"
#: What precedes a weight in the .bin.
_FLOAT_TAG, _INT8_TAG = bytes(4), struct.pack("<I", 0x000D4B38)
#: For each layer that can be int8: the keys of its has-a-bias flag and its weight's size, and its int8_scale_term.
LAYERS = {"Convolution": ("5", "6", "2"), "ConvolutionDepthWise": ("5", "6", "1"), "InnerProduct": ("1", "2", "2")}
_OUTPUTS, _SCALE_TERM = "0", "8"


@dataclass
class ParamLine:
    """One line of a .param file."""

    type: str
    name: str
    #: The counts and names of its blobs.
    wiring: list[str]
    settings: dict[str, str]

    @property
    def is_int8(self) -> bool:
        return self.type in LAYERS and self.settings.get(_SCALE_TERM, "0") != "0"

    def __str__(self) -> str:
        return " ".join([self.type, self.name, *self.wiring, *(f"{key}={x}" for key, x in self.settings.items())])


class Weight(NamedTuple):
    """A layer of the ONNX model, with its output channels first. Those that stay float have no codes."""

    name: str
    values: torch.Tensor
    codes: torch.Tensor | None = None
    multipliers: Multipliers | None = None


def parse_param(text: str, path: Path) -> list[ParamLine]:
    lines = [words for words in map(str.split, text.splitlines()) if words]
    layers = []
    try:
        if lines[0] != [_MAGIC] or int(lines[1][0]) != len(lines) - 2:
            raise ValueError
        for kind, name, *rest in lines[2:]:
            end = 2 + int(rest[0]) + int(rest[1])
            layers.append(ParamLine(kind, name, rest[:end], dict(word.split("=", 1) for word in rest[end:])))
    except (ValueError, IndexError):
        raise qcore.InputError(f'"{path.name}" is not a whole ncnn .param file') from None
    return layers


def convert(graph: qcore.Graph, shapes: str, param: Path) -> None:
    """Write a float graph as `param` and the .bin beside it."""
    pnnx, ncnn = (require(module, "writing a .param file") for module in ("pnnx", "ncnn"))
    with tempfile.TemporaryDirectory(dir=param.parent) as folder:
        write_onnx(graph, Path(folder, "model.onnx"))
        command = [pnnx.EXEC_PATH, "model.onnx", f"inputshape={shapes}", "fp16=0"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        converted = Path(folder, "model.ncnn.param")
        if done.returncode or not converted.exists():
            raise qcore.InputError(f"pnnx cannot convert the model for ncnn: {' '.join(done.stderr.split())[-300:]}")
        # pnnx keeps what it cannot lower under its old name, and exits with 0.
        layers = parse_param(read_text(converted, "model"), param)
        if strays := sorted({layer.type for layer in layers if ncnn.layer_to_index(layer.type) < 0}):
            raise qcore.InputError(f"ncnn has no layer for {', '.join(strays)}")
        converted.replace(param)
        converted.with_suffix(".bin").replace(param.with_suffix(".bin"))


def _locate(layers: list[ParamLine], data: bytes, weights: Sequence[Weight]) -> Iterator[tuple[ParamLine, Weight, int]]:
    """Each ncnn layer with the ONNX layer that it was, and its offset. pnnx keeps no names, so weights must tell."""
    waiting, cursor = list(weights), 0
    for layer in (layer for layer in layers if layer.type in LAYERS):
        size = int(layer.settings.get(LAYERS[layer.type][1], 0))
        offsets = (
            (data.find(_FLOAT_TAG + _floats(weight.values), cursor), index)
            for index, weight in enumerate(waiting)
            if weight.values.numel() == size and len(weight.values) == int(layer.settings[_OUTPUTS])
        )
        if found := min(((offset, index) for offset, index in offsets if offset >= 0), default=None):
            yield layer, waiting.pop(found[1]), found[0]
            cursor = found[0] + len(_FLOAT_TAG) + 4 * size


def _floats(values: Any) -> bytes:
    return np.asarray(values, dtype="<f4").tobytes()


def store_as_int8(source: Path, weights: Sequence[Weight], param: Path) -> dict[str, Weight]:
    """Write a float model's int8 twin. Returns the layers that became int8, by their names in ncnn."""
    text, data = read_text(source, "model"), source.with_suffix(".bin").read_bytes()
    layers, stored, cursor = parse_param(text, source), {}, 0
    with param.with_suffix(".bin").open("wb") as file:
        for layer, weight, offset in _locate(layers, data, weights):
            if weight.codes is None or weight.multipliers is None:
                continue
            has_bias, _, layer.settings[_SCALE_TERM] = LAYERS[layer.type]
            codes, bias = weight.codes.numpy().tobytes(), offset + len(_FLOAT_TAG) + 4 * weight.values.numel()
            end = bias + 4 * len(weight.values) * int(layer.settings.get(has_bias, 0))
            file.write(data[cursor:offset] + _INT8_TAG + codes + bytes(-len(codes) % 4) + data[bias:end])
            file.write(_floats([*weight.multipliers.weights, weight.multipliers.input]))
            stored[layer.name], cursor = weight, end
        file.write(data[cursor:])
    param.write_bytes("\n".join([*text.splitlines()[:2], *map(str, layers), ""]).encode())
    return stored


class Net:
    """A model in ncnn, computing in float32 between its int8 layers."""

    def __init__(self, param: Path, threads: int = 1) -> None:
        self._ncnn = require("ncnn", "running a .param file")
        self._net = self._ncnn.Net()
        self._net.opt.num_threads = threads
        for option in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(self._net.opt, f"use_{option}", False)
        if self._net.load_param(str(param)) or self._net.load_model(str(param.with_suffix(".bin"))):
            raise qcore.InputError(f'ncnn cannot load "{param.name}" with "{param.with_suffix(".bin").name}"')

    def run(self, inputs: Sequence[torch.Tensor], outputs: int) -> list[torch.Tensor]:
        """One sample, without its batch axis. pnnx names blobs by their position."""
        arrays = [np.ascontiguousarray(x.float() if x.is_floating_point() else x.int()) for x in inputs]
        extractor, results = self._net.create_extractor(), []
        for index, array in enumerate(arrays):
            if extractor.input(f"in{index}", self._ncnn.Mat(array).clone()):
                raise qcore.InputError(f'the ncnn model has no input "in{index}"')
        for index in range(outputs):
            failed, blob = extractor.extract(f"out{index}")
            if failed:
                raise qcore.InputError(f'ncnn cannot compute the output "out{index}"')
            results.append(torch.tensor(np.array(blob)))
        return results
