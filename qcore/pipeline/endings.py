"""Choosing a backend so that a file holds what its ending says."""

from __future__ import annotations

import os

from qcore.errors import InputError
from qcore.pipeline.backend import backend_entry, backend_for
from qcore.plugin.registry import Registry

#: Endings that promise another format than ONNX, by what to do if no backend writes it.
_ADVICE = {
    "install qcore-transformers": (".gguf", "/"),
    "install qcore-litert": (".tflite",),
    "install qcore-targets": (".xml", ".param"),
    "write an .onnx file, and convert that with the runtime's own tool": (
        *(".pte", ".pt", ".pt2", ".pth", ".safetensors", ".ort", ".engine", ".plan", ".mlmodel", ".mlpackage"),
        *(".rknn", ".mnn", ".dlc", ".xmodel", ".hef"),
    ),
}


def backend_to_write(output: str | os.PathLike[str], asked: str | None, usual: str, registry: Registry) -> str:
    """The backend that was asked for, or else the usual one, unless the ending is that of another's format.

    A backend that names no endings may write any format, and is trusted.
    """
    text, entry = os.fspath(output).casefold().replace(os.sep, "/"), backend_entry(asked or usual, registry)
    if not entry.endings or text.endswith(tuple(ending.casefold() for ending in entry.endings)):
        return asked or usual
    other = "onnxruntime" if text.endswith(".onnx") else backend_for(output, registry)
    if other and asked:
        raise InputError(f'the backend "{entry.name}" does not write "{output}"; the backend "{other}" does')
    for advice, endings in _ADVICE.items():
        if not other and text.endswith(endings):
            raise InputError(f'no installed backend writes the format of "{output}"; {advice}')
    return other or asked or usual
