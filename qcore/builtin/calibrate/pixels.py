"""Ranges for inputs that were 8-bit pixels before they were floats.

An observer takes rounding errors as spread evenly over a step. Pixels may all lie on the codes, and cost nothing. Or
they all lie midway between two, as `pixel / 127.5 - 1` does on the grid from -1 to 1. That triples the error, and
leaves each code to the runtime's last bit.
"""

from __future__ import annotations

import torch

from qcore.builtin.calibrate.observers import MeanSquaredError
from qcore.pipeline.job import Job
from qcore.quant.quantizer import Quantizer

#: How many samples a range is tried on, and the share of the error that it may leave at most.
_SAMPLES, _CLEAR_GAIN = 4, 0.5
#: The fewer steps a range is widened by, the more alike are the errors of like pixels, which edge filters then cancel.
_EXTRA_STEPS = (0, 1, 3)


def fit_to_pixels(job: Job, quantizer: Quantizer, name: str) -> None:
    """Take an input's whole range, or one that is a few steps wider, if that rounds its samples clearly better."""
    spec, observer = quantizer.spec, quantizer.observed
    if not (isinstance(observer, MeanSquaredError) and spec.format.uniform and spec.granularity == "tensor"):
        return
    values = torch.cat([feed[name].flatten().float().cpu() for feed in job.samples.subset(_SAMPLES)])

    def error(candidate: Quantizer) -> float:
        return float((candidate(values) - values).square().mean())

    low, high, steps = observer.histogram.low, observer.histogram.high, spec.highest - spec.lowest
    for extra in _EXTRA_STEPS:
        ends = low * (1 + extra / steps), high * (1 + extra / steps)
        if error(Quantizer(spec).set_range(*ends)) < _CLEAR_GAIN * error(quantizer):
            quantizer.set_range(*ends)
            return
