"""Choosing the sizes that a model leaves open, for files that need every one.

They are only noted. Until the file is written the graph stays open, so that samples of any size serve, in batches.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from qcore.data.shapes import Dims, batch_axis, batch_symbol, fits
from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.onnx.shapes import Shapes

if TYPE_CHECKING:
    pass

_IMAGE_CHANNELS = (1, 3, 4)


def choose_shapes(graph: Graph, example: Mapping[str, list[int]], given: tuple[int, ...] = ()) -> dict[str, list[int]]:
    """Note a shape for each input: by the `given` sizes, else by the example's, in a batch of 1."""
    example = example or graph.annotations.fixed_shapes
    declared = {name: _declared(graph, name, example) for name in graph.inputs}
    if given:
        declared = _with_given(declared, given)
    graph.annotations.fixed_shapes = shapes = _completed(declared, example)
    return shapes


def with_fixed_shapes(graph: Graph, *, only_chosen: bool = False) -> Graph:
    """A copy whose inputs have the shapes that the pass "fix-shapes" chose.

    Without that pass only a batch may be open, which becomes 1; or with `only_chosen` the shapes stay as they are.
    """
    chosen = graph.annotations.fixed_shapes
    if only_chosen and not chosen:
        return graph.copy()
    shapes = _completed({name: _declared(graph, name, chosen) for name in graph.inputs}, chosen)
    fixed = graph.copy()
    fixed.inputs = {name: replace(kind, shape=tuple(shapes[name])) for name, kind in graph.inputs.items()}
    inferred = Shapes(fixed)
    fixed.outputs = {name: replace(k, shape=inferred.static(name) or k.shape) for name, k in graph.outputs.items()}
    return fixed


def is_open(dims: Dims | None) -> bool:
    return dims is None or not all(isinstance(dim, int) for dim in dims)


def _declared(graph: Graph, name: str, example: Mapping[str, list[int]]) -> Dims | None:
    shape = graph.inputs[name].shape
    return (None,) * len(example[name]) if shape is None and name in example else shape


def _laid_over(dims: Dims | None, given: tuple[int, ...]) -> Dims | None:
    """An input's shape with the given sizes in their places, if they fit it."""
    if dims is None:
        return given
    sizes: Dims = given
    if len(given) == 2 and len(dims) == 4:
        channels_last = dims[3] in _IMAGE_CHANNELS and dims[1] not in _IMAGE_CHANNELS
        sizes = (dims[0], *given, dims[3]) if channels_last else (*dims[:2], *given)
    elif len(given) == len(dims) - 1:
        sizes = (dims[0], *given)
    return sizes if fits(sizes, dims) else None  # type: ignore[arg-type]


def _with_given(declared: Mapping[str, Dims | None], given: tuple[int, ...]) -> dict[str, Dims | None]:
    """The first input that the sizes fit takes them, as does every input with its shape or one of its symbols."""
    for dims in sorted(declared.values(), key=is_open, reverse=True):
        if (sizes := _laid_over(dims, given)) is None:
            continue
        symbols = {dim: size for dim, size in zip(dims or (), sizes, strict=False) if isinstance(dim, str)}
        return {
            name: sizes if other == dims else other and [symbols.get(str(dim), dim) for dim in other]
            for name, other in declared.items()
        }
    inputs = ", ".join(f'"{name}" {list(dims or ())}' for name, dims in declared.items())
    raise InputError(f"the input shape {list(given)} fits none of the model's inputs: {inputs}")


def _completed(declared: Mapping[str, Dims | None], example: Mapping[str, list[int]]) -> dict[str, list[int]]:
    symbol = batch_symbol({name: dims for name, dims in declared.items() if dims})
    shapes = {}
    for name, dims in declared.items():
        sizes = list(dims or ())
        if name in example:
            sizes = [dim if isinstance(dim, int) else size for dim, size in zip(sizes, example[name], strict=True)]
        elif sizes and not isinstance(sizes[batch := batch_axis(sizes, symbol)], int):
            sizes[batch] = 1
        if dims is None or is_open(sizes):
            shown = "its shape" if dims is None else f"part of its shape {list(dims)}"
            raise InputError(
                f'the file needs every size, but the input "{name}" leaves {shown} open; '
                "give --input-shape, or samples with --data"
            )
        shapes[name] = [size for size in sizes if isinstance(size, int)]
    return shapes
