"""Checking a Q/DQ file against a chip's table, without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

import qcore
from qcore.onnx import Lifted, QdqReader
from qcore.pipeline import Findings
from qcore_targets import limits
from qcore_targets.chip import BIAS_BITS, Chip
from qcore_targets.formats import Formats
from qcore_targets.residuals import find_residuals
from qcore_targets.shifts import broken_shifts, output_quantizer
from qcore_targets.target import naming

#: The name of an operation, and the rule that it breaks.
Faults = Iterator[tuple[str, str]]


def check_file(chip: Chip, file: qcore.Graph) -> Findings:
    """A sentence for each rule that a file breaks, and remarks on what is allowed but slow."""
    lifted = QdqReader(file).lift()
    graph, config = lifted.graph, lifted.config
    faults = [*lifted.faults, *_refused(chip, file), *_formats(chip, lifted)]
    layouts = qcore.Executor(graph).weights
    layers = [operation for operation in graph.walk() if any(w.data is not None for w in layouts(operation))]
    integer = [layer for layer in layers if _is_integer(lifted, layer, layouts(layer)[0])]
    for layer in integer:
        faults += [(layer.name, rule) for rule in _layer_rules(chip, lifted, layer, layouts(layer)[0])]
    faults += [*_grids(chip, lifted), *_other_limits(chip, lifted)]
    if all(q.spec.power_of_two and q.spec.granularity == "tensor" for q in config.quantizers()):
        faults += broken_shifts(chip, graph, config)
    slow = [
        (adder.name, "the residual input is float, so the layer before it cannot give integers")
        for _, adder, skip in find_residuals(chip, graph, config)
        if not config.input(adder, skip) and not config.input(adder, 1 - skip)
    ]
    count = f"{len(integer)} of {len(layers)} layers have a quantized input and weight."
    return Findings(sentences(faults), [count, *sentences(slow)])


def sentences(faults: Iterable[tuple[str, str]]) -> list[str]:
    """Each rule once, with the operations that break it."""
    names = defaultdict[str, dict[str, None]](dict)
    for name, rule in faults:
        names[rule][name or "an unnamed node"] = None
    return [f"{rule} (at {naming(list(where))})" for rule, where in names.items()]


def _is_integer(lifted: Lifted, layer: qcore.Operation, layout: qcore.WeightInput) -> bool:
    return bool(lifted.config.input(layer, layout.index) and lifted.config.input(layer, layout.data or 0))


def _refused(chip: Chip, file: qcore.Graph) -> Faults:
    if chip.max_opset and file.opset > chip.max_opset:
        yield file.name, f"{chip.name} reads opsets up to {chip.max_opset}, not {file.opset}"
    for operation in file.walk():
        runtime_only = operation.domain == "com.microsoft" and operation.type.startswith(("QLinear", "QGemm"))
        if operation.kind in chip.operators.refused or (runtime_only and chip.operators.refused):
            yield operation.name, f"{chip.name} does not read {operation.kind}"


def _formats(chip: Chip, lifted: Lifted) -> Faults:
    graph, config = lifted.graph, lifted.config
    for port, quantizer in config.items():
        operation = graph[port.operation]
        formats: Formats | None = chip.activations
        role = "activations"
        if port.value(graph) in graph.constants:
            if config.mode(graph, operation) == "weight-only" or (
                operation.kind in chip.operators.layers and not config.input(operation)
            ):
                formats, role = chip.weight_only, "the weights of a layer with float activations"
            elif operation.kind in chip.operators.layers or quantizer.spec.granularity != "tensor":
                formats, role = chip.weights, "weights"
        if rule := _refusal(formats, quantizer) if formats else "in float":
            yield port.operation, f"{chip.name} takes {role} {rule}"
        spec, weight = quantizer.spec, graph.constants.get(port.value(graph))
        blocks = chip.blocks if spec.granularity == "block" else None
        if blocks and weight is not None and blocks.fitting(weight.shape, spec.axis, spec.block) != spec.block:
            yield port.operation, f"{chip.name} takes no blocks of {spec.block} in a weight of {list(weight.shape)}"


def _other_limits(chip: Chip, lifted: Lifted) -> Faults:
    """Operators without weights that lie between quantizers, and so are meant for the chip."""
    graph, config = lifted.graph, lifted.config
    for operation in graph.walk():
        between = operation.kind in chip.operators.requantizing and config.input(operation) and config.output(operation)
        if between and chip.operators.whole_graph and (reason := limits.obstacle(chip, graph, operation)):
            yield operation.name, reason


def _refusal(formats: Formats, quantizer: qcore.Quantizer) -> str | None:
    """A file shows only the type that holds the codes, so the widest allowed format of that type is assumed."""
    spec = quantizer.spec
    floor = {4: 0, 8: 4 * formats.stored, 16: 8}[spec.bits]
    bits = max((bits for bits in formats.allowed("bits") if floor < bits <= spec.bits), default=spec.bits)
    if spec.kind == "int":
        narrow = all(formats.allowed("narrow"))
        spec = replace(spec, bits=bits, narrow=narrow, rounding=formats.allowed("rounding")[0])
        # Unsigned codes in a wider type have their middle elsewhere.
        if not spec.signed and quantizer.zero_point is not None:
            spec = replace(spec, symmetric=bool((quantizer.zero_point == 1 << (bits - 1)).all()))
    if rule := formats.refusal(spec):
        return rule
    if quantizer.codes is not None and quantizer.codes.numel() and spec.kind == "int":
        low, high = quantizer.codes.float().aminmax()
        if low < spec.lowest or high > spec.highest:
            return f"with codes from {spec.lowest} to {spec.highest}"
    return None


def _layer_rules(chip: Chip, lifted: Lifted, layer: qcore.Operation, layout: qcore.WeightInput) -> Iterator[str]:
    graph, config = lifted.graph, lifted.config
    if layer.kind not in chip.operators.layers:
        yield f"{chip.name} has no integer kernel for {layer.kind}"
        return
    if reason := limits.obstacle(chip, graph, layer):
        yield reason
        return
    data, weight = config.input(layer, 0), config.input(layer, 1)
    assert data is not None
    assert weight is not None
    if weight.spec.granularity == "channel":
        if layer.kind in chip.operators.per_tensor:
            yield f"{chip.name} takes the weight of a {layer.kind} per tensor"
        elif weight.spec.axis % graph.constants[layer.inputs[1]].ndim != layout.axis:
            yield "a weight's scales must lie along its output channels"
            return
    if layer.kind not in chip.operators.float_output and not output_quantizer(chip, graph, config, layer):
        yield f"on {chip.name} the output of a {layer.kind} must be quantized, at once or after an activation it fuses"
    if layer.input(2) and (rule := _bias_rule(chip, lifted.biases.get(layer.name), data, weight)):
        yield rule


def _bias_rule(
    chip: Chip, bias: tuple[int, torch.Tensor] | None, data: qcore.Quantizer, weight: qcore.Quantizer
) -> str | None:
    integer = data.spec.kind == weight.spec.kind == "int" and weight.spec.granularity != "block"
    wanted, found = BIAS_BITS[chip.bias] if integer else None, bias[0] if bias else None
    if wanted != found:
        return f"{chip.name} takes a bias in {chip.bias}, not in {f'int{found}' if found else 'float'}"
    if bias is None or data.scale is None or weight.scale is None or data.scale.ndim:
        return None
    product = data.scale * weight.scale
    if bias[1].numel() not in (1, product.numel()) and product.ndim:
        return "a bias must have as many scales as its weight"
    shift = (bias[1].flatten() / product).log2()
    if wanted == 32:
        return None if shift.abs().max() < 1e-4 else "an int32 bias must have the scale input scale × weight scale"
    if (shift - shift.round()).abs().max() > 1e-4:
        return "a narrow bias must have the scale input scale × weight scale × a power of two"
    highest = chip.shifts.get("bias", (0, torch.inf))[1]
    return f"{chip.name} shifts a bias by at most {highest} bits" if shift.max().round() > highest else None


def _grids(chip: Chip, lifted: Lifted) -> Faults:
    """Operators that cannot change a value's grid, or that give only one."""
    graph, config = lifted.graph, lifted.config
    for operation in graph.walk():
        output, fixed = config.output(operation), chip.grids.get(operation.kind)
        inputs = [q for index in range(len(operation.inputs)) if (q := config.input(operation, index))]
        if operation.kind in chip.operators.same_inputs and len({tuple(_grid(quantizer)) for quantizer in inputs}) > 1:
            yield operation.name, f"on {chip.name} the inputs of a {operation.kind} must share one scale"
        if output is None or not inputs:
            continue
        # A runtime with float kernels converts between grids by itself.
        strict = chip.operators.whole_graph and operation.kind in chip.operators.same_grid
        if strict and any(_grid(quantizer) != _grid(output) for quantizer in inputs):
            yield operation.name, f"on {chip.name} the inputs and output of a {operation.kind} must share one scale"
        if fixed and output.spec.bits == fixed.bits and _grid(output) != _grid_of(fixed.scale, fixed.zero_point):
            grid = f"the scale {fixed.scale:g} and the zero point {fixed.zero_point}"
            yield operation.name, f"on {chip.name} a {fixed.bits}-bit {operation.kind} must give {grid}"


def _grid(quantizer: qcore.Quantizer) -> list[float]:
    parts = (part for part in (quantizer.scale, quantizer.zero_point) if part is not None)
    return torch.cat([part.flatten() for part in parts]).tolist()


def _grid_of(scale: float, zero_point: int) -> list[float]:
    return torch.tensor([scale, zero_point], dtype=torch.float32).tolist()
