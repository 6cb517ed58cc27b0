"""ONNX Runtime: the backend, its kernels for operators that have no other, and `verify`."""

from qcore.plugin.entries import BackendEntry, ServiceEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_backends() -> list[BackendEntry]:
    return [BackendEntry("onnxruntime", f"{__name__}.backend:OnnxRuntime", endings=[".onnx"])]


@hookimpl
def qcore_services() -> list[ServiceEntry]:
    return [ServiceEntry("fallback", f"{__name__}.fallback:Fallback")]
