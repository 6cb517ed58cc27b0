"""The pass that decides which values are quantized, and in which format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qcore.builtin.place.placement import add_borders, place
from qcore.errors import InputError, listing
from qcore.pipeline.job import Job
from qcore.plugin.entries import OperatorEntry
from qcore.quant.config import QuantConfig
from qcore.quant.inheriting import inherit_ranges
from qcore.quant.rules import Rule

#: More elements than a router or the kernel of a short convolution has.
_LARGE_WEIGHT = 1 << 22


@dataclass(frozen=True)
class Place:
    """Put quantizers where the backend and the recipe want them. Where it runs again, what still fits is kept.

    Under `int8`, for ONNX Runtime:

    - A Conv gets an integer kernel with static ranges: uint8 activations, int8 weights per channel and an int32 bias.
    - A MatMul or Gemm gets the same if its input is integer already. Otherwise it gets an integer kernel with ranges
      taken at run time, as an LSTM does.
    - An embedding table has int8 rows, which are decoded after the look-up. One that is tied to an output head is
      stored once.
    - GRU, RNN, ConvTranspose and Einsum are weight-only: stored as int8, computed in float.
    - Add, Mul, Concat, pooling, Sigmoid and reshaping are integer only between two integer layers.

    What follows the last layer stays float, so a detector's scores never share a scale with its boxes. Masks and
    Softmax stay float too. Layers in the bodies of If, Loop and Scan are treated like others, but a Conv in a branch
    that no sample takes has no range, and is weight-only.

    A connected run of integer operations is kept only if it gains more time than entering and leaving it costs.
    Otherwise its layers are weight-only, and each weight is written as Cast and Mul, which the runtime folds as it
    loads the file. The costs are estimates, fitted to ONNX Runtime's kernels on a CPU without VNNI, so check the speed
    that the summary measures. A pinned format, such as `activations = { bits = 8 }`, gets integer kernels regardless.
    """

    def validate(self, job: Job) -> None:
        if "keep-scales" in job.recipe.passes:
            return
        if job.graph.annotations.weight_grids:
            job.warnings.append(
                f'the model is already quantized, and the recipe "{job.recipe.name}" rounds it again with new scales; '
                "leave --recipe out to keep its own"
            )
        formats = [job.recipe.activations, *(requested.activations for requested in job.requested_formats().values())]
        if job.data is None and any(format.quantize and not format.dynamic for format in formats):
            raise InputError(f'the recipe "{job.recipe.name}" needs samples; give them with --data')

    def plan(self, job: Job, rules: Sequence[Rule]) -> QuantConfig:
        return place(job, rules)

    def run(self, job: Job) -> None:
        if job.target.integer_io:
            add_borders(job.graph)
        old, new = job.config, job.plan()
        inherit_ranges(job.graph, old, new)
        before, after = ({(port, q.spec) for port, q in config.items()} for config in (old, new))
        # A correction makes up for the errors of the formats that its layer had.
        layers = {port.operation for port, _ in after} - {port.operation for port, _ in before ^ after}
        new.corrections = {name: shift for name, shift in old.corrections.items() if name in layers}
        job.config = new
        if (warning := _unreached_weights(job)) and warning not in job.warnings:
            job.warnings.append(warning)


def _unreached_weights(job: Job) -> str | None:
    """Says how much stays in float because nothing tells which inputs of its operator are weights."""
    graph, weights = job.graph, job.executor(quantized=False).weights
    sizes = {name: t.numel() for name, t in graph.constants.items() if t.is_floating_point() and t.ndim > 1}
    holders = [
        operation
        for operation in graph.walk()
        if (operation.domain or not job.registry.find(OperatorEntry, operation.kind))
        and not weights(operation)
        and not sizes.keys().isdisjoint(operation.inputs)
    ]
    held = {name: sizes[name] for operation in holders for name in operation.inputs if name in sizes}
    if not (unreached := sum(held.values())):
        return None
    if graph.annotations.untraced_by:
        large = [name for name, size in held.items() if size >= _LARGE_WEIGHT]
        if not large:
            return None
        share, names = sum(held[name] for name in large) / sum(sizes.values()), listing(large, 3)
        return f"{share:.1%} of the weights are not tuned, as the model's code does not use them as layers: {names}"
    kinds, names = listing(sorted({op.kind for op in holders})), listing((op.name for op in holders), 3)
    share = unreached / sum(sizes.values())
    return f"{share:.1%} of the weights stay in float, in operators that qcore does not know ({kinds}): {names}"
