"""The pass that places a quantized source as it was, with its own scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from qcore.builtin.lift.grids import BOUNDED, ends, grid_of, spread_grids, take_grids
from qcore.builtin.lift.weights import take_scales
from qcore.errors import InputError, listing
from qcore.graph.annotations import Grid
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import Port
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import FLOAT, Format, Rule
from qcore.quant.spec import QuantSpec
from qcore.quant.target import Role, Target

Grids = Mapping[str, list[Grid]]

#: Their outputs need no clipping, and some kernels insist on a grid of their own for them.
_SATURATING = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax", "LogSoftmax")
#: What a weight may need beyond a target's usual format: the code -128, or a zero point.
_WIDER = (Format(narrow=False), Format(narrow=False, signed=False, symmetric=False))


@dataclass(frozen=True)
class KeepScales:
    """Give a Q/DQ model's layers the formats, scales and codes that they have in it. It needs no samples.

    - Signed and unsigned codes stand for each other exactly, and a BatchNormalization is folded into the scales.
    - A scale that the target cannot hold is refitted: an activation's to the source's range, a weight's to its values.
    - A value that the target rounds and the source does not is calibrated on the samples. Without any, the operations
      beside it compute in float.
    - A layer that is float or weight-only in the source stays so, unless the target wants the whole graph in integers.
    - Weights are not refitted to the bound for x86 CPUs without VNNI. The summary names those that break it.
    """

    def validate(self, job: Job) -> None:
        if not job.graph.annotations.weight_grids:
            raise InputError(f'the recipe "{job.recipe.name}" keeps the scales of a Q/DQ model, and this one has none')

    def run(self, job: Job) -> None:
        grids = spread_grids(job.graph)
        _place_as_the_source(job, grids)
        wider = [format for format in _WIDER if _can_place(job, format)]
        for layer in job.executor().layers():
            grid = job.graph.annotations.weight_grids.get(layer.name)
            if grid and layer.quantizer:
                job.config.set_input(layer.operation, layer.layout.index, take_scales(layer, grid, wider))
        for quantizer, ports in activation_quantizers(job).items():
            values = dict.fromkeys(port.value(job.graph) for port in ports)
            known = [grid for name in values for grid in grids.get(name, ())]
            is_fixed = quantizer.fixed_range not in (None, *map(ends, known))  # by the target, or by the user
            if known and not is_fixed and not _unknown(job, ports, grids):
                take_grids(quantizer, known + [_spanning(quantizer, job, name) for name in values if name not in grids])


def activation_quantizers(job: Job) -> dict[Quantizer, list[Port]]:
    """Those with static ranges, with their ports."""
    weights = {layer.quantizer for layer in job.executor().layers()}
    return {q: ports for q, ports in job.config.quantizers().items() if q not in weights and not q.spec.dynamic}


def _spanning(quantizer: Quantizer, job: Job, constant: str) -> Grid:
    return grid_of(Quantizer(quantizer.spec).fit(job.graph.constants[constant]))


def _unknown(job: Job, ports: list[Port], grids: Grids) -> list[Port]:
    """The ports whose range only samples can tell."""
    return [port for port in ports if (name := port.value(job.graph)) not in grids and name not in job.graph.constants]


def _place_as_the_source(job: Job, grids: Grids) -> None:
    """The user's own rules come last, and so have the last word."""
    asked, rules, floating = job.recipe.rules, list(_source_rules(job, grids)), set[str]()
    while True:
        job.recipe = replace(job.recipe, rules=(*rules, *asked))
        job.config = job.plan()
        needy = (ports for q, ports in activation_quantizers(job).items() if job.data is None and not q.fixed_range)
        unknown = [port for ports in needy for port in _unknown(job, ports, grids)]
        if not unknown:
            break
        if not (names := {port.operation for port in unknown} - floating):
            value = unknown[0].value(job.graph)
            raise InputError(f'the source has no scale for "{value}", which needs one; give samples with --data')
        floating |= names
        reason = "the source has no scale for its input or output"
        rules.append(Rule(tuple(sorted(names)), activations=FLOAT, reason=reason, automatic=True))
    if layers := [layer.name for layer in job.layers() if layer.name in floating]:
        job.warnings.append(
            f"{job.target.name} needs scales that the source lacks, so {len(layers)} of the layers compute in float "
            f"({listing(layers, 3)}); samples given with --data supply them"
        )


def _source_rules(job: Job, grids: Grids) -> Iterator[Rule]:
    layers, alike = set(job.layers()), defaultdict(list)
    for operation in job.graph.walk():
        rule = Rule(activations=_activation_format(job, operation, grids))
        alike[_layer_rule(job, operation, rule, grids) if operation in layers else rule].append(operation.name)
    return (replace(rule, name=tuple(names), automatic=True) for rule, names in alike.items() if rule != Rule())


def _activation_format(job: Job, operation: Operation, grids: Grids) -> Format:
    """A pinned width gets an integer kernel even where that is estimated to be slower.

    A pinned range has the output rounded even where it could stay in float, as training may rely on the clipping.
    """
    outputs = grids.get(operation.outputs[0], [])
    if not (known := [*outputs, *reversed(grids.get(operation.input(0), ()))]):
        return Format()
    clips = outputs and operation.kind not in (*BOUNDED, *_SATURATING)
    for bits in (known[0]["bits"], 8):
        if _accepts(job.target, Format(bits=bits).spec(job.target.activations), "activations"):
            return Format(bits=bits, output_range=ends(outputs[0]) if clips else None)
    return Format()


def _accepts(target: Target, spec: QuantSpec, role: Role) -> bool:
    try:
        target.require(spec, role)
    except InputError:
        return False
    return True


def _can_place(job: Job, weights: Format) -> bool:
    """A target may take a format for some kernels only, which placement alone can tell."""
    names = tuple(layer.name for layer in job.executor().layers() if layer.quantizer)
    try:
        job.plan(Rule(names, weights=weights))
    except InputError:
        return False
    return True


def _layer_rule(job: Job, layer: Operation, rule: Rule, grids: Grids) -> Rule:
    target, grid = job.target, job.graph.annotations.weight_grids.get(layer.name)
    if grid is None:
        return rule if target.whole_graph else Rule(weights=FLOAT, activations=FLOAT, reason="float in the source")
    own = Format(bits=grid["bits"])
    if any(grid["zero_points"]):  # where a target takes none, its usual width holds narrower codes exactly
        own = replace(own, signed=False, symmetric=False)
    if own.bits != target.weights.bits and _accepts(target, own.spec(target.weights), "weights"):
        rule = replace(rule, weights=own)
    if not target.whole_graph and (grid["stored_only"] or layer.inputs[0] not in grids):
        return replace(rule, activations=FLOAT, reason="weight-only in the source")
    return rule
