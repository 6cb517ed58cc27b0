"""A runtime's rules, as a table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.quant.config import QuantConfig
from qcore.quant.costs import Costs
from qcore.quant.formats import STANDARD, NumberFormat
from qcore.quant.rules import RequestedFormat, Rule
from qcore.quant.spec import QuantSpec

Role = Literal["weights", "activations"]


@dataclass(frozen=True)
class Target:
    """Which operators a runtime has integer kernels for, and in which formats. Operators are named by their `kind`.

    A subclass overrides the methods for what a table cannot say.
    """

    name: str
    #: The formats that a recipe's choices are laid over. Placement sets each weight's axis.
    weights: QuantSpec = field(default=QuantSpec(narrow=True, granularity="channel"))
    activations: QuantSpec = field(default=QuantSpec(signed=False, symmetric=False))
    #: Operators with weights that have a kernel for static ranges.
    layers: frozenset[str] = frozenset({"Conv", "Gemm", "MatMul"})
    #: Those whose kernel can give a float output.
    float_output: frozenset[str] = frozenset()
    #: Operators with weights that have a kernel for ranges taken at run time.
    dynamic: frozenset[str] = frozenset()
    #: For an operator, the activations that its kernel applies before the output is quantized.
    fusions: Mapping[str, frozenset[str]] = field(default_factory=dict)
    #: Operators without weights whose inputs and output each have a grid of their own.
    requantizing: frozenset[str] = frozenset()
    #: Operators without weights whose inputs and output are on one grid.
    same_grid: frozenset[str] = frozenset()
    integer_bias: bool = True
    #: Below 32, a bias is stored in this many bits and shifted left into the accumulator.
    bias_bits: int = 32
    #: Whether every supported operator is quantized, as an NPU needs; else only those between two integer layers.
    whole_graph: bool = False
    #: Whether the model's float inputs and outputs get quantizers, whatever their neighbours do.
    integer_io: bool = False
    #: Whether a layer computes in float where `costs` say that integer kernels would be slower.
    only_if_faster: bool = False
    costs: Costs = field(default_factory=Costs)
    #: The newest opset that the runtime reads.
    max_opset: int | None = None
    #: The names of the number formats that its files can hold.
    formats: frozenset[str] = frozenset(STANDARD)
    #: Whether only weights are stored as codes, whatever a recipe asks of the activations.
    weight_only: bool = False
    #: By name, the formats that step-back and the search may move a layer to, the most accurate last.
    #: Empty: any of the usual ones that it can express.
    fallbacks: Mapping[str, Rule] = field(default_factory=dict)
    #: Passes that every recipe gets. With "fix-shapes", the writer has the inputs' sizes from `with_fixed_shapes`.
    passes: tuple[str, ...] = ()
    #: The oldest opset that its passes and its writer read.
    min_opset: int = 0
    #: Those of the `requantizing` operators whose inputs share one grid, while the output has its own.
    same_inputs: frozenset[str] = frozenset()
    #: Whether the runtime builds the model itself from its parameters, so that no pass may add an operation or a bias.
    fixed_graph: bool = False
    #: The default recipe, if it is not that of the backend's entry.
    recipe: str = ""

    def stores(self, format: NumberFormat, role: Role) -> bool:
        """Whether the backend's files can hold a number format."""
        return format.name in self.formats

    def require(self, spec: QuantSpec, role: Role) -> None:
        """Refuse a number format that cannot be stored, by its name, and then whatever `check` refuses."""
        if not self.stores(spec.format, role):
            raise InputError(f'the backend {self.name} cannot store {role} in the format "{spec.format.name}"')
        if self.weight_only and role == "activations":
            raise InputError(f"the backend {self.name} stores only weights as codes, not activations in {spec}")
        self.check(spec, role)

    def check(self, spec: QuantSpec, role: Role) -> None:
        """Raise an `InputError`, with the rule that it breaks, for a format that the runtime cannot express."""

    def obstacle(self, graph: Graph, operation: Operation) -> str | None:
        """Why this operation, though of a supported kind, has no integer kernel; None if it has one."""
        return None

    def prefers_dynamic(self, operation: Operation) -> bool:
        """Whether a layer whose input is float takes ranges at run time, where the recipe leaves that open."""
        return operation.kind in self.dynamic

    def weight_spec(self, graph: Graph, operation: Operation, spec: QuantSpec) -> QuantSpec:
        """The format of the weight of a layer that runs on an integer kernel."""
        return spec

    def adjust(self, graph: Graph, config: QuantConfig, requested: Mapping[Operation, RequestedFormat]) -> None:
        """Edit a fresh placement, whose quantizers have no scales yet, or refuse what the recipe asks of a layer."""

    def constrain(self, graph: Graph, config: QuantConfig) -> None:
        """Bring calibrated scales within what the runtime allows."""
