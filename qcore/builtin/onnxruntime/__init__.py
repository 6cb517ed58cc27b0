"""ONNX Runtime: the backend, its kernels for operators that have no other, and `verify`."""

from qcore.plugin.entries import BackendEntry, OperatorEntry, PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_backends() -> list[BackendEntry]:
    return [BackendEntry("onnxruntime", f"{__name__}.backend:OnnxRuntime", endings=[".onnx"], default=True)]


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [PassEntry("pack-matrices", f"{__name__}.packing:PackMatrices", "finalize", after=["step-back"])]


@hookimpl
def qcore_operators() -> list[OperatorEntry]:
    return [OperatorEntry("*", f"{__name__}.fallback:Fallback")]
