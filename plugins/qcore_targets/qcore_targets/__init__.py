"""Backends for other runtimes and chips. Nothing heavy is imported here."""

import qcore

__all__ = ["qcore_backends"]


def _is_table(name: str) -> bool:
    return name.casefold().endswith(".toml")


@qcore.hookimpl
def qcore_backends() -> list[qcore.BackendEntry]:
    return [
        qcore.BackendEntry("openvino", "qcore_targets.openvino:OpenVino", endings=[".onnx", ".xml"]),
        qcore.BackendEntry("ncnn", "qcore_targets.ncnn:Ncnn", endings=[".onnx", ".param"]),
        qcore.BackendEntry("tensorrt", "qcore_targets.tensorrt:TensorRt", endings=[".onnx"]),
        qcore.BackendEntry("qnn", "qcore_targets.qnn:Qnn", endings=[".onnx"]),
        qcore.BackendEntry("dpu", "qcore_targets.dpu:Dpu", endings=[".onnx"]),
        qcore.BackendEntry("chip", "qcore_targets.backend:DescribedChip", accepts=_is_table, endings=[".onnx"]),
    ]
