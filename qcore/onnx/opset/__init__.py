"""Converting a graph to another version of ONNX's operator set.

Most new versions of an operator only accept more. The few that change a meaning or a signature have an adapter here,
which edits the operation in place. onnx.version_converter is not used: it renames and drops what a quantization
config is keyed by, and changes the results of several operators.
"""

from __future__ import annotations

from functools import lru_cache

import onnx

from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.opset import downwards, upwards
from qcore.onnx.opset.editing import Editor, NotConvertible

__all__ = ["OLDEST", "convert_opset"]

OLDEST = 7


def convert_opset(graph: Graph, version: int) -> Graph:
    """A copy at another opset, with the same function, the same names, and the same tensors as weights.

    Because the names stay, a quantization config holds for both graphs.

    Upwards everything converts, except the Scan of opset 8, a BatchNormalization in training mode, and a Dropout whose
    mask is used before opset 10. Downwards, constant inputs become attributes again, and LayerNormalization, Gelu,
    HardSwish and Mish are spelt out. An operator, attribute or type that the older opset lacks is refused by name.
    """
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST <= version <= newest:
        raise InputError(f"there is no conversion to opset {version}; choose from {OLDEST} to {newest}")
    result = graph.copy()
    if version == graph.opset:
        return result
    local = {(function.domain, function.name) for function in onnx.ModelProto.FromString(graph.envelope).functions}
    editor, rising = Editor(result, graph), version > graph.opset
    # Each table holds the adapters for the step between its version and the one before.
    tables = upwards.ADAPTERS if rising else downwards.ADAPTERS
    steps = range(graph.opset + 1, version + 1) if rising else range(graph.opset, version, -1)
    operation = None
    try:
        for adapters in (tables[step] for step in steps if step in tables):
            for operation in result.walk():
                if operation.kind in adapters:
                    adapters[operation.kind](editor, operation)
        for operation in result.walk():
            if (operation.domain, operation.type) in local:
                raise NotConvertible("it calls a local function, which must be inlined first")
            if not operation.domain and not rising:
                downwards.fit_schema(editor, operation, version)
            elif not operation.domain:
                _check_still_defined(operation, graph.opset, version)
    except NotConvertible as error:
        subject = f'the {operation.kind} "{operation.name}"' if operation else "the model"
        raise InputError(f"{subject} cannot be converted from opset {graph.opset} to {version}: {error}") from None
    result.opsets[""] = version
    idle = {name for name in graph.constants if not graph.is_used(name)}
    for name in result.constants.keys() - idle:
        if not result.is_used(name):  # it became an attribute
            del result.constants[name]
    return result


@lru_cache(maxsize=1024)
def _attributes(type: str, version: int) -> frozenset[str] | None:
    return frozenset(onnx.defs.get_schema(type, version).attributes) if onnx.defs.has(type, version) else None


def _check_still_defined(operation: Operation, old: int, new: int) -> None:
    """Catch a change that has no adapter, such as one in an opset newer than this code."""
    before, after = _attributes(operation.type, old), _attributes(operation.type, new)
    if before and after is not None and (lost := (before - after) & operation.attributes.keys()):
        raise NotConvertible(f'its attribute "{min(lost)}" no longer exists')
