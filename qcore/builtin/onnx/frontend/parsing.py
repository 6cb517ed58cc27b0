"""A file as an ONNX message, or one sentence on what it is instead."""

from __future__ import annotations

import difflib
import re
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from qcore.errors import InputError

_PROTOBUF_BYTES = (2 << 30) - 1
_FXFRONT = "the package qcore-fxfront reads PyTorch models"
_EXPORT = "convert it to ONNX first"
_DAMAGED = "is truncated or damaged; download or export it again"
_NO_GRAPH = "which holds no graph; export the model to ONNX"

#: How files begin. None of these is the start of a valid ONNX message.
_SIGNATURES = {
    rb"version https://git-lfs": 'is a Git LFS pointer, not the model; fetch the real file with "git lfs pull"',
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": "is an HTML page, not the model; download the raw file",
    rb"PK\x03\x04.*(data\.pkl|archive_format|serialized_|/models/|/data/)|\x80[\x02-\x05]": (
        f"is a PyTorch or pickle file, not ONNX; {_FXFRONT}"
    ),
    rb"PK\x03\x04.*\.npy": "is a NumPy archive, not a model; samples go after --data",
    rb"\x93NUMPY": "is a NumPy array, not a model; samples go after --data",
    rb"....TFL3": f"is a TensorFlow Lite model; {_EXPORT}",
    rb"....ORTM": "is in ONNX Runtime's own .ort format; give the .onnx file that it was made from",
    rb'....\0\0\0\0\{"': f"is a safetensors file, {_NO_GRAPH}",
    rb"GGUF": f"is a GGUF file, {_NO_GRAPH}",
    rb"\x89HDF": f"is a Keras or HDF5 file; {_EXPORT}",
}
_ARCHIVE = rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|BZh|.{257}ustar"
_SUFFIXES = {
    (".pt", ".pth", ".pt2", ".ckpt", ".torchscript"): f"is named as a PyTorch file, and is not ONNX; {_FXFRONT}",
    (".pb", ".keras"): f"looks like a TensorFlow model; {_EXPORT}",
    (".mlmodel", ".caffemodel", ".pdmodel", ".engine", ".plan"): f"is another runtime's model; {_EXPORT}",
    (".data", ".onnx_data"): "holds only a model's weights; give the .onnx file beside it",
}


def parse_model(path: Path) -> ModelProto:
    """The message in a file, with external weights left where they are."""
    if re.search(r"\.py(:[\w.]+)?$", path.name):
        raise InputError(f'the model "{path}" is Python source, not ONNX; {_FXFRONT}')
    try:
        return _parse(path)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f'the model "{path}" does not exist{_nearest(path)}') from None
    except OSError as error:
        raise InputError(f'the model "{path}" cannot be read: {error.strerror}') from error


def _parse(path: Path) -> ModelProto:
    if path.is_dir():
        inside = sorted(path.glob("*.onnx")) or sorted(path.glob("*/*.onnx"))
        advice = f'did you mean "{inside[0]}"?' if inside else "give an .onnx file"
        raise InputError(f'the model "{path}" is a folder; {advice}')
    if (size := path.stat().st_size) == 0:
        raise InputError(f'the model "{path}" is empty; download or export it again')
    with path.open("rb") as file:
        head = file.read(1024)
    if size <= _PROTOBUF_BYTES:
        with suppress(DecodeError):
            model: ModelProto = ModelProto.FromString(path.read_bytes())
            # The opsets are written after the graph, so a file cut between two fields parses but lacks them.
            if model.HasField("graph") and (model.opset_import or 0 < model.ir_version < 3):
                return model
    raise InputError(f'the model "{path}" {_diagnosis(path, head, size)}')


def _diagnosis(path: Path, head: bytes, size: int) -> str:
    for signature, verdict in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return verdict
    for suffixes, verdict in _SUFFIXES.items():
        if path.suffix.lower() in suffixes:
            return verdict
    if re.match(_ARCHIVE, head, re.DOTALL):  # after the suffixes, as several model formats are zip files
        return "is an archive; unpack it and give the .onnx file inside"
    if size > _PROTOBUF_BYTES:
        return "is past the 2 GB that one ONNX file can hold; export it with external weights"
    return _DAMAGED if head.startswith(b"\x08") else "is not an ONNX file"  # a model starts with its IR version


def _nearest(path: Path) -> str:
    if path.is_symlink():
        return f'; it is a broken link to "{path.readlink()}"'
    with suppress(OSError):
        names = {item.name.casefold(): item for item in sorted(path.parent.iterdir())}
        for close in difflib.get_close_matches(path.name.casefold(), names, n=1):
            return f'; did you mean "{names[close]}"?'
    return ""
