"""Equalizing activations: factors that let every channel use the codes of its tensor's one grid."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Job, Operation, QuantConfig
from qcore.quant import Work
from qcore_equalize.gates import storable_factors
from qcore_equalize.groups import Group
from qcore_equalize.layers import editable_layers
from qcore_equalize.noise import quietest_factors, total_noise
from qcore_equalize.roundings import Survey, static_grids, steps_of
from qcore_equalize.selection import groups_between_layers, require_at_least

log = logging.getLogger(__name__)

#: Noise below this share of what the outputs may have is not worth an operator. It is low because the estimate is:
#: it takes errors as independent, while neighbouring pixels err alike.
_NEGLIGIBLE = 0.1


@dataclass(frozen=True)
class Offer:
    """A group's best factors, its noise without and with them, and the share by which they slow the model."""

    group: Group
    factors: Tensor
    before: float
    after: float
    slowdown: float


def worth_taking(offers: Sequence[Offer], negligible: float, min_gain: float) -> list[Offer]:
    """Those that together leave the least noise in dB, when each percent of time counts as `min_gain` dB."""
    gaining = [offer for offer in offers if offer.after < offer.before]
    taken = [offer for offer in gaining if offer.slowdown <= 0]
    priced = [offer for offer in gaining if offer.slowdown > 0]
    priced.sort(key=lambda offer: (offer.after - offer.before) / offer.slowdown)

    def loss(chosen: list[Offer]) -> float:
        noise = sum(offer.before for offer in offers) - sum(offer.before - offer.after for offer in chosen)
        return 10 * math.log10(max(noise, negligible)) + 100 * min_gain * sum(offer.slowdown for offer in chosen)

    return min((taken + priced[:count] for count in range(len(priced) + 1)), key=loss)


@dataclass(frozen=True)
class EqualizeActivations:
    """Even out the channels of activations with static ranges, without changing the float function.

    The factors fold into the layers on both sides, and are those that leave the least rounding noise in the outputs.
    They cross swish and hard-swish at the price of one Mul, and stop at a ReLU6. Layers whose weights have one scale
    for the tensor, or one for each block, are left alone.

    The factors come from the channels' ranges and gradients, and cross residual streams, depthwise layers and
    squeeze-and-excitation for free. The pass needs static ranges, and so changes nothing under the recipe `float`.

    A factor s crosses a gate since s·x·g(x) = (s·x)·g((s·x)/s). The division is that Mul, whose constant is exact in 8
    bits; a HardSwish becomes the Mul, a HardSigmoid and their product. A gate gets them only if the target has these
    operators in integers, and if they reach `min_gain`.
    """

    #: How many of the samples the channels' ranges are measured on.
    samples: int = 128
    #: The dB that extra operators must gain for each percent that they add to the model's estimated time.
    min_gain: float = 0.05
    #: Name patterns. A group is taken if any of its layers fits one.
    layers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(self, samples=1, min_gain=0)

    def run(self, job: Job) -> None:
        plan, layers = job.plan(), editable_layers(job)
        grids = static_grids(job, plan)
        groups = groups_between_layers(job, layers, self.layers, through_relu6=False, through_gates=True)
        rounded = [group for group in groups if not grids.keys().isdisjoint(group.values)]
        groups = [group for group in rounded if _weights_take_factors(group, plan) and _gates_can_open(group, job)]
        job.details["equalize-activations"] = {"groups": 0, "operations": 0}
        if not groups:
            return
        survey = Survey(job, plan, layers, groups)
        survey.measure(job.fitting(self.samples))
        offers = _offers(job, plan, survey, groups)
        taken = worth_taking(offers, _NEGLIGIBLE * job.evaluator.evaluate().unit, self.min_gain)
        count = len(job.graph.walk())
        for offer in taken:
            offer.group.rescale(offer.factors)
        job.graph.prune()
        job.details["equalize-activations"] = {"groups": len(taken), "operations": len(job.graph.walk()) - count}


def _gates_can_open(group: Group, job: Job) -> bool:
    """Whether the target has integer kernels for what each gate would become."""
    kinds = {gate.kind for gate in group.operations("gate")}
    needed = {"Mul", "HardSigmoid"} if "HardSwish" in kinds else {"Mul"}
    return not kinds or (needed <= job.target.requantizing and not job.target.fixed_graph)


def _weights_take_factors(group: Group, plan: QuantConfig) -> bool:
    weights = (plan.input(layer, 1) for layer in group.layers)
    return all(weight is None or weight.spec.granularity == "channel" for weight in weights)


def _offers(job: Job, plan: QuantConfig, survey: Survey, groups: list[Group]) -> list[Offer]:
    work, costs = job.work(), job.target.costs
    whole = sum(costs.time(work[operation], plan.mode(job.graph, operation)) for operation in work)
    offers = []
    for group in job.progress(groups, "equalizing"):
        if not (roundings := survey.roundings(group)):
            continue
        factors = quietest_factors(roundings, group.size)
        gates = [tap for tap in group.taps if tap.role == "gate"]
        if specs := [grid.spec for tap in gates if (grid := survey.grids.get(tap.operation.inputs[0]))]:
            steps = min(int(spec.highest) if spec.symmetric else steps_of(spec) for spec in specs)
            factors = storable_factors(factors, [tap.labels for tap in gates], steps)
        before, after = (total_noise(roundings, tried) for tried in (torch.ones_like(factors), factors))
        factors, before, after = job.team.agree((factors, before, after))
        extra = sum(_extra_time(job, gate, work[gate]) for gate in group.operations("gate"))
        log.debug(
            "%s: noise %.3g -> %.3g, for %.1f%% of time", group.layers[0].name, before, after, 100 * extra / whole
        )
        offers.append(Offer(group, factors, before, after, extra / whole))
    return offers


def _extra_time(job: Job, gate: Operation, work: Work) -> float:
    """What a gate costs more once a Mul gives it its input back."""
    costs, size = job.target.costs, work.outputs
    steps = [Work("Mul", size, size)]
    if gate.kind != "HardSwish":
        return costs.time(steps[0], "integer")
    steps += [Work("HardSigmoid", size, size), Work("Mul", 2 * size, size)]
    return sum(costs.time(step, "integer") for step in steps) - costs.time(work, "integer")
