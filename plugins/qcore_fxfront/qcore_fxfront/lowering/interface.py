"""The types of a program's inputs and outputs, with a word for each size that is open."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.export import ExportedProgram

from qcore import Graph, InputError, ValueType
from qcore_fxfront.lowering.rewriting import fixed


def declare(
    graph: Graph, program: ExportedProgram, inputs: Sequence[str], outputs: Sequence[str], batch: tuple[int, int]
) -> None:
    """Give the graph these inputs and outputs. `batch` is an input's index and its batch axis."""
    traced = {node.name: value for node in program.graph.nodes if isinstance(value := node.meta.get("val"), Tensor)}
    signature = program.graph_signature
    taken = [traced[name] for name in signature.user_inputs if name in traced]
    given = [traced[name] for name in signature.user_outputs if name in traced]
    symbols = _name_symbols(taken, batch)
    graph.inputs = {name: _declared(name, tensor, symbols) for name, tensor in zip(inputs, taken, strict=True)}
    graph.outputs = {name: _declared(name, tensor, symbols) for name, tensor in zip(outputs, given, strict=True)}


def _name_symbols(inputs: list[Tensor], batch: tuple[int, int]) -> dict[str, str]:
    """A word for each of torch's symbols."""
    lead = [str(size) for size in inputs[batch[0]].shape[batch[1] :][:1] if fixed(size) is None] if inputs else []
    names = dict.fromkeys(lead, "batch")
    for tensor in inputs:
        for axis, size in enumerate(tensor.shape):
            if fixed(size) is None and str(size) not in names:
                word = "rows" if axis == 0 == batch[1] else "length" if tensor.ndim < 4 else "size"
                count = sum(name.startswith(word) for name in names.values())
                names[str(size)] = f"{word}_{count + 1}" if count else word
    return names


def _declared(name: str, traced: Tensor, symbols: dict[str, str]) -> ValueType:
    if traced.is_complex():
        raise InputError(f'"{name}" is of type {traced.dtype}, which cannot be deployed; take and return real numbers')
    return ValueType(traced.dtype, tuple(symbols.get(str(size), fixed(size)) for size in traced.shape))
