"""The file of a saved run: a zip of `run.json`, the float graph as `graph.onnx`, and raw tensors. No pickle."""

from __future__ import annotations

import copy
import hashlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from qcore import limits
from qcore.errors import InputError, first_line
from qcore.files import read_text, relative_name
from qcore.graph import tensors
from qcore.graph.annotations import Annotations
from qcore.graph.graph import Graph
from qcore.graph.reading import from_onnx
from qcore.graph.writing import to_onnx
from qcore.pipeline.migrations import migrate
from qcore.pipeline.records import RUN_MANIFEST, cache_folder, content_stamp, holds_run
from qcore.plugin import options
from qcore.plugin.registry import Registry
from qcore.quant.config import Port, QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec
from qcore.scratch import scratch_folder

FORMAT = 3
_GRID = ("scale", "zero_point", "codes")
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    AttributeError,
    OSError,
)


def is_run(source: object) -> bool:
    """By its ending, or else by its manifest, as a run may have been saved under any name."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    return path.suffix.casefold() == ".qcore" or holds_run(path)


def write_run(path: Path, graph: Graph, config: QuantConfig, about: dict[str, Any]) -> None:
    stored: list[Tensor] = []

    def keep(tensor: Tensor | None) -> dict[str, Any] | None:
        if tensor is None:
            return None
        stored.append(tensor)
        return {"file": f"tensors/{len(stored) - 1}", "type": tensors.element_type(tensor), "shape": list(tensor.shape)}

    def write_tensor(proto: onnx.TensorProto, tensor: Tensor, name: str) -> None:
        tensors.fill_proto(proto, tensor, name, data=False)
        keep(tensor)
        proto.data_location = onnx.TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=f"tensors/{len(stored) - 1}")

    model = to_onnx(graph, write_tensor)
    manifest = {
        "format": FORMAT,
        **_without_paths(about),
        "metadata": graph.metadata,
        "annotations": asdict(graph.annotations),
        "source_bytes": graph.source_bytes,
        "source_stamps": sorted(graph.source_stamps | _stamps(graph)),
        "left_out": graph.left_out,
        "attachments": list(graph.attachments),
        "integer_bias": config.integer_bias,
        "bias_bits": config.bias_bits,
        "reasons": config.reasons,
        "corrections": {name: keep(shift) for name, shift in config.corrections.items()},
        "quantizers": [
            {"spec": q.spec.to_dict(), "observer": q.observer, "fixed_range": q.fixed_range, "ports": ports}
            | {"input_block": q.input_block}
            | {part: keep(getattr(q, part)) for part in _GRID}
            for q, ports in config.quantizers().items()
        ],
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(RUN_MANIFEST), json.dumps(manifest))
        archive.writestr(zipfile.ZipInfo("graph.onnx"), model.SerializeToString())
        for index, content in enumerate(graph.attachments.values()):
            archive.writestr(zipfile.ZipInfo(f"attachments/{index}"), content)
        for index, tensor in enumerate(stored):
            archive.writestr(zipfile.ZipInfo(f"tensors/{index}"), tensors.raw_bytes(tensor))


def _without_paths(about: dict[str, Any]) -> dict[str, Any]:
    """With the content of a file that describes the backend, and only the last part of any path among the options."""
    about = copy.deepcopy(about)
    for settings in about["recipe"]["passes"].values():
        for key, value in settings.items():
            if isinstance(value, str) and os.path.isabs(value) and os.path.exists(value):  # noqa: PTH110, PTH117
                settings[key] = Path(value).name
    name = options.parse(about["backend"])[0]
    if (table := Path(name).expanduser()).suffix and table.is_file():
        about["backend"] = about["report"]["backend"] = about["backend"].replace(name, table.name, 1)
        about["backend_file"] = read_text(table, "backend's file")
    return about


def _restore_backend_file(manifest: dict[str, Any]) -> None:
    """A backend reads its file by name, so that is put in the user's cache."""
    name, text = options.parse(manifest["backend"])[0], manifest["backend_file"]
    table = cache_folder() / "backends" / hashlib.sha256(text.encode()).hexdigest()[:16] / Path(name).name
    table.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(table.parent) as scratch:
        (scratch / table.name).write_text(text, encoding="utf-8")
        (scratch / table.name).replace(table)
    manifest["backend"] = manifest["backend"].replace(name, str(table), 1)


def _stamps(graph: Graph) -> set[str]:
    """Not those of the attachments, as each export has copies of them; nor a run's, which its successor may replace."""
    attached = {(Path(name).name, len(content)) for name, content in graph.attachments.items()}
    files = [file for file in graph.sources if file.is_file() and (file.name, file.stat().st_size) not in attached]
    return {content_stamp(file) for file in files if file.suffix != ".qcore"}


@contextmanager
def read_run(path: Path, registry: Registry) -> Iterator[tuple[Graph, QuantConfig, dict[str, Any]]]:
    """The graph, the config and the manifest. What the block finds amiss in the manifest counts as damage too."""
    if not path.is_file():
        raise InputError(f'the saved run "{path}" does not exist')
    try:
        with zipfile.ZipFile(path) as archive:
            limits.UNPACKED_BYTES.check(sum(item.file_size for item in archive.infolist()), "it")
            manifest = json.loads(archive.read(RUN_MANIFEST))
            _check_readable(path, manifest, registry)
            migrate(manifest)
            if "backend_file" in manifest:
                _restore_backend_file(manifest)
            graph, config = _unpack(archive, manifest, registry)
            graph.sources = (path.absolute(),)
            yield graph, config, manifest
    except _NeedsMore:
        raise
    except _DAMAGE as error:
        raise InputError(f'"{path}" is damaged, or is no saved run: {first_line(error)}') from error


class _NeedsMore(InputError):
    """The file is sound, but what is installed cannot read it."""


def _check_readable(path: Path, manifest: dict[str, Any], registry: Registry) -> None:
    if manifest["format"] > FORMAT:
        raise _NeedsMore(
            f'"{path}" has format {manifest["format"]}, but this qcore reads up to {FORMAT}; upgrade qcore-ptq'
        )
    try:
        for kind in {item["spec"]["kind"] for item in manifest["quantizers"]}:
            registry.format(kind)
    except InputError as error:
        raise _NeedsMore(f'"{path}" needs the plugin of one of its number formats: {error}') from error


def _unpack(archive: zipfile.ZipFile, manifest: dict[str, Any], registry: Registry) -> tuple[Graph, QuantConfig]:
    def read(file: str, type: int, shape: list[int]) -> Tensor:
        dtype = tensors.TORCH_TYPES[type]
        if archive.getinfo(file).file_size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{file} has the wrong size")
        raw = bytearray(archive.read(file))
        return torch.frombuffer(raw, dtype=dtype).reshape(shape) if raw else torch.empty(shape, dtype=dtype)

    def read_tensor(proto: onnx.TensorProto) -> Tensor:
        if not proto.external_data:
            return tensors.from_proto(proto)
        return read(proto.external_data[0].value, proto.data_type, list(proto.dims))

    graph = from_onnx(onnx.ModelProto.FromString(archive.read("graph.onnx")), read_tensor)
    graph.metadata, graph.annotations = manifest["metadata"], Annotations(**manifest["annotations"])
    graph.source_bytes = manifest["source_bytes"] or graph.weight_bytes()
    graph.source_stamps, graph.left_out = frozenset(manifest["source_stamps"]), manifest["left_out"]
    for index, name in enumerate(manifest["attachments"]):
        graph.attachments[str(relative_name(name))] = archive.read(f"attachments/{index}")
    config = QuantConfig(integer_bias=manifest["integer_bias"], bias_bits=manifest["bias_bits"])
    config.reasons = manifest["reasons"]
    config.corrections = {name: read(**shift) for name, shift in manifest["corrections"].items()}
    for item in manifest["quantizers"]:
        grid: dict[str, Any] = {part: item[part] and read(**item[part]) for part in _GRID}
        fixed = item["fixed_range"] and tuple(item["fixed_range"])
        spec = QuantSpec(**item["spec"] | {"kind": registry.format(item["spec"]["kind"])})
        quantizer = Quantizer(spec, **grid, observer=item["observer"], fixed_range=fixed)
        quantizer.input_block = int(item.get("input_block", 0))
        for port in (Port(*port) for port in item["ports"]):
            port.value(graph)  # it raises for a port that is not there
            config.set(port, quantizer)
    return graph, config
