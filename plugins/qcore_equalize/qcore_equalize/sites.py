"""A site: a value that linear layers read, and the place where a factor for each of its channels can go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Job, Layer, Operation, QuantConfig
from qcore.calibration import InputScaling
from qcore_equalize.groups import Group
from qcore_equalize.labels import PINNED, pooled
from qcore_equalize.tracing import find_groups


@dataclass(frozen=True, eq=False)
class Site:
    input: InputScaling
    #: Channels with the same label need the same factor, as those of attention heads that share their values do.
    labels: Tensor
    #: The group that the factors fold into, or None where they need a Mul.
    group: Group | None = None

    def shared(self, vector: Tensor, how: str) -> Tensor:
        """Each channel's entry, pooled with those of the same label."""
        return pooled(vector, self.labels, int(self.labels.max()) + 1, how)[self.labels]

    def divide(self, factors: Tensor) -> None:
        """Divide what the layers read by the factors, and multiply their weights by them."""
        if self.group:
            scales = torch.ones(self.group.size, dtype=torch.float64)
            scales[self.labels] = 1 / factors.cpu().double()
            self.group.rescale(scales)
        else:
            self.input.divide(factors, "smoothing")


def find_sites(job: Job, layers: dict[Operation, Layer], chosen: Iterable[Operation], plan: QuantConfig) -> list[Site]:
    """The sites of the chosen layers, in running order."""
    readers = defaultdict(list)
    for operation in chosen:
        if layers[operation].is_dense:
            readers[operation.inputs[0], job.graph.owner(operation)].append(operation)
    groups = find_groups(job, layers, through_relu6=False) if readers else []
    owners = {operation: group for group in groups for operation in group.operations("consumer")}
    sites = []
    for (value, _), found in readers.items():
        group, width = owners.get(found[0]), layers[found[0]].input_channels
        reader = plan.input(found[0], 0)
        scaling = InputScaling([layers[operation] for operation in found], dynamic=bool(reader and reader.spec.dynamic))
        if group and _can_fold(group, value, set(found), plan):
            sites.append(Site(scaling, group.values[value].flatten().expand(width), group))
        elif not plan.source(job.graph, value):  # a Mul comes too late for a value that its producer has rounded
            sites.append(Site(scaling, torch.arange(width)))
    return sites


def _can_fold(group: Group, value: str, readers: set[Operation], plan: QuantConfig) -> bool:
    labels = group.values[value]
    others = (tap for tap in group.taps if tap.role == "consumer" and tap.operation not in readers)
    if (labels == PINNED).any() or any(torch.isin(tap.labels, labels).any() for tap in others):
        return False
    # A scale for each output channel takes up a producer's factors. With one scale they would cost it precision.
    weights = (plan.input(producer, 1) for producer in group.operations("producer"))
    return not any(weight and weight.spec.granularity == "tensor" for weight in weights)
