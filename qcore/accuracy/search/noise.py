"""The noise that each quantizer adds to the outputs, and that other formats would, from one sweep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qcore.accuracy.search.reformat import repeat_passes
from qcore.accuracy.sensitivity import output_noise
from qcore.errors import InputError
from qcore.execute.samples import Samples
from qcore.graph.deferred import stored
from qcore.graph.operation import Operation
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.job import Job
from qcore.plugin.entries import PassEntry
from qcore.quant.config import Port, QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import Rule
from qcore.quant.spec import QuantSpec

#: The first opset with integers of 4 and of 16 bits.
_OPSET_OF_OTHER_WIDTHS = 21
_SAMPLED_WEIGHTS = 1 << 14
_SHARES = (1.1, 1.0, 0.9, 0.8, 0.7)


class Noise:
    """Shares of the outputs' signal. `plans` holds, by step, the config in which every layer that can has taken it."""

    def __init__(
        self, job: Job, steps: Mapping[str, Rule], samples: Samples, evaluation: Evaluation, corrected: Collection[str]
    ) -> None:
        self._job, executor = job, job.executor(quantized=False)
        self.weight_ports = {Port(layer.name, "input", layer.layout.index) for layer in executor.layers()}
        self.plans = {name: plan for name, rule in steps.items() if (plan := _plan(job, rule)) is not None}
        self._rounding_errors: dict[tuple[Port, QuantSpec], float] = {}
        others = self._alternatives()
        configs = [job.config.copy(), *others.values()]
        for config in configs:  # the sweep only asks which layers have one
            config.corrections = dict.fromkeys(corrected, torch.zeros(()))
        feeds = job.progress(samples, "ranking the layers")
        present, *rest = job.team.agree(output_noise(executor, configs, feeds, evaluation))
        self.present: dict[Port, float] = defaultdict(float, present)
        self._measured = {
            (port, quantizer.spec): noise.get(port, 0.0)
            for config, noise in zip(others.values(), rest, strict=True)
            for port, quantizer in config.items()
        }

    def _alternatives(self) -> dict[str, QuantConfig]:
        """By step, the quantizers whose noise does not follow from that of the present ones, ready to be measured."""
        job, seen, found = self._job, set(), defaultdict[str, QuantConfig](QuantConfig)
        for name, plan in self.plans.items():
            for port, quantizer in plan.items():
                wanted = quantizer.spec.dynamic or port in self.weight_ports
                if wanted and self._derived(port, quantizer) is None and (port, quantizer.spec) not in seen:
                    seen.add((port, quantizer.spec))
                    found[name].set(port, quantizer)
        entries = (job.registry.find(PassEntry, name) for name in job.history)
        calibrating = [entry.name for entry in entries if entry and entry.stage == "calibrate"]
        for config in found.values():
            alternative = replace(job, config=config, history=[], notes=[], details={})
            repeat_passes(alternative, calibrating, {job.graph[port.operation] for port, _ in config.items()})
        return found

    def _derived(self, port: Port, quantizer: Quantizer) -> float | None:
        """The factor on the present noise, for the same format or the same but wider. Each bit halves the step.

        A language model has billions of weights, and a score of types in blocks. Those are compared on a few rows.
        """
        present = self._job.config.input(port.operation, port.position)
        if present is None:
            return None
        old, new = present.spec, quantizer.spec
        if port in self.weight_ports and new != old and _has_own_blocks(old) and _has_own_blocks(new):
            return self._rounding_error(port, new) / self._rounding_error(port, old)
        if new.dynamic or not new.format.uniform:
            return 1.0 if new == old else None
        alike = (new.format, new.granularity, new.block) == (old.format, old.granularity, old.block)
        return 4.0 ** (old.bits - new.bits) if alike and new.bits >= old.bits else None

    def _rounding_error(self, port: Port, spec: QuantSpec) -> float:
        if (port, spec) not in self._rounding_errors:
            weight = stored(self._job.graph.constants[port.value(self._job.graph)]).movedim(spec.axis, -1)
            rows = weight[:: max(weight.numel() // _SAMPLED_WEIGHTS, 1)].float()
            self._rounding_errors[port, spec] = _least_error(replace(spec, axis=1), rows)
        return self._rounding_errors[port, spec]

    def own(self, operation: Operation, step: str | None = None) -> float:
        """The noise of a layer's weights and dynamic ranges, which no other shares: after a step, or as it is."""
        config, noise = self._job.config if step is None else self.plans[step], 0.0
        for index in range(len(operation.inputs)):
            port, quantizer = Port(operation.name, "input", index), config.input(operation, index)
            if quantizer and (quantizer.spec.dynamic or port in self.weight_ports):
                factor = self._derived(port, quantizer)
                noise += self._measured[port, quantizer.spec] if factor is None else self.present[port] * factor
        return noise


def _has_own_blocks(spec: QuantSpec) -> bool:
    return spec.granularity == "block" and "block" in spec.format.defaults


def _least_error(spec: QuantSpec, rows: Tensor) -> float:
    """The squared error of some weights, with the best of a few ranges for each block, as tuning would find."""
    low, high = spec.extremes(rows)
    rounded = (Quantizer(spec).set_range(low * share, high * share)(rows) for share in _SHARES)
    return float(torch.stack([spec.sums((found - rows).square()) for found in rounded]).amin(0).sum()) + 1e-30


def _plan(job: Job, rule: Rule) -> QuantConfig | None:
    """None where the backend cannot express the step."""
    too_old = (job.target.max_opset or _OPSET_OF_OTHER_WIDTHS) < _OPSET_OF_OTHER_WIDTHS
    if too_old and {rule.weights.bits, rule.activations.bits} & {4, 16}:
        return None
    try:
        if rule.activations.dynamic:  # or the backend would warn of layers that only this trial leaves in float
            job.target.require(rule.activations.spec(job.target.activations), "activations")
        return job.plan(rule)
    except InputError:
        return None
