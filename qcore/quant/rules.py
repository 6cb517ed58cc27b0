"""What a recipe asks for: formats, and the rules that give them to layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import onnx

from qcore.errors import InputError, suggest
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.quant.formats import STANDARD, NumberFormat
from qcore.quant.spec import Granularity, QuantSpec, Rounding

_SPEC_FIELDS = {field.name for field in fields(QuantSpec)}


@dataclass(frozen=True)
class Format:
    """The parts of a `QuantSpec` that a recipe pins, and how ranges are chosen. The backend fills in the rest."""

    #: False keeps the values in float.
    quantize: bool | None = None
    bits: int | None = None
    #: The number format, by name. A loaded recipe holds the object of any but "int", "e4m3" and "e5m2".
    kind: str | NumberFormat | None = None
    signed: bool | None = None
    symmetric: bool | None = None
    narrow: bool | None = None
    granularity: Granularity | None = None
    block: int | None = None
    power_of_two: bool | None = None
    rounding: Rounding | None = None
    dynamic: bool | None = None
    observer: str | None = None
    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        QuantSpec(
            **{name: value for name, value in self.given().items() if name in ("bits", "block")}
        )  # it checks them
        for low, high in filter(None, (self.input_range, self.output_range)):
            if not -float("inf") < low < high < float("inf"):
                raise InputError(f"a range must be finite and rise, not run from {low} to {high}")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def pinned(self) -> bool:
        """Whether it asks for a particular format, which no automatic decision may then change."""
        return bool(self.given().keys() - {"quantize", "observer"})

    def then(self, later: Format) -> Format:
        """This, overridden by what a later rule gives. To pin a format is to ask for quantization."""
        given = later.given()
        if later.pinned:
            given.setdefault("quantize", True)
        if later.bits and self.kind and later.bits != _defaults(self.kind).get("bits"):  # only integers have any width
            given.setdefault("kind", "int")
        if later.kind not in (None, self.kind):  # what was pinned for one number format does not bind the next
            given = dict.fromkeys(_defaults(later.kind)) | given
        if self.dynamic and (later.input_range or later.output_range):
            given.setdefault("dynamic", False)
        return replace(self, **given)

    def spec(self, base: QuantSpec) -> QuantSpec:
        given = {name: value for name, value in self.given().items() if name in _SPEC_FIELDS}
        if self.kind not in (None, base.kind):
            kept: dict[str, Any] = {"granularity": base.granularity, "power_of_two": base.power_of_two}
            base = QuantSpec(kind=self.kind, **kept | _defaults(self.kind))
        if self.block:
            base = replace(base, granularity="block")
        if self.symmetric is False or (self.bits or 8) < 8:
            base = replace(base, narrow=False)  # a code is too much to give up
        return replace(base, **given)


def _defaults(kind: str | NumberFormat | None) -> dict[str, Any]:
    format = STANDARD.get(kind) if isinstance(kind, str) else kind
    return dict(format.defaults) if format else {}


FLOAT = Format(quantize=False)


@dataclass(frozen=True)
class Rule:
    """Formats for the operations that meet all of its conditions. Later rules override earlier ones."""

    #: Glob patterns for the name of an operation or of its weight.
    name: tuple[str, ...] = ()
    type: tuple[str, ...] = ()
    #: The layers with no other layer before them, or none after them.
    position: Literal["first", "last"] | None = None
    weights: Format = Format()
    activations: Format = Format()
    #: Why, in words, for the report.
    reason: str = ""
    #: Whether the rule may match nothing, as one in a recipe for any model must.
    optional: bool = False
    #: Whether a pass added it. A run that starts over decides such a rule afresh.
    automatic: bool = False


@dataclass(frozen=True)
class RequestedFormat:
    """What the rules ask for one operation."""

    weights: Format = FLOAT
    activations: Format = FLOAT
    reason: str = ""


def remember_origins(graph: Graph) -> None:
    """Note each operation's type and its weights' names, so that rules still find it after the rewrites."""
    origins = dict(graph.annotations.origins)
    weights = {name: [name] for name, tensor in graph.constants.items() if tensor.ndim > 1}
    for operation in graph.walk():
        names = [name for value in operation.inputs for name in weights.get(value, ())]
        if names and operation.kind in ("Transpose", "Reshape", "Cast", "Identity"):
            weights[operation.outputs[0]] = names
        elif names:
            origins.setdefault(operation.name, {"type": operation.kind, "weights": names})
    graph.annotations.origins = origins


def weight_names(graph: Graph, operation: Operation) -> list[str]:
    """The names that an operation's weights had in the model as it was loaded, and then those that they have now."""
    origin = graph.annotations.origins.get(operation.name)
    loaded = origin["weights"] if origin else []
    present = (name for name in operation.inputs if name in graph.constants and graph.constants[name].ndim > 1)
    return list(dict.fromkeys([*loaded, *present]))


def _kinds(graph: Graph, operation: Operation) -> set[str]:
    origin = graph.annotations.origins.get(operation.name)
    original = origin["type"] if origin else operation.kind
    return {operation.kind.casefold(), original.casefold()}


def match(graph: Graph, patterns: Iterable[str], *, required: bool = True) -> list[Operation]:
    """The operations whose name, or whose weight's name, fits a glob pattern. An exact name means only itself."""
    found: dict[Operation, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in graph:
            found[graph[pattern]] = None
            continue
        # Exporters often number their nodes, and keep the module's path only in the weight's name.
        labels = [(label, op) for op in graph.walk() for label in (op.name, *weight_names(graph, op))]
        hits = [operation for label, operation in labels if label == pattern or fnmatchcase(label, pattern)]
        if required and not hits:
            hint = suggest(pattern.strip("*"), dict(labels))
            raise InputError(f'the pattern "{pattern}" matches no layer{hint}')
        found.update(dict.fromkeys(hits))
    return list(found)


def check_rules(graph: Graph, rules: Sequence[Rule]) -> None:
    """Refuse a name or type that matches nothing: it is a mistake that would otherwise pass in silence."""
    kinds = {operation.kind for operation in graph.walk()}
    for rule in (rule for rule in rules if not rule.optional):
        match(graph, rule.name)
        absent = [kind for kind in rule.type if kind.casefold() not in map(str.casefold, kinds)]
        # A list may name operators that this model lacks, as long as they exist and one is there.
        for kind in (kind for kind in absent if len(absent) == len(rule.type) or not onnx.defs.has(kind)):
            raise InputError(f'the model has no operator of type "{kind}"{suggest(kind, kinds)}')


def requested_formats(graph: Graph, rules: Sequence[Rule], layers: set[Operation]) -> dict[Operation, RequestedFormat]:
    operations = graph.walk()
    found = dict.fromkeys(operations, RequestedFormat())
    for rule in rules:
        chosen = match(graph, rule.name, required=False) if rule.name else operations
        kinds = {kind.casefold() for kind in rule.type}
        ends = _end_layers(graph, layers, rule.position) if rule.position else found
        merged: dict[int, tuple[RequestedFormat, RequestedFormat]] = {}
        for operation in chosen:
            if operation in ends and (not kinds or kinds & _kinds(graph, operation)):
                old = found[operation]
                if id(old) not in merged:
                    formats = old.weights.then(rule.weights), old.activations.then(rule.activations)
                    merged[id(old)] = old, RequestedFormat(*formats, rule.reason or old.reason)
                found[operation] = merged[id(old)][1]
    return found


def _end_layers(graph: Graph, layers: set[Operation], position: str) -> set[Operation]:
    forwards = position == "first"
    ends, beyond = set(), set[str]()
    for operation in graph.walk()[:: 1 if forwards else -1]:
        near, far = (operation.reads, operation.outputs)[:: 1 if forwards else -1]
        reached = not beyond.isdisjoint(near)
        if operation in layers and not reached:
            ends.add(operation)
        if reached or operation in layers:
            beyond.update(filter(None, far))
    return ends
