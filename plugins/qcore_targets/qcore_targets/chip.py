"""A chip's rules, as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qcore_targets.formats import Formats

#: The bits of each kind of bias; None for a float.
BIAS_BITS = {"float": None, "int32": 32, "int8": 8}

#: The scales of shorter blocks take about as much room as their codes.
_SHORTEST_BLOCK = 16

#: The least and the greatest number, or the words that are allowed.
Limit = tuple[float, float] | tuple[str, ...]


class FixedGrid(NamedTuple):
    """The only grid on which a kernel gives outputs of that many bits."""

    bits: int
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Operators:
    """The table `[operators]`. Fields without a comment are those of `qcore.Target`."""

    layers: frozenset[str] = frozenset()
    float_output: frozenset[str] = frozenset()
    requantizing: frozenset[str] = frozenset()
    same_grid: frozenset[str] = frozenset()
    same_inputs: frozenset[str] = frozenset()
    #: Layers whose weight has one scale, whatever the others have.
    per_tensor: frozenset[str] = frozenset()
    #: Layers whose kernel adds a skip connection to its sum, before that is quantized.
    residual: frozenset[str] = frozenset()
    #: Operators that must not be in a file.
    refused: frozenset[str] = frozenset()
    whole_graph: bool = False
    #: Whether each kernel quantizes its own input, so that other readers of the value get floats.
    inputs_only: bool = False
    #: Whether integer kernels run inside If, Loop and Scan.
    control_flow: bool = False


@dataclass(frozen=True)
class Blocks:
    """The table `[blocks]`, of a runtime that takes only whole blocks of weights."""

    #: The lengths that it takes. Empty: any.
    sizes: tuple[int, ...] = ()
    #: Whether blocks must lie along one of a weight's last two axes.
    last_axes: bool = False
    #: Whether a block must have an even length.
    even: bool = False

    def fitting(self, shape: Sequence[int], axis: int, wanted: int) -> int | None:
        """The block for a weight: the wanted one if it fits, else the next shorter that does, else a longer."""
        if self.last_axes and axis % len(shape) < len(shape) - 2:
            return None
        sizes = [size for size in self.sizes or (wanted, *range(_SHORTEST_BLOCK, wanted)) if shape[axis] % size == 0]
        if self.even:
            sizes = [size for size in sizes if size % 2 == 0]
        return max((size for size in sizes if size <= wanted), default=min(sizes, default=None))


@dataclass(frozen=True)
class Chip:
    name: str
    weights: Formats
    activations: Formats
    #: The formats of weights that float kernels read; None if those must be float.
    weight_only: Formats | None
    bias: str
    operators: Operators
    fusions: Mapping[str, frozenset[str]] = field(default_factory=dict)
    #: By operator, then by the name of an attribute, a constant input or a derived quantity.
    limits: Mapping[str, Mapping[str, Limit]] = field(default_factory=dict)
    grids: Mapping[str, FixedGrid] = field(default_factory=dict)
    #: The least and greatest of each shift, where scales are powers of two.
    shifts: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    max_opset: int | None = None
    blocks: Blocks | None = None
    #: The time of a conversion between integers and floats, whatever its size, in float multiply-adds.
    conversion_cost: float = 0.0
