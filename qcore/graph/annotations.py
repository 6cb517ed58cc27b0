"""What one step of a run notes about a graph, for a later one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict


class Origin(TypedDict):
    """An operation as it was loaded."""

    type: str
    weights: list[str]


class Exact(TypedDict):
    """The operator that an operation stands in for."""

    type: str
    domain: str
    attributes: dict[str, Any]


class Grid(TypedDict):
    """The values that a quantized source rounds an activation to."""

    bits: int
    scale: float
    #: The number of codes below that of zero.
    offset: int


class WeightGrid(TypedDict):
    """How a quantized source stores a weight. Each list has an entry for each output channel."""

    bits: int
    scales: list[float]
    #: Counted from the middle code.
    zero_points: list[float]
    #: The largest size of a weight, which tells what a later rewrite has multiplied the channel by.
    peaks: list[float]
    #: Whether the source decodes it for a float kernel.
    stored_only: bool


@dataclass
class Annotations:
    """They are saved with a run. Copies of a graph share the values, so assign a field, and never edit its value."""

    #: By the name of an operation with weights, so that a recipe's rules still find it after the rewrites.
    origins: dict[str, Origin] = field(default_factory=dict)
    #: By the name of an operation that only approximates another.
    approximated: dict[str, Exact] = field(default_factory=dict)
    #: Each input's shape, for a file that needs every size.
    fixed_shapes: dict[str, list[int]] = field(default_factory=dict)
    #: Whether the model was ended before its own outputs.
    was_cut: bool = False
    #: What was cut off, as an ONNX model in base64, if it only decodes the new outputs.
    tail: str | None = None
    #: Of a model that was float16, the operations that it ran in float32; None for any other.
    float32_operations: list[str] | None = None
    #: The inputs that were zero in every sample.
    always_zero: list[str] = field(default_factory=list)
    #: The operations that hold the grids of integer inputs and outputs.
    borders: list[str] = field(default_factory=list)
    #: What follows an ONNX file's name in that of its file of weights.
    weights_ending: str = ".data"
    #: The frontend whose operators run the model's own code between the layers, if it was not traced.
    untraced_by: str = ""
    #: The recipe that this model gets unless the user names one, in place of the backend's default.
    recipe: str = ""
    #: Of a source that was quantized already: by value, each grid that it was rounded to.
    grids: dict[str, list[Grid]] = field(default_factory=dict)
    #: Likewise, by the name of a layer.
    weight_grids: dict[str, WeightGrid] = field(default_factory=dict)
