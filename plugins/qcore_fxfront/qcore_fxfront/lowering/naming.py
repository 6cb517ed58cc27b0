"""Naming operations and values by the paths of the modules that they come from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from qcore import Graph, Operation, ValueType
from qcore.graph import Body
from qcore_fxfront.dropouts import DETACH
from qcore_fxfront.lowering.exporter import Origin

#: The attribute under which capture holds the user's module. It begins every path, and is cut off.
WRAPPED = "qcore_wrapped"
#: The operations that are the whole point of a module without children, and so take its bare path as their name.
_PRINCIPAL = {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN", "Dropout", "Resize", "Flatten"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "MaxPool", "AveragePool"),
    *("GlobalAveragePool", "Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Sigmoid", "Tanh", "Softmax"),
}


def own_path(path: str) -> str:
    return "" if path == WRAPPED else path.removeprefix(f"{WRAPPED}.")


def innermost(paths: Iterable[str]) -> str:
    """The path of the module that was running. torch.export makes one up for what it adds itself."""
    real = [path for path in paths if not path.startswith("_empty_nn_module")]
    return own_path(real[-1]) if real else ""


def copy_named(
    source: Graph, graph: Graph, names: Mapping[str, str], origins: Mapping[str, Origin]
) -> dict[Operation, Origin]:
    """Copy the operations of `source` into `graph`, and give the origin of each copy.

    `names` holds the values that have a name in `graph` already. The others are named after their operation.
    """
    parents = {own_path(path) for origin in origins.values() for path in origin.paths[:-1]}
    values, uses = {"": "", **names}, Counter[str]()
    bodies: dict[Body, Body] = {source: graph}
    copies = {}

    def rename(value: str, user: str) -> str:
        if value in source.constants:  # each reader gets its own, which a pass may then change
            return graph.add_constant(f"{user}_in", source.constants[value])
        if value not in values:
            values[value] = graph.unique_name(f"{user}_out")
        return values[value]

    def renamed(types: dict[str, ValueType], user: str) -> dict[str, ValueType]:
        return {rename(value, user): ValueType(kind.dtype) for value, kind in types.items()}

    def origin_of(operation: Operation) -> Origin:
        """An operation that tidying added belongs with its reader."""
        return origins.get(operation.name) or origin_of(source.consumers(operation.outputs[0])[0])

    for operation in source.walk():
        origin = origin_of(operation)
        name = innermost(origin.paths)
        if origin.layer == DETACH:
            name = f"{name}.detach".lstrip(".")
        elif not name or name in parents or operation.type not in _PRINCIPAL:
            name = f"{name}.{operation.type.lower()}".lstrip(".")
        uses[name] += 1
        if uses[name] > 1:
            name = f"{name}@{uses[name]}"
        attributes = dict(operation.attributes)
        for key, body in operation.attributes.items():
            if isinstance(body, Body):
                attributes[key] = bodies[body] = Body(renamed(body.inputs, name), renamed(body.outputs, name), key)
        inputs = tuple(rename(value, name) for value in operation.inputs)
        outputs = tuple(rename(value, name) for value in operation.outputs)
        twin = replace(operation, inputs=inputs, outputs=outputs, attributes=attributes, name=name)
        copies[graph.insert(twin, into=bodies[source.owner(operation)])] = origin
    return copies
