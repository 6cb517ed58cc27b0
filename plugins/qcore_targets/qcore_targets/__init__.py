"""Backends for other runtimes and chips. Nothing heavy is imported here."""

import qcore

__all__ = ["qcore_backends", "qcore_commands", "qcore_operators", "qcore_passes"]


def _is_table(name: str) -> bool:
    return name.casefold().endswith(".toml")


@qcore.hookimpl
def qcore_backends() -> list[qcore.BackendEntry]:
    return [
        qcore.BackendEntry("openvino", "qcore_targets.openvino:OpenVino", endings=[".onnx", ".xml"]),
        qcore.BackendEntry("ncnn", "qcore_targets.ncnn:Ncnn", endings=[".onnx", ".param"]),
        qcore.BackendEntry("tensorrt", "qcore_targets.tensorrt:TensorRt", endings=[".onnx"]),
        qcore.BackendEntry("qnn", "qcore_targets.qnn:Qnn", endings=[".onnx"]),
        qcore.BackendEntry("dpu", "qcore_targets.backend:Dpu", endings=[".onnx"]),
        qcore.BackendEntry("rknn", "qcore_targets.rknn:Rknn", endings=[".onnx", ".rknn"]),
        qcore.BackendEntry("mnn", "qcore_targets.mnn:Mnn", endings=[".mnn"]),
        qcore.BackendEntry("chip", "qcore_targets.backend:DescribedChip", accepts=_is_table, endings=[".onnx"]),
    ]


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    return [
        qcore.PassEntry("hard-activations", "qcore_targets.hard:HardActivations"),
        qcore.PassEntry("partitions", "qcore_targets.inspection.summary:Partitions", "finalize", after=["step-back"]),
    ]


@qcore.hookimpl
def qcore_operators() -> list[qcore.OperatorEntry]:
    return [qcore.OperatorEntry("GeluGate", "qcore_targets.hard:gelu_gate", domain="qcore")]


@qcore.hookimpl
def qcore_commands() -> list[qcore.CommandEntry]:
    about = "say what would run on a chip and what would leave it; needs no samples"
    return [qcore.CommandEntry("inspect", "qcore_targets.inspection.command:Inspect", about)]
