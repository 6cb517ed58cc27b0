"""The types of a program's inputs and outputs, with a word for each size that is open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.export import ExportedProgram

from qcore import Graph, InputError, ValueType
from qcore_fxfront.lowering.rewriting import fixed

Shape = tuple[int | str | None, ...]


def declare(
    graph: Graph, program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str], batch: tuple[int, int]
) -> None:
    """Give the graph these inputs and outputs. `batch` is an input's index and its batch axis."""
    traced = {node.name: value for node in program.graph.nodes if isinstance(value := node.meta.get("val"), Tensor)}
    signature = program.graph_signature
    taken = [_type(traced[name]) for name in signature.user_inputs if name in traced]
    given = [_type(traced[name]) for name in signature.user_outputs if name in traced]
    declare_types(graph, dict(zip(inputs, taken, strict=True)), dict(zip(outputs, given, strict=True)), batch)


def _type(traced: Tensor) -> ValueType:
    return ValueType(traced.dtype, tuple(str(size) if fixed(size) is None else fixed(size) for size in traced.shape))


def declare_types(
    graph: Graph, inputs: Mapping[str, ValueType], outputs: Mapping[str, ValueType], batch: tuple[int, int]
) -> None:
    """The same for types in which any text stands for an open size."""
    words = _name_symbols([kind.shape or () for kind in inputs.values()], batch)
    graph.inputs = {name: _declared(name, kind, words) for name, kind in inputs.items()}
    graph.outputs = {name: _declared(name, kind, words) for name, kind in outputs.items()}


def _name_symbols(shapes: list[Shape], batch: tuple[int, int]) -> dict[str, str]:
    """A word for each symbol."""
    lead = shapes[batch[0]][batch[1] :][:1] if shapes else ()
    names = {size: "batch" for size in lead if isinstance(size, str)}
    for shape in shapes:
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size not in names:
                word = "rows" if axis == 0 == batch[1] else "length" if len(shape) < 4 else "size"
                count = sum(name.startswith(word) for name in names.values())
                names[size] = f"{word}_{count + 1}" if count else word
    return names


def _declared(name: str, kind: ValueType, words: dict[str, str]) -> ValueType:
    if kind.dtype and kind.dtype.is_complex:
        raise InputError(f'"{name}" is of type {kind.dtype}, which cannot be deployed; take and return real numbers')
    return ValueType(kind.dtype, tuple(words.get(size) if isinstance(size, str) else size for size in kind.shape or ()))
