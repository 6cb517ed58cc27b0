"""A chip's table as a `qcore.Target`."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import qcore
from qcore.errors import listing
from qcore.quant import Format, Port, RequestedFormat
from qcore_targets import limits
from qcore_targets.chip import BIAS_BITS, Chip
from qcore_targets.fallbacks import ChipCosts, fallback_formats
from qcore_targets.residuals import fuse_residuals
from qcore_targets.shifts import fit_shifts

log = logging.getLogger(__name__)

Requests = Mapping[qcore.Operation, RequestedFormat]
#: A quarter of int32: the bias may yet be corrected, and the sum is added to it.
_BIAS_ROOM = 2.0**29


def naming(names: list[str]) -> str:
    """The first few names, and a count of the rest."""
    return listing((f'"{name}"' for name in names), 3)


def _default_recipe(chip: Chip) -> str:
    if not chip.operators.whole_graph:
        return ""
    return "int8-npu-per-tensor" if chip.weights.default.granularity == "tensor" else "int8-npu"


@dataclass(frozen=True, kw_only=True)
class ChipTarget(qcore.Target):
    chip: Chip
    #: Placement runs many times in one job, and each obstacle is worth one warning.
    _warned: set[str] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def of(cls, chip: Chip) -> Self:
        operators = chip.operators
        return cls(
            chip.name,
            weights=chip.weights.default,
            activations=chip.activations.default,
            layers=operators.layers,
            float_output=operators.float_output,
            fusions=chip.fusions,
            requantizing=operators.requantizing,
            same_grid=operators.same_grid,
            integer_bias=chip.bias != "float",
            bias_bits=BIAS_BITS[chip.bias] or 32,
            whole_graph=operators.whole_graph,
            costs=ChipCosts.of(chip),
            max_opset=chip.max_opset,
            fallbacks=fallback_formats(chip),
            passes=("partitions",),
            same_inputs=operators.same_inputs,
            recipe=_default_recipe(chip),
            chip=chip,
        )

    def check(self, spec: qcore.QuantSpec, role: Literal["weights", "activations"]) -> None:
        chip = self.chip
        if role == "weights" and chip.weight_only and not chip.weight_only.refusal(spec):
            return  # `adjust` sees which kernel reads it
        formats = chip.weights if role == "weights" else chip.activations
        if role == "weights" and chip.weight_only and spec.bits not in formats.allowed("bits"):
            formats = chip.weight_only  # it comes nearer
        if rule := formats.refusal(spec):
            raise qcore.InputError(f"{self.name} takes {role} {rule}")

    def obstacle(self, graph: qcore.Graph, operation: qcore.Operation) -> str | None:
        reason = limits.obstacle(self.chip, graph, operation)
        return reason or (limits.hazard(graph, operation) if self.whole_graph else None)

    def weight_spec(self, graph: qcore.Graph, operation: qcore.Operation, spec: qcore.QuantSpec) -> qcore.QuantSpec:
        # The output channels of a grouped ConvTranspose do not lie along the axis where a runtime looks for them.
        scattered = operation.kind == "ConvTranspose" and limits.grouping(graph, operation) != "none"
        no_axis = (self.max_opset or 13) < 13
        if spec.granularity == "channel" and (scattered or no_axis or operation.kind in self.chip.operators.per_tensor):
            return replace(spec, granularity="tensor", groups=1)
        return replace(spec, groups=1)

    def adjust(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        self._warn(graph, config, requested)
        for port, quantizer in config.items():
            operation = graph[port.operation]
            if port.side == "output":
                self._adjust_output(config, port, operation, quantizer)
            elif port.value(graph) not in graph.constants:
                continue
            elif config.mode(graph, operation) == "weight-only":
                self._adjust_stored(config, port, operation, requested[operation])
                self._fit_blocks(graph, config, port)
            elif operation.kind in self.layers:
                self._check_weight(operation, quantizer.spec, requested[operation].weights)
        fuse_residuals(self.chip, graph, config, requested)

    def constrain(self, graph: qcore.Graph, config: qcore.QuantConfig) -> None:
        if self.chip.shifts:
            fit_shifts(self.chip, graph, config)
        if not self.integer_bias:
            return
        for layer in graph.walk():
            data, weight, bias = config.input(layer, 0), config.input(layer, 1), graph.constant(layer, 2)
            # Calibration makes this room only behind 8-bit inputs.
            if layer.kind in self.layers and data and weight and bias is not None and data.spec.bits > 8:
                assert data.scale is not None
                assert weight.scale is not None
                least = bias.abs().to(weight.scale.device) / (float(data.scale) * _BIAS_ROOM)
                weight.widen(least)

    def _warn(self, graph: qcore.Graph, config: qcore.QuantConfig, requested: Requests) -> None:
        """Say, before anything is calibrated, what the recipe wants in integers and the chip cannot run so."""
        found = defaultdict(list)
        fused = {member for operation in requested for member in config.fused(graph, operation)}
        for operation, request in requested.items():
            if not request.activations.quantize or operation in fused or operation.name in self._warned:
                continue
            mode = config.mode(graph, operation)
            if mode == "weight-only" and operation.kind != "Gather":
                found[config.reasons[operation.name]].append(operation.name)
            elif mode == "float" and self.whole_graph and self._splits_region(graph, config, operation):
                reason = config.reasons.get(operation.name) or self.obstacle(graph, operation)
                found[reason or f"its table has no integer kernel for {operation.kind} here"].append(operation.name)
        for reason, names in found.items():
            log.warning("%s cannot run %s in integers: %s", self.name, naming(names), reason)
            self._warned.update(names)

    def _splits_region(self, graph: qcore.Graph, config: qcore.QuantConfig, operation: qcore.Operation) -> bool:
        """Whether it computes on what an integer kernel gave, which on an NPU means a trip to another processor."""
        return operation.kind not in ("Shape", "Size") and any(config.source(graph, name) for name in operation.inputs)

    def _adjust_output(
        self, config: qcore.QuantConfig, port: Port, operation: qcore.Operation, quantizer: qcore.Quantizer
    ) -> None:
        grid, spec = self.chip.grids.get(operation.kind), quantizer.spec
        if self.chip.operators.inputs_only:
            config.set(port, None)
        elif grid and grid.bits == spec.bits:
            fixed = (spec.lowest - grid.zero_point) * grid.scale, (spec.highest - grid.zero_point) * grid.scale
            if quantizer.fixed_range not in (None, fixed):
                raise qcore.InputError(
                    f'{self.name} gives the {spec} output of "{operation.name}" only the range {fixed[0]:g} to '
                    f"{fixed[1]:g}"
                )
            quantizer.fixed_range = fixed

    def _adjust_stored(
        self, config: qcore.QuantConfig, port: Port, operation: qcore.Operation, request: RequestedFormat
    ) -> None:
        """The weight of a float kernel stays float, unless the runtime can decode it."""
        formats, quantizer = self.chip.weight_only, config.input(operation, port.position)
        assert quantizer is not None
        rule = formats.refusal(quantizer.spec) if formats else "in float"
        if rule is None:
            return
        refusal = f"{self.name} takes the weights of a layer with float activations {rule}"
        if request.weights.pinned and not request.activations.quantize and operation.kind != "Gather":
            raise qcore.InputError(f'{refusal}; the recipe asks for {quantizer.spec} in "{operation.name}"')
        config.set(port, None)
        if operation.kind == "Gather":
            config.reasons[operation.name] = refusal

    def _fit_blocks(self, graph: qcore.Graph, config: qcore.QuantConfig, port: Port) -> None:
        """Where the runtime cannot take a weight in these blocks: other blocks, else a scale a channel, else float."""
        blocks, formats = self.chip.blocks, self.chip.weight_only
        quantizer = config.input(port.operation, port.position)
        if not (blocks and formats and quantizer) or quantizer.spec.granularity != "block":
            return
        spec, shape = quantizer.spec, graph.constants[port.value(graph)].shape
        if (size := blocks.fitting(shape, spec.axis, spec.block)) == spec.block:
            return
        config.reasons[port.operation] = f"{self.name} takes no blocks of {spec.block} in a weight of {list(shape)}"
        if size:
            quantizer.spec = replace(spec, block=size)
        elif "channel" in formats.allowed("granularity"):
            layout = next(w for w in qcore.Executor(graph).weights(graph[port.operation]) if w.index == port.position)
            quantizer.spec = replace(spec, granularity="channel", axis=layout.axis, groups=layout.groups)
        else:
            config.set(port, None)

    def _check_weight(self, layer: qcore.Operation, spec: qcore.QuantSpec, request: Format) -> None:
        if rule := self.chip.weights.refusal(spec):
            raise qcore.InputError(f"{self.name} takes the weights of an integer layer {rule}")
        if request.granularity not in (None, spec.granularity):
            raise qcore.InputError(
                f'{self.name} takes the weight of "{layer.name}" per {spec.granularity}, not per {request.granularity}'
            )
