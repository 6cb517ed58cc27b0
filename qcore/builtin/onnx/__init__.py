"""ONNX files: the frontend, shape inference, opset conversion and the Q/DQ writer."""

import os

from qcore.plugin.entries import FrontendEntry, ServiceEntry
from qcore.plugin.hookspecs import hookimpl


def _confidence(source: object) -> float:
    """It takes any path that nothing else wants, so as to say what is wrong with it."""
    if isinstance(source, str | os.PathLike):
        return 0.9 if str(source).casefold().endswith(".onnx") else 0.1
    return 0.9 if type(source).__name__ == "ModelProto" else 0.0


@hookimpl
def qcore_frontends() -> list[FrontendEntry]:
    return [FrontendEntry("onnx", f"{__name__}.frontend:OnnxFrontend", _confidence)]


@hookimpl
def qcore_services() -> list[ServiceEntry]:
    return [ServiceEntry("opset-conversion", "qcore.onnx.opset:convert_opset")]
