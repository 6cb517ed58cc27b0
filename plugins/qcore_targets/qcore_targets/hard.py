"""The pass `hard-activations`: piecewise linear gates in place of smooth ones, for chips that have no others.

SiLU and GELU both multiply a value by a gate, and only the gate is swapped. Float runs still compute the smooth one, so
bias correction and tuning pull the model back towards the original, and every figure includes what the swap cost.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import qcore
from qcore.onnx import find_formula

#: The slope of the usual HardSigmoid, relu6(x + 3) / 6. It is the only one that some chips have.
_SLOPE = 1 / 6
#: GELU's gate, the normal distribution function, is about as steep as the HardSigmoid of this multiple of its input.
_GELU_GAIN = 2.0


def gelu_gate(x: Tensor, *, gain: float, approximate: str) -> Tensor:
    """What GELU multiplies x / gain by."""
    x = x / gain
    if approximate == "tanh":
        return (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return torch.special.ndtr(x)  # type: ignore[no-any-return]


class Smooth(NamedTuple):
    """An activation that has a hard form."""

    #: "SiLU", "Sigmoid" or "GELU".
    name: str
    input: str
    #: The operations that compute it, in order.
    steps: list[qcore.Operation]
    approximate: str = "none"


def find_smooth(graph: qcore.Graph, executor: qcore.Executor) -> Iterator[Smooth]:
    for operation in graph.walk():
        if operation.kind == "Sigmoid":
            gated = graph.sole_consumer(operation.outputs[0], "Mul")
            is_silu = gated and operation.inputs[0] in gated.inputs
            yield Smooth("SiLU" if is_silu else "Sigmoid", operation.inputs[0], [operation])
        elif operation.kind == "Gelu":
            yield Smooth("GELU", operation.inputs[0], [operation], operation.attributes.get("approximate", "none"))
        elif operation.kind in ("Erf", "Tanh"):
            approximate = "tanh" if operation.kind == "Tanh" else "none"
            if formula := find_formula(executor, operation, partial(functional.gelu, approximate=approximate)):
                yield Smooth("GELU", formula.input, formula.steps, approximate)


def _reaching_layers(job: qcore.Job) -> set[str]:
    """The values that some layer is computed from."""
    layers, values = set(job.layers()), set[str]()
    for operation in reversed(job.graph.walk()):
        if operation in layers or not values.isdisjoint(operation.outputs):
            values.update(operation.reads)
    return values


@dataclass(frozen=True)
class HardActivations:
    """Swap SiLU, Sigmoid and GELU for forms made of HardSigmoid, and say what that costs.

    What an NPU runs as it is stays, unless it is named. So does a Sigmoid that no layer follows: it gives scores.
    """

    #: Glob patterns for the names of the operations to swap. By default all.
    layers: Sequence[str] = ()

    def validate(self, job: qcore.Job) -> None:
        target = job.target
        if target.whole_graph and "HardSigmoid" not in target.requantizing:
            raise qcore.InputError(f"{target.name} has no HardSigmoid, so hard-activations has nothing to swap in")

    def chosen(self, job: qcore.Job) -> list[Smooth]:
        found = list(find_smooth(job.graph, job.executor(quantized=False)))
        if self.layers:
            return list(filter(self._is_named, found))
        if job.target.whole_graph and "Sigmoid" in job.target.requantizing:
            found = [smooth for smooth in found if smooth.name == "GELU"]
        inner, kept = _reaching_layers(job), job.excluded()
        swappable = (smooth for smooth in found if smooth.name != "Sigmoid" or smooth.steps[0].outputs[0] in inner)
        return [smooth for smooth in swappable if kept.isdisjoint(smooth.steps)]

    def _is_named(self, smooth: Smooth) -> bool:
        names = [step.name for step in smooth.steps]
        return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in self.layers)

    def run(self, job: qcore.Job) -> None:
        if not (chosen := self.chosen(job)):
            job.notes.append("hard-activations found nothing that needs swapping.")
            return
        harden(job, chosen)
        counts = dict(Counter(smooth.name for smooth in chosen))
        job.details["hard-activations"] = {"swapped": counts}
        sentence = f"hard-activations swapped {', '.join(f'{count} {name}' for name, count in counts.items())}"
        if job.data and (weakest := job.evaluator.evaluate().weakest()):
            job.details["hard-activations"]["outputs"] = job.evaluator.evaluate().rows()
            sentence += f'; that alone, in float, leaves "{weakest.name}" at {weakest.brief()}'
        job.notes.append(f"{sentence}.")


def harden(job: qcore.Job, activations: list[Smooth]) -> None:
    for smooth in activations:
        if smooth.name == "GELU":
            _harden_gelu(job, smooth)
        else:
            job.graph.replace(smooth.steps[0], "HardSigmoid", [smooth.input], alpha=_SLOPE, beta=0.5)
            job.graph.approximate(smooth.steps[0], "Sigmoid")
    job.graph.prune()


def _harden_gelu(job: qcore.Job, gelu: Smooth) -> None:
    graph, last, gain = job.graph, gelu.steps[-1], 1.0
    gate = graph.add("HardSigmoid", [gelu.input], name=f"{last.name}/gate", before=last)
    gate.attributes = {"alpha": _GELU_GAIN * _SLOPE, "beta": 0.5}
    if job.target.obstacle(graph, gate):  # the chip has one slope only
        gain, gate.attributes["alpha"] = _GELU_GAIN, _SLOPE
        steeper = graph.add("Mul", [gelu.input, torch.tensor(gain)], name=f"{last.name}/gain", before=gate)
        graph.rewire(gate, steeper.outputs)
    graph.approximate(gate, "GeluGate", "qcore", gain=gain, approximate=gelu.approximate)
    graph.replace(last, "Mul", [gelu.input, gate.outputs[0]])
