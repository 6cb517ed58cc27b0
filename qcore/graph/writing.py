"""A `Graph` as an ONNX model, in memory or on disk."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto
from torch import Tensor

from qcore.graph import tensors
from qcore.graph.graph import Graph
from qcore.graph.operation import Body, Operation, ValueType

#: Protobuf holds 2 GB, and reading a message takes twice its size in memory. Larger weights go to a side file.
INLINE_BYTES = 1 << 30
_ALIGNMENT = 4096
#: Keys among the metadata of a quantized file.
RECIPE_PROPERTY, _SEAL_PROPERTY = "qcore.recipe", "qcore.digest"
WriteTensor = Callable[[TensorProto, Tensor, str], None]


def to_onnx(graph: Graph, write_tensor: WriteTensor = tensors.fill_proto) -> ModelProto:
    """The graph as a model. Each constant goes into the innermost body that holds all its readers."""
    model: ModelProto = ModelProto.FromString(graph.envelope)
    used = {"", *(operation.domain for operation in graph.walk())}
    imports = [onnx.helper.make_opsetid(*item) for item in graph.opsets.items() if model.functions or item[0] in used]
    model.opset_import.extend(imports)
    # Before version 4 every initializer had to be an input too; a newer one than needed shuts out older runtimes.
    model.ir_version = max(8 if model.functions else 4, onnx.helper.find_min_ir_version_for(imports, True))
    _Writer(graph, write_tensor).body(model.graph, graph)
    return model


def onnx_side_files(graph: Graph, path: Path) -> list[Path]:
    """What `write_onnx` puts beside the model: a file of weights, if they are large."""
    is_large = sum(tensor.nbytes for tensor in graph.constants.values()) > INLINE_BYTES
    return [path.with_name(path.name + graph.annotations.weights_ending)] if is_large else []


def write_onnx(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a model file, with large models' weights beside it in `<name>.data`."""
    path = Path(path)
    if not (side_files := onnx_side_files(graph, path)):
        _write_model(to_onnx(graph), path)
        return
    (side,) = side_files
    with side.open("wb") as file:

        def write_tensor(proto: TensorProto, tensor: Tensor, name: str) -> None:
            tensors.fill_proto(proto, tensor, name, data=tensor.nbytes < _ALIGNMENT)
            if tensor.nbytes >= _ALIGNMENT:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                length = file.write(tensors.raw_bytes(tensor))
                proto.data_location = TensorProto.EXTERNAL
                for key, value in {"location": side.name, "offset": offset, "length": length}.items():
                    proto.external_data.add(key=key, value=str(value))

        _write_model(to_onnx(graph, write_tensor), path)


def _write_model(model: ModelProto, path: Path) -> None:
    """A quantized one ends in a property with the digest of all before it. Protobuf joins messages that follow on."""
    content = model.SerializeToString()
    keys = {item.key for item in model.metadata_props}
    with path.open("wb") as file:
        file.write(content)
        if RECIPE_PROPERTY in keys and _SEAL_PROPERTY not in keys:
            file.write(_seal(content))


def _seal(content: bytes | memoryview) -> bytes:
    entry = onnx.StringStringEntryProto(key=_SEAL_PROPERTY, value=hashlib.sha256(content).hexdigest()[:16])
    return bytes(ModelProto(metadata_props=[entry]).SerializeToString())


def is_sealed(path: Path) -> bool:
    """Whether a file is a quantized model from `write_onnx` that nobody has edited since."""
    size = len(_seal(b""))
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        seal = file.read()
    return _SEAL_PROPERTY.encode() in seal and seal == _seal(memoryview(path.read_bytes())[:-size])


def properties(graph: Graph) -> dict[str, str]:
    """The model's metadata properties."""
    return {item.key: item.value for item in onnx.ModelProto.FromString(graph.envelope).metadata_props}


def set_property(graph: Graph, key: str, value: str) -> None:
    """Set one of the model's metadata properties."""
    model = onnx.ModelProto.FromString(graph.envelope)
    onnx.helper.set_model_props(model, properties(graph) | {key: value})
    graph.envelope = model.SerializeToString()


def node_proto(graph: Graph, operation: Operation) -> NodeProto:
    """One operation as a node. Its bodies hold no constants, and read them from outside."""
    node = NodeProto()
    _Writer(graph, None).node(node, operation)
    return node


def value_info(name: str, kind: ValueType) -> onnx.ValueInfoProto:
    if kind.opaque is not None:
        return onnx.helper.make_value_info(name, onnx.TypeProto.FromString(kind.opaque))
    if kind.dtype is None:
        return onnx.ValueInfoProto(name=name)
    return onnx.helper.make_tensor_value_info(name, tensors.ONNX_TYPES[kind.dtype], kind.shape)


def _homes(graph: Graph) -> dict[Body, list[str]]:
    """The constants that each body stores."""
    paths: dict[Body, tuple[Body, ...]] = {graph: (graph,)}
    for operation in graph.walk():
        paths.update((body, (*paths[graph.owner(operation)], body)) for body in operation.bodies)
    leaving = {name: body for body in paths for name in body.outputs}
    homes = defaultdict(list)
    for name in graph.constants:
        readers = {graph.owner(reader) for reader in graph.consumers(name)}
        readers.update([leaving[name]] if name in leaving else [])
        levels = zip(*(paths[body] for body in readers), strict=False)
        homes[[graph, *(level[0] for level in levels if len(set(level)) == 1)][-1]].append(name)
    return homes


class _Writer:
    def __init__(self, graph: Graph, write_tensor: WriteTensor | None) -> None:
        self.graph = graph
        self.write_tensor = write_tensor or tensors.fill_proto
        self.homes = _homes(graph) if write_tensor else {}

    def body(self, proto: GraphProto, body: Body) -> None:
        proto.name = body.name
        proto.input.extend(value_info(*item) for item in body.inputs.items())
        proto.output.extend(value_info(*item) for item in body.outputs.items())
        for name in self.homes.get(body, ()):
            self.write_tensor(proto.initializer.add(), self.graph.constants[name], name)
        for operation in body.operations:
            self.node(proto.node.add(), operation)
            declared = (name for name in operation.outputs if name in self.graph.declared and name not in body.outputs)
            proto.value_info.extend(value_info(name, self.graph.declared[name]) for name in declared)

    def node(self, proto: NodeProto, operation: Operation) -> None:
        proto.op_type = operation.type
        proto.name = operation.name
        if operation.domain:
            proto.domain = operation.domain
        proto.input.extend(operation.inputs)
        proto.output.extend(operation.outputs)
        for name, value in operation.attributes.items():
            self.attribute(proto.attribute.add(), name, value)

    def attribute(self, proto: AttributeProto, name: str, value: Any) -> None:
        if isinstance(value, AttributeProto):
            proto.CopyFrom(value)
        elif isinstance(value, Body):
            proto.name, proto.type = name, AttributeProto.GRAPH
            self.body(proto.g, value)
        elif isinstance(value, Tensor):
            proto.name, proto.type = name, AttributeProto.TENSOR
            tensors.fill_proto(proto.t, value)
        elif isinstance(value, list | tuple) and not value:
            proto.name, proto.type = name, AttributeProto.INTS
        else:
            proto.CopyFrom(onnx.helper.make_attribute(name, value))
