"""The pass `gptq`: closed-form codes and biases, one layer after another."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore import Block, Layer, Quantizer
from qcore.execute import quick_products
from qcore.pipeline import Effort, ModelSize
from qcore_blocktune.clipping import searched_grid
from qcore_blocktune.experts import join_experts
from qcore_blocktune.feedback import FactoredHessian, round_with_feedback, stress_smooth_inputs
from qcore_blocktune.moments import Moments
from qcore_blocktune.statistics import ExpertStatistics, LayerFit, Statistics, gather_statistics
from qcore_blocktune.sweep import BlockTask, Sweep, SweepOptions
from qcore_blocktune.ties import COARSE_HEAD_BITS, Ties
from qcore_blocktune.trials import round_by_trial, run_length

#: The damping that is added for each feature per row. It keeps feedback from trusting correlations seen on few rows.
_SCARCITY = 0.5
#: One use's statistics say little about the other uses of a tied weight, so it stays close to its float self.
_TIED_DAMPING = 1.0
#: Scales stay large enough for a bias to take no more codes than this, of the 2³¹ that int32 has.
_BIAS_CODES = 2.0**29
#: An expert's features are hardly correlated. From this damping on, the grid that is best for it without feedback has
#: under 1% more error than the best with it.
_WEAK_FEEDBACK = 0.2
_COARSE_BITS = 5
_HUGE_WEIGHTS = 1 << 27
#: Both streams and the statistics take as long as this many float passes, and rounding a weight this many products.
_PASSES, _ROUNDING = 5, 10_000


@dataclass(frozen=True, kw_only=True)
class Gptq(SweepOptions):
    """Round weights with error feedback (Frantar et al. 2022), fitted to give float outputs from quantized inputs.

    It works layer by layer on Conv, Gemm and MatMul, in any number format:

    - A ridge regression first changes the weights to take back the error in the layer's input and shortcut. They are
      then rounded with error feedback, and the bias takes the mean error that is left.
    - A block or a short channel is rounded on several grids, and keeps the best. Other scales below 8 bits are searched
      beforehand.
    - GGUF's IQ2 and IQ3 types code four or eight weights as one vector, and feed errors back between vectors.
    - A few tokens of a language model, such as the first, have activations hundreds of times larger than the rest. They
      are scaled down, so that they do not dominate the statistics.
    - A tied weight keeps one set of codes, so that it is stored once. Only this pass changes them, and not if one layer
      reads them transposed. At 5 bits or fewer, a table follows the head that it is tied to.
    - It holds a few matrices of a layer's features squared, whatever `cache_limit` is.

    **In every tuning pass,** an eighth of the samples is held back: 32 at most, and up to a quarter of a small set. A
    single batch serves for both fitting and judging. A block that gets worse on those samples is rolled back. The whole
    pass is undone only if the model loses more than the measurement's own noise, which counts as at most 1 dB.

    Under `details`, `--json` gives each pass's and each block's loss `before` and `after`, as noise over signal, or
    `null` if it is not finite. The `outcome` is `kept`, `rolled back` or `out of time`.

    **A checkpoint** is refused if any option has changed but `cache`, `cache_limit`, `time_limit` and those of later
    passes. Passes can share a folder. If an earlier pass has scaled the channels by other factors, the checkpoint fits
    no weight; the pass then warns, leaves those files alone, and starts again in a subfolder. Under a `time_limit` the
    result varies between runs. The choice of `cache` never changes it.
    """

    #: The least that is added to the Hessian's diagonal, as a share of it. It rises where the samples are few.
    damping: float = 0.005
    #: Whether scales are searched. Otherwise those from calibration stay.
    clip: bool = True
    #: The most rows of input (tokens, or patches of images) that a layer's statistics are taken on.
    rows: int = 32768

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("damping", least=0)
        self.require("rows", above=0)

    def estimate(self, job: qcore.Job, size: ModelSize) -> Effort:
        tokens = size.tokens / job.team.size
        waiting = 2 * 4 * 2 * size.width * tokens  # both streams, in float32, before and after a block
        return Effort(
            _PASSES * tokens * size.products + _ROUNDING * size.weights, size.weights + waiting, 1.25 * size.weights
        )

    def run(self, job: qcore.Job) -> None:
        # No layer of such a block feeds another, so one sweep gives them all their final inputs.
        blocks = self.blocks(job, size=1)
        sweep, info = Sweep(job, "gptq", self), job.value_info()
        fits: dict[Block, list[LayerFit]] = {}
        for block in blocks:
            # The matrices of a stack share their scales and their bias, which are solved here for each group.
            layers = [layer for layer in block.layers if layer.routing or (layer.is_linear and not layer.stack)]
            layers = [layer for layer in layers if not _is_huge_and_fine(layer)]
            if any(layer.quantizer and sweep.ties.may_change(layer.quantizer) for layer in layers):
                fits[block] = [_fit_of(block, layer, info, job.target) for layer in layers]
        with quick_products() if _is_coarse(blocks) else nullcontext():
            sweep.run(list(fits), [1] * len(fits), lambda task: self.round_block(task, fits[task.block], sweep.ties))

    @torch.no_grad()
    def round_block(self, task: BlockTask, fits: Sequence[LayerFit], ties: Ties) -> dict[str, Any]:
        """Choose the codes and biases of layers of any kind of block, none of which feeds another."""
        dampings = [0.0]
        for statistics in gather_statistics(fits, task, self.rows):
            if isinstance(statistics, ExpertStatistics):
                dampings.append(self._solve_experts(statistics, ties))
            elif statistics.moments:
                dampings.append(self._solve(statistics, statistics.moments, ties))
        return {"damping": max(dampings)}

    def _solve_experts(self, statistics: ExpertStatistics, ties: Ties) -> float:
        """Each expert counts as having seen as many of the layer's tokens as it has features, beside its own."""
        whole, pooled, common = _quantizer(statistics.layers[0]), statistics.pooled(), statistics.common_repair()
        if pooled is None or not ties.may_change(whole):
            return 0.0
        features, parts, dampings = pooled.shape[1], [], []
        while statistics.experts:
            own = statistics.experts.pop(0)  # its sums are freed with it
            (layer,), hessian, count = own.layers, pooled, features
            weight = layer.matrix.to(pooled.device)
            if own.moments:
                weight = weight + (own.finish(own.moments)[0][1] if common is None else common @ weight)
                count += own.moments.count
                hessian = own.moments.products(centred=False)[0].lerp_(pooled, features / count)
            run, damping = self._run_length(layer), self.damping + _SCARCITY * features / count
            if (factored := FactoredHessian.of(hessian, damping, run, whole.spec.format.vector)) is None:
                return 0.0
            if run and damping >= _WEAK_FEEDBACK:
                parts.append(_round_by_trial(layer, weight, factored, run, quick=True))
            else:
                parts.append(self._round(layer, weight, factored, run, clip=whole.spec.granularity != "tensor"))
            dampings.append(factored.damping)
        ties.assign(whole, join_experts(whole, parts))
        return max(dampings)

    def _solve(self, statistics: Statistics, moments: Moments, ties: Ties) -> float:
        """Choose the codes and biases of the layers that get the same rows. Returns the damping that it took."""
        repairs = statistics.finish(moments)
        hessian, mean = moments.products(centred=statistics.centred)[0], moments.means()[0]
        tied = any(ties.is_tied(_quantizer(layer)) for layer in statistics.layers)
        scarcity, positions = hessian.shape[1] / moments.count, math.prod(statistics.layers[0].kernel)
        if positions > 1:
            hessian = stress_smooth_inputs(hessian, positions, scarcity)
        damping = self.damping + _SCARCITY * scarcity / positions + _TIED_DAMPING * tied
        factor = cache(partial(FactoredHessian.of, hessian, damping))
        for layer, change, drift in repairs:
            quantizer = _quantizer(layer)
            run = self._run_length(layer)
            if (factored := factor(run, quantizer.spec.format.vector)) is None:
                return 0.0
            damping = factored.damping
            weight = layer.to_matrix(layer.weight.to(mean.device))
            if ties.may_change(quantizer):
                ties.assign(quantizer, self._round(layer, weight if tied else weight + change, factored, run))
            if statistics.centred:
                lost = weight - layer.to_matrix(quantizer(layer.weight).to(mean.device))
                layer.config.corrections[layer.name] = (drift + mean @ lost).flatten().cpu()
        return damping

    def _run_length(self, layer: Layer) -> int | None:
        return run_length(_quantizer(layer).spec, layer.weight.shape, layer.channel_axis) if self.clip else None

    def _round(
        self, layer: Layer, weight: Tensor, factored: FactoredHessian, run: int | None, *, clip: bool = True
    ) -> Quantizer:
        if run:
            return _round_by_trial(layer, weight, factored, run)
        grid, stored = _quantizer(layer), layer.from_matrix(weight)
        spec = grid.spec
        if self.clip and clip:
            importance = layer.from_matrix(factored.stiffness().expand_as(weight))
            grid = searched_grid(spec, stored, importance, _least_scale(layer))
        scale, zero_point = (layer.to_matrix(part) for part in grid.grid(stored))
        codes = layer.from_matrix(round_with_feedback(weight, factored, scale, zero_point, spec))
        return Quantizer(spec, grid.scale, grid.zero_point, codes.to(spec.dtype))


def _round_by_trial(
    layer: Layer, weight: Tensor, factored: FactoredHessian, run: int, *, quick: bool = False
) -> Quantizer:
    spec, least = _quantizer(layer).spec, _least_scale(layer)
    if least is not None:
        least = least.to(weight.device).reshape(layer.groups, 1, -1)
    scale, zero_point, codes = round_by_trial(weight, factored, spec, run, least, quick=quick)
    if spec.granularity == "channel":
        scale, zero_point = scale.flatten(), zero_point.flatten()
    else:
        scale, zero_point = (part[0].movedim(1, layer.channel_axis).contiguous() for part in (scale, zero_point))
    return Quantizer(spec, scale, zero_point, layer.from_matrix(codes).to(spec.dtype))


def _quantizer(layer: Layer) -> Quantizer:
    assert layer.quantizer, "a block lists only quantized layers"
    return layer.quantizer


def _is_coarse(blocks: Sequence[Block]) -> bool:
    """Whether most layers have so few bits that the noise of `quick_products` is lost in theirs."""
    bits = [layer.quantizer.spec.bits for block in blocks for layer in block.layers if layer.quantizer]
    return 2 * sum(count <= _COARSE_BITS for count in bits) > len(bits)


def _is_huge_and_fine(layer: Layer) -> bool:
    """Such a head adds little error, and its statistics would take more memory than all else."""
    return layer.weight.numel() // layer.groups > _HUGE_WEIGHTS and _quantizer(layer).spec.bits > COARSE_HEAD_BITS


def _least_scale(layer: Layer) -> Tensor | None:
    """The weight scales below which a layer's bias would outgrow its integers."""
    scale, step = _quantizer(layer).scale, layer.config.bias_scale(layer.operation, layer.layout)
    if scale is None or step is None or layer.bias is None:
        return None
    least = scale * (layer.bias.abs() / (step * _BIAS_CODES))
    return least if least.ndim == scale.ndim else least.max()


def _fit_of(block: Block, layer: Layer, info: Mapping[str, Any], target: qcore.Target) -> LayerFit:
    shortcut, gain = _shortcut(block, layer, info)
    return LayerFit(layer, shortcut, layer.takes_correction(target), gain)


def _shortcut(block: Block, layer: Layer, info: Mapping[str, Any]) -> tuple[str, float]:
    """The block's input that a layer's output is added to, past any constants, or ""; and the factor on the output.

    `info` has the values' shapes.
    """
    graph, gain, output = layer.graph, 1.0, layer.operation.outputs[0]
    if layer.routing:  # the next operation mixes each token's results by their shares
        mixing = graph.sole_consumer(output)
        if mixing is None or mixing not in block.operations:
            return "", 1.0
        output = mixing.outputs[0]
    elif layer.layout.output_axis is None:
        return "", 1.0
    value = output
    while (step := graph.sole_consumer(value, "Add", "Mul")) and step in block.operations:
        other = step.inputs[1] if step.inputs[0] == value else step.inputs[0]
        if step.kind == "Add" and other in block.inputs and info[other].shape == info[output].shape:
            return other, gain
        if (constant := graph.constants.get(other)) is None:
            break
        if step.kind == "Mul":
            if constant.numel() != 1 or not constant:
                break
            gain *= float(constant)
        value = step.outputs[0]
    return "", 1.0
