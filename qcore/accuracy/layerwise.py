"""Comparing what a layer gave, in a runtime, on a device or in the simulation, with what it should have given."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from qcore.pipeline.sqnr import Sqnr, decibels


class Difference(NamedTuple):
    #: The layout that was compared.
    found: Tensor
    #: The SQNR, in dB.
    decibels: float
    #: The largest finite error, in steps of the grid; 0 without one.
    steps: float


def compare_layer(
    expected: Tensor, *layouts: Tensor, step: Tensor | float | None = None, total: Sqnr | None = None
) -> Difference:
    """One value against the closest of the `layouts` that it may have been given in, each of the expected shape.

    They hold numbers or codes, and `step` is their grid's. `total` gathers the sums of many feeds.
    """
    found = layouts[0]
    if len(layouts) > 1:
        found = min(layouts, key=lambda layout: float((layout.double() - expected.double()).square().sum()))
    share = (total or Sqnr.whole()).accumulate(expected.float(), found.float())
    steps = 0.0
    if step is not None and expected.numel():
        steps = float((found.double() - expected.double()).nan_to_num(0, 0, 0).abs().max() / step)
    return Difference(found, decibels(1, share), steps)
