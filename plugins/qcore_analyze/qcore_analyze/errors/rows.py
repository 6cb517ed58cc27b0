"""A site's measures as JSON data: its row in the table, and what its charts are drawn from."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

import qcore
from qcore_analyze.errors.grids import ends, per_tensor
from qcore_analyze.errors.sums import Distribution, decibels
from qcore_analyze.errors.sweeps import Measures
from qcore_analyze.saturation.spectrum import Saturation

#: More channels than this are drawn in groups, which keeps the report of a deep and wide model small.
_MOST_BARS = 128


def short(number: float, digits: int = 4) -> float:
    return float(f"{number:.{digits}g}")


def figures(measures: Measures) -> dict[str, Any]:
    site, values, cosine = measures.site, measures.values, measures.built_up.cosine
    return {
        "effect_db": decibels(measures.effect),
        "weights_effect_db": decibels(sum(measures.effects.get(port, 0) for port in site.weight_ports)),
        "activations_effect_db": decibels(sum(measures.effects.get(port, 0) for port in site.activation_ports)),
        "sqnr_db": decibels(measures.built_up.share),
        "cosine": cosine and round(cosine, 6),
        "local_db": decibels(measures.weights.share + measures.activations.share),
        "local_weights_db": decibels(measures.weights.share),
        "local_activations_db": decibels(measures.activations.share),
        "value": "output" if site.shown_input is None else "input",
        "min": short(values.range[0]),
        "max": short(values.range[1]),
        "clipped": short(values.clipped),
        "channel_spread": values.spread and short(values.spread),
    }


def saturation_figures(record: Saturation | None) -> dict[str, Any]:
    return {
        "saturation": record and round(record.saturation, 2),
        "intrinsic_dimension": record and record.intrinsic_dimension,
        "width": record and record.width,
        "observations": record and record.observations,
    }


def charts(measures: Measures) -> dict[str, Any]:
    site, values, grid = measures.site, measures.values, None
    if quantizer := site.shown_quantizer:
        low, high, step = (short(end, 6) for end in ends(per_tensor(quantizer, *values.range)))
        grid = {"low": low, "high": high, "step": step if quantizer.spec.kind == "int" else None}
    found = {"values": _chart(values, values.lows, values.highs, grid)}
    if site.layer and site.layer.quantizer:
        found["weights"] = _weight_chart(site.layer, site.layer.quantizer)
    return found


def _weight_chart(layer: qcore.Layer, quantizer: qcore.Quantizer) -> dict[str, Any]:
    """Each channel has a scale of its own, so the histogram is in codes."""
    spec, weight, layout, codes = quantizer.spec, layer.weight, layer.layout, Distribution()
    scale, zero_point = quantizer.grid(weight)
    steps = weight / scale + zero_point
    codes.widen(steps.reshape(1, -1), 0)
    codes.count(steps, None)
    channels = qcore.QuantSpec(granularity="channel", axis=layout.axis, groups=layout.groups)
    grid = {"low": spec.lowest, "high": spec.highest, "step": 1 if spec.kind == "int" else None}
    return _chart(codes, *channels.extremes(weight), grid)


def _chart(values: Distribution, lows: Tensor, highs: Tensor, grid: dict[str, Any] | None) -> dict[str, Any]:
    group = max(1, math.ceil(len(lows) / _MOST_BARS))
    return {
        "span": [short(end, 6) for end in values.span],
        "counts": values.counts.long().tolist(),
        "grid": grid,
        "group": group,
        "lows": [short(float(part.min()), 3) for part in lows.split(group) if len(part)],
        "highs": [short(float(part.max()), 3) for part in highs.split(group) if len(part)],
    }
