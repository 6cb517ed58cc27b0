"""Giving quantizers to the inputs and outputs of a graph, by a target's rules and a recipe's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from qcore.builtin.place.regions import Regions, Sets
from qcore.errors import InputError
from qcore.execute.layer import Layer
from qcore.graph import paging
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import Port, QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import Format, Rule, requested_formats
from qcore.quant.spec import QuantSpec

#: What the nodes that decode one stored weight take in a file.
_DECODING_BYTES = 96
#: Where an axis cuts blocks shorter than this, their scales take about as much room as the codes.
_SHORTEST_BLOCK = 16


def place(job: Job, rules: Sequence[Rule]) -> QuantConfig:
    """A config whose quantizers have their formats but no scales yet. The job is left as it is."""
    graph, target, layers = job.graph, job.target, set(job.layers())
    requests = requested_formats(graph, rules, layers)
    if target.integer_io:  # an app relies on the types at the borders, so no step of a search changes them
        general = requested_formats(graph, [rule for rule in rules if not rule.name], layers)
        requests |= {graph[name]: general[graph[name]] for name in graph.annotations.borders if name in graph}
    regions = Regions(job, requests)
    config = QuantConfig(integer_bias=target.integer_bias, bias_bits=target.bias_bits)
    _place_static(regions, config)
    for operation in regions.operations:
        if operation in regions.dynamic:
            spec = replace(requests[operation].activations, dynamic=True).spec(target.activations)
            target.require(spec, "activations")
            config.set_input(operation, regions.data_inputs(operation)[0], Quantizer(spec))
        for layout in regions.layouts(operation):
            config.set_input(operation, layout.index, _weight_quantizer(regions, Layer(graph, operation, layout)))
        if reason := _reason(regions, config, operation):
            config.reasons[operation.name] = reason
    _tie_shared_weights(regions, config)
    if target.integer_io:
        _place_io(regions, config)
    target.adjust(graph, config, requests)
    return config


def _place_static(regions: Regions, config: QuantConfig) -> None:
    graph, target = regions.graph, regions.target
    uses: list[tuple[Port, Format]] = []
    grids = Sets[str]()
    for operation, chain in regions.static.items():
        requested, tail = regions.requests[operation].activations, regions.tail(operation)
        ports = [Port(operation.name, "input", index) for index in regions.data_inputs(operation)]
        uses += [(port, requested) for port in ports]
        if operation.kind in target.same_inputs:
            grids.join(*(port.value(graph) for port in ports))
        if regions.quantizes_output(operation):
            own = regions.requests[tail].activations
            requested = replace(requested, output_range=own.output_range or requested.output_range)
            for index, name in enumerate(tail.outputs):
                if regions.is_float32(name):
                    uses.append((Port(tail.name, "output", index), requested))
                    if operation.kind in target.same_grid:
                        grids.join(*(port.value(graph) for port in ports), name)
        config.reasons.update((member.name, f'fused into "{operation.name}"') for member in chain)
    shared = defaultdict(list)
    for port, requested in uses:
        spec = requested.spec(target.activations)
        if spec.granularity != "tensor":
            raise InputError(
                f'"{port.operation}" asks for static activations per {spec.granularity}; they have one scale'
            )
        target.require(spec, "activations")
        shared[grids.find(port.value(graph)), spec.dtype].append((port, requested, spec))
    default = _default_observer(regions)
    for members in shared.values():
        # A value is made as wide as its widest reader wants it. Only a layer that wants less rounds it again.
        widest = max((spec for _, _, spec in members), key=lambda spec: spec.bits)
        quantizers: dict[QuantSpec, Quantizer] = {}
        for port, requested, spec in members:
            spec = spec if port.side == "input" and regions.layouts(graph[port.operation]) else widest
            quantizer = quantizers.setdefault(spec, Quantizer(spec, observer=default or "minmax"))
            if requested.observer and requested.observer != default:
                quantizer.observer = requested.observer
            if len(members) == 1 and port.value(graph) in graph.constants:  # to clip it would bias a whole channel
                quantizer.observer = "minmax"
            fixed = requested.input_range if port.side == "input" else requested.output_range
            quantizer.fixed_range = fixed or quantizer.fixed_range
            config.set(port, quantizer)


def _default_observer(regions: Regions) -> str | None:
    """The one that most operations ask for. Where two meet at a value, the other was asked for on purpose."""
    asked = [requested.activations.observer for requested in regions.requests.values()]
    return max(dict.fromkeys(asked), key=asked.count, default=None)


def _weight_quantizer(regions: Regions, layer: Layer) -> Quantizer | None:
    operation, layout, weight = layer.operation, layer.layout, layer.weight
    requested = regions.requests[operation].weights
    if not requested.quantize:
        return None
    spec = requested.spec(regions.target.weights)
    if spec.dynamic:
        raise InputError("weights cannot have dynamic ranges; put dynamic = true under activations")
    if spec.granularity == "block" and (axis := _block_axis(layer, spec)) is not None:
        spec = replace(spec, axis=axis)
    else:
        granularity = "channel" if spec.granularity == "block" else spec.granularity
        spec = replace(spec, granularity=granularity, axis=layout.axis, groups=layout.channel_groups)
    integer = operation in regions.static or operation in regions.dynamic
    if integer:
        spec = regions.target.weight_spec(regions.graph, operation, spec)
    regions.target.require(spec, "weights")
    scales = weight.shape[layout.axis] * layout.channel_groups if spec.granularity == "channel" else 1
    if weight.dtype != torch.float32:
        regions.reasons[operation] = f"its weight is {str(weight.dtype).removeprefix('torch.')}"
    elif not _is_finite(weight):
        if integer:
            raise InputError(f'the weight of "{operation.name}" holds NaN or infinity')
        regions.reasons[operation] = "its weight holds NaN or infinity"
    elif not (integer or requested.pinned) and weight.numel() * 3 < scales * 4 + _DECODING_BYTES:
        regions.reasons[operation] = "its weight is too small to gain from integers"
    else:
        return Quantizer(spec, observer=requested.observer or "minmax")
    return None


def _is_finite(weight: torch.Tensor) -> bool:
    bounds = weight.aminmax()
    paging.release(weight)
    return all(bound.isfinite() for bound in bounds)


def _block_axis(layer: Layer, spec: QuantSpec) -> int | None:
    """The axis that blocks run along. None for a table or a short axis, unless the format has nothing but blocks."""
    always, shape = "block" in spec.format.defaults, layer.weight.shape
    if layer.layout.data is None or len(shape) < 2:
        return len(shape) - 1 if always else None
    return layer.feature_axis if always or shape[layer.feature_axis] >= min(spec.block, _SHORTEST_BLOCK) else None


def _tie_shared_weights(regions: Regions, config: QuantConfig) -> None:
    """Where one reader of a weight needs the pair bound, all take it: with equal codes the weight is stored once."""
    readers = defaultdict(list)
    for operation in regions.operations:
        for layout in regions.layouts(operation):
            if quantizer := config.input(operation, layout.index):
                memory = regions.graph.constants[operation.inputs[layout.index]].data_ptr()
                readers[memory, replace(quantizer.spec, pair_bound=False, axis=0)].append(quantizer)
    for quantizers in readers.values():
        if any(quantizer.spec.pair_bound for quantizer in quantizers):
            for quantizer in quantizers:
                quantizer.spec = replace(quantizer.spec, pair_bound=True)


def add_borders(graph: Graph) -> None:
    """For integer inputs and outputs: an Identity at each, to hold its grid whatever the layer beside it does."""
    borders = graph.annotations.borders = [name for name in graph.annotations.borders if name in graph]
    done = {value for name in borders for value in (*graph[name].inputs, *graph[name].outputs)}
    for name, kind in graph.inputs.items():
        if kind.dtype == torch.float32 and name not in done and graph.consumers(name):
            graph.replace_uses(name, inner := graph.unique_name(f"{name}_decoded"))
            borders.append(graph.add("Identity", [name], [inner], before=graph.operations[0]).name)
    for name, kind in graph.outputs.items():
        if kind.dtype == torch.float32 and name not in done and (producer := graph.producer(name)):
            graph.replace_uses(name, inner := graph.unique_name(f"{name}_float"))
            graph.rewire(producer, outputs=(inner if value == name else value for value in producer.outputs))
            borders.append(graph.add("Identity", [inner], [name]).name)


def _place_io(regions: Regions, config: QuantConfig) -> None:
    """A border shares the grid of an integer neighbour, so that nothing is converted between them."""
    graph = regions.graph
    for border in (graph[name] for name in graph.annotations.borders if name in graph):
        (inner,), (outer,) = border.inputs, border.outputs
        readers = (config.input(op, op.inputs.index(outer)) for op in graph.consumers(outer) if op in regions.static)
        quantizer = config.source(graph, inner) or next(filter(None, readers), Quantizer(regions.target.activations))
        config.set_input(border, 0, quantizer)
        config.set_output(border, 0, quantizer)


def _reason(regions: Regions, config: QuantConfig, operation: Operation) -> str | None:
    requested, layouts = regions.requests[operation], regions.layouts(operation)
    if operation in regions.static:
        usual = "it has an integer kernel" if layouts else "its neighbours are integer"
    elif operation in regions.dynamic and requested.activations.dynamic:
        usual = "the recipe asks for ranges taken at run time"
    elif operation in regions.dynamic:
        usual = "its input is float, so ranges taken at run time are as fast and more accurate"
    elif operation in regions.reasons:
        return regions.reasons[operation]
    elif not layouts:
        return None if requested.activations.quantize else requested.reason
    elif layouts[0].data is None and config.input(operation, layouts[0].index):
        usual = "it is a table, read a row at a time"
    else:
        usual = f"the recipe keeps its {'activations' if requested.weights.quantize else 'weights'} in float"
    return requested.reason or usual
