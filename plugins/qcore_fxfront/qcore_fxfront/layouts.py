"""The graph and the placement of its quantizers as one tensor of JSON, so that a state_dict says what it belongs to.

Passes add and remove operations, and calibration decides which values have a scale. Without this, a state_dict could
be loaded only after the same calibration had been run again.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict

import onnx
import torch
from onnx_ir import DataType
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor

from qcore import Graph, InputError, Registry
from qcore.onnx import from_onnx, to_onnx
from qcore_fxfront.grids import Grids
from qcore_fxfront.notes import Notes
from qcore_fxfront.source import Binding

FORMAT = 1


def write(graph: Graph, bindings: Mapping[str, Binding], grids: Grids | None, backend: str) -> Tensor:
    """A constant that the module holds is only named."""

    def write_tensor(proto: onnx.TensorProto, tensor: Tensor, name: str) -> None:
        proto.name, proto.data_type = name, from_torch_dtype(tensor.dtype).value
        proto.dims.extend(tensor.shape)
        if name not in bindings:
            proto.raw_data = bytes(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).tolist())

    model = base64.b64encode(to_onnx(graph, write_tensor).SerializeToString()).decode()
    layout = {"format": FORMAT, "model": model, "metadata": asdict(Notes.of(graph)), "bindings": bindings}
    layout |= {"quantization": None if grids is None else grids.about, "backend": backend}
    return torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8).clone()


def read(state: Mapping[str, Tensor], registry: Registry) -> tuple[Graph, Grids | None, str]:
    """The graph, the quantizers and the backend of a module's state_dict."""
    layout = json.loads(state["layout"].cpu().numpy().tobytes())
    if layout["format"] > FORMAT:
        raise InputError(f"the state_dict has format {layout['format']}, and this qcore-fxfront reads up to {FORMAT}")
    on_cpu: dict[str, Tensor] = {}

    def read_tensor(proto: onnx.TensorProto) -> Tensor:
        if proto.name not in layout["bindings"]:
            raw, dtype = bytearray(proto.raw_data), to_torch_dtype(DataType(proto.data_type))
            return (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).reshape([*proto.dims])
        key, transposed = layout["bindings"][proto.name]
        if key not in state:
            raise InputError(f'the state_dict lacks "{key}"')
        tensor = on_cpu.setdefault(key, state[key].detach().cpu())
        return tensor.t() if transposed else tensor

    graph = from_onnx(onnx.ModelProto.FromString(base64.b64decode(layout["model"])), read_tensor)
    Notes(**layout["metadata"]).store(graph)
    scales = {key.removeprefix("quantization."): value for key, value in state.items()}
    grids = layout["quantization"] and Grids.from_state(layout["quantization"], scales, registry)
    return graph, grids, layout["backend"]
