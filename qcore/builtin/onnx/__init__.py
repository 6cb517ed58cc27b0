"""ONNX files: the frontend, and the passes that shape a graph as it is loaded."""

import os

from qcore.builtin import implied
from qcore.plugin.entries import FrontendEntry, PassEntry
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
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry("end-at", f"{__name__}.loading:EndAt", "load", implied=implied.by_outputs),
        PassEntry("convert-opset", f"{__name__}.loading:ConvertOpset", "load", after="end-at", implied=implied.always),
    ]
