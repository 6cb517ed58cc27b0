"""The pass `gptq`: closed-form codes and biases, one layer after another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore_blocktune.blocks import Block, split_into_blocks
from qcore_blocktune.clipping import searched_grid
from qcore_blocktune.feedback import Curvature, round_with_feedback, stress_smooth_inputs
from qcore_blocktune.layers import Ties, least_scale
from qcore_blocktune.moments import Moments
from qcore_blocktune.reading import Layer, Reading, linear_layers, read
from qcore_blocktune.sweep import Sweep, SweepOptions, Turn
from qcore_blocktune.trials import round_by_trial, run_length

#: The damping that is added for each feature per row. It keeps feedback from trusting correlations seen on few rows.
_SCARCITY = 0.5
#: One use's statistics say little about the other uses of a tied weight, so it stays close to its float self.
_TIED_DAMPING = 1.0


@dataclass(frozen=True, kw_only=True)
class Gptq(SweepOptions):
    """Round weights with error feedback (Frantar et al. 2022), fitted to give float outputs from quantized inputs."""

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

    def run(self, job: qcore.Job) -> None:
        # No layer of such a block feeds another, so one sweep gives them all their final inputs.
        blocks = split_into_blocks(job.graph, job.config, size=1, layers=self.layers, registry=job.registry)
        sweep, info = Sweep(job, "gptq", self), job.value_info()
        ties = sweep.ties
        layers = {block: linear_layers(job, sweep.streams["float"], info, block) for block in blocks}
        blocks = [block for block in blocks if any(ties.may_change(layer.quantizer) for layer in layers[block])]
        with torch.no_grad():
            sweep.run(blocks, [1] * len(blocks), partial(self._tune, job, ties, layers))

    def _tune(self, job: qcore.Job, ties: Ties, layers: dict[Block, list[Layer]], turn: Turn) -> dict[str, Any]:
        readings = read(layers[turn.block], turn, self.rows, job.team)
        dampings = [self._fit(job, ties, reading, reading.moments) for reading in readings if reading.moments]
        return {"damping": max(dampings, default=0.0)}

    def _fit(self, job: qcore.Job, ties: Ties, reading: Reading, moments: Moments) -> float:
        """Choose the codes and biases of the layers that read one value. Returns the damping that it took."""
        repairs = reading.finish(moments)
        hessian, mean = moments.products(centred=reading.first.centred)[0], moments.means()[0]
        tied = any(ties.followers(layer.quantizer) for layer in reading.layers)
        scarcity, positions = hessian.shape[1] / moments.count, math.prod(reading.first.linear.kernel)
        if positions > 1:
            hessian = stress_smooth_inputs(hessian, positions, scarcity)
        damping = self.damping + _SCARCITY * scarcity / positions + _TIED_DAMPING * tied
        factored = cache(partial(Curvature.of, hessian, damping))
        for layer, change, drift in repairs:
            run = run_length(layer.quantizer.spec, layer.weight.shape, layer.view.axis) if self.clip else None
            if (curvature := factored(run)) is None:
                return 0.0
            damping = curvature.damping
            weight = layer.view.matrix(layer.weight.to(mean.device))
            if ties.may_change(layer.quantizer):
                wanted, least = weight if tied else weight + change, least_scale(job, layer.operation, layer.layout)
                if run:
                    chosen = _round_by_trial(layer, wanted, curvature, run, least)
                else:
                    chosen = self._round_on_one_grid(layer, wanted, curvature, least)
                ties.assign(layer.quantizer, chosen)
            if layer.centred:
                lost = weight - layer.view.matrix(layer.quantizer(layer.weight).to(mean.device))
                job.config.corrections[layer.operation.name] = (drift + mean @ lost).flatten().cpu()
        return damping

    def _round_on_one_grid(
        self, layer: Layer, weight: Tensor, curvature: Curvature, least: Tensor | None
    ) -> qcore.Quantizer:
        grid, view, spec = layer.quantizer, layer.view, layer.quantizer.spec
        stored = view.stored(weight)
        if self.clip:
            grid = searched_grid(spec, stored, view.stored(curvature.stiffness().expand_as(weight)), least)
        scale, zero_point = (view.matrix(part) for part in grid.grid(stored))
        codes = view.stored(round_with_feedback(weight, curvature, scale, zero_point, spec))
        return qcore.Quantizer(spec, grid.scale, grid.zero_point, codes.to(spec.dtype))


def _round_by_trial(
    layer: Layer, weight: Tensor, curvature: Curvature, run: int, least: Tensor | None
) -> qcore.Quantizer:
    view, spec = layer.view, layer.quantizer.spec
    if least is not None:
        least = least.to(weight.device).reshape(view.groups, 1, -1)
    scale, zero_point, codes = round_by_trial(weight, curvature, spec, run, least)
    if spec.granularity == "channel":
        scale, zero_point = scale.flatten(), zero_point.flatten()
    else:
        scale, zero_point = (part[0].movedim(1, view.axis).contiguous() for part in (scale, zero_point))
    return qcore.Quantizer(spec, scale, zero_point, view.stored(codes).to(spec.dtype))
