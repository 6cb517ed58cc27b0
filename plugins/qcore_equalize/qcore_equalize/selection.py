"""The options that `equalize` and `split-channels` share: which groups, which channels, and what counts as range."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from qcore import InputError, Job, Layer, Operation, Samples
from qcore.calibration import ChannelMoments, observe_inputs
from qcore_equalize.groups import Group
from qcore_equalize.labels import pooled
from qcore_equalize.layers import editable_layers
from qcore_equalize.tracing import find_groups


def require_at_least(options: object, **least: float) -> None:
    for name, bound in least.items():
        if not bound <= (value := getattr(options, name)) < math.inf:
            raise InputError(f"{name} must be finite and at least {bound:g}, not {value:g}")


def require_share(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value:g}")


def require_finite(operation: Operation, moments: ChannelMoments) -> None:
    if not moments.peak.isfinite().all():
        raise InputError(f'a sample makes the float model compute NaN or infinity in "{operation.inputs[0]}"')


def measure_inputs(job: Job, feeds: Samples, readers: Mapping[Operation, Tensor]) -> dict[Operation, ChannelMoments]:
    """The moments, label by label, of the first input of each operation that some sample reaches."""
    moments = {operation: ChannelMoments(tuple(labels.shape)) for operation, labels in readers.items()}
    observe_inputs(job, feeds, {operation: found.observe for operation, found in moments.items()})
    reached = {operation: found for operation, found in moments.items() if found.count}
    for operation, found in reached.items():
        require_finite(operation, found)
    return reached


def groups_between_layers(
    job: Job,
    layers: dict[Operation, Layer],
    patterns: Sequence[str],
    *,
    through_relu6: bool = True,
    through_gates: bool = False,
) -> list[Group]:
    """The groups that layers both make and read, and that hold a layer which fits a pattern, if there are any."""
    chosen = chosen_layers(job, patterns)
    groups = find_groups(job, layers, through_relu6=through_relu6, through_gates=through_gates)
    return [group for group in groups if group.operations("producer") and not chosen.isdisjoint(group.layers)]


def chosen_layers(job: Job, patterns: Sequence[str]) -> set[Operation]:
    for pattern in patterns:
        if not job.layers([pattern]):
            raise InputError(f'the pattern "{pattern}" matches only operations without weights')
    return set(job.layers(patterns))


@dataclass(frozen=True)
class Selection:
    #: Channels whose two ranges sum to less are left alone.
    threshold: float = 0.5
    #: Whether a channel's bias, times the multiplier, counts as one of its producer's weights.
    include_bias: bool = False
    #: The weight of the bias, under `include_bias`.
    bias_multiplier: float = 0.5
    #: Whether a channel's largest activation, times its multiplier, counts as one of its producer's weights.
    include_activations: bool = False
    #: The weight of that activation.
    activation_multiplier: float = 0.5
    #: How many of the samples the activations are measured on.
    samples: int = 32
    #: Name patterns. A group is taken if any of its layers fits one.
    layers: tuple[str, ...] = ()
    #: At a ReLU6: bounded (a bound for each channel), relu (which changes the function) or skip.
    relu6: Literal["bounded", "relu", "skip"] = "bounded"

    def __post_init__(self) -> None:
        require_at_least(self, threshold=0, bias_multiplier=0, activation_multiplier=0, samples=1)

    def groups(self, job: Job) -> list[Group]:
        return groups_between_layers(job, editable_layers(job), self.layers, through_relu6=self.relu6 != "skip")

    def activation_peaks(self, job: Job, groups: list[Group]) -> dict[Group, Tensor]:
        """For each group and label, the largest value that a consumer reads; zeros unless activations are included."""
        peaks = {group: torch.zeros(group.size, dtype=torch.float64) for group in groups}
        if self.include_activations:
            owners = {operation: group for group in groups for operation in group.operations("consumer")}
            readers = {operation: group.values[operation.inputs[0]] for operation, group in owners.items()}
            for operation, moments in measure_inputs(job, job.samples.subset(self.samples), readers).items():
                group = owners[operation]
                peaks[group] = peaks[group].maximum(pooled(moments.peak, readers[operation], group.size))
        return peaks

    def ranges(self, group: Group, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's range before the group's values, and after them."""
        upstream = group.peaks("producer").maximum(self.activation_multiplier * activations)
        if self.include_bias:
            upstream = upstream.maximum(self.bias_multiplier * group.peaks("bias"))
        return upstream, group.peaks("consumer")

    def swap_relu6(self, job: Job, groups: list[Group]) -> dict[str, Any]:
        """Under `relu6=relu`, drop the groups' bounds and report the cost, which later checks cannot see."""
        if self.relu6 != "relu":
            return {}
        with job.trial(measure_first=False) as trial:
            swapped = [clip.name for group in groups for clip in group.drop_bounds()]
            trial.keep()
        if not swapped:
            return {}
        note = f"Swapped {len(swapped)} ReLU6 for Relu"
        if job.data is None:
            job.notes.append(f"{note}, which changes the outputs; give samples to measure it.")
            return {"swapped": swapped}
        ratios = {name: round(sqnr.worst, 1) for name, sqnr in trial.float_error().items()}
        if ratios:
            weakest = min(ratios, key=ratios.__getitem__)
            note += f', which leaves "{weakest}" at {ratios[weakest]} dB in float'
        job.notes.append(f"{note}.")
        return {"swapped": swapped, "sqnr_db": ratios}
