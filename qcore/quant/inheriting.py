"""Carrying what was calibrated over to a new placement."""

from __future__ import annotations

from qcore.graph.graph import Graph
from qcore.quant.config import QuantConfig


def inherit_ranges(graph: Graph, old: QuantConfig, new: QuantConfig) -> None:
    """Give new quantizers the scales of old ones in the same format, or else what was observed of their value."""
    placed = {port: q for port, q in old.items() if port.operation in graph and q.scale is not None}
    ranges = {(port.value(graph), q.spec, q.observer, q.fixed_range): q for port, q in placed.items()}
    observed = {(port.value(graph), q.observer): q.observed for port, q in placed.items()}
    for port, quantizer in new.items():
        value = port.value(graph)
        if value in graph.constants:  # a weight's codes belong to one layer
            known = placed[port] if port in placed and placed[port].spec == quantizer.spec else None
        else:
            known = ranges.get((value, quantizer.spec, quantizer.observer, quantizer.fixed_range))
        if known and quantizer.scale is None:
            quantizer.scale, quantizer.zero_point, quantizer.codes = known.scale, known.zero_point, known.codes
        quantizer.observed = quantizer.observed or observed.get((value, quantizer.observer))
