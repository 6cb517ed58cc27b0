"""Skip connections: a kernel that adds one to its own sum needs that input quantized, and its sum left alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import qcore
from qcore.quant import RequestedFormat
from qcore_targets.chip import Chip


class Residual(NamedTuple):
    layer: qcore.Operation
    adder: qcore.Operation
    #: Which input of the Add skips the layer.
    skip: int


def find_residuals(chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig) -> Iterator[Residual]:
    """The sums of an integer layer and another value, whose result is quantized."""
    for adder in graph.walk():
        if adder.kind != "Add" or len(set(adder.inputs) - graph.constants.keys()) != 2:
            continue
        follower = graph.sole_consumer(adder.outputs[0], "Identity", *chip.fusions.get("Add", ()))
        last = follower if follower and not config.output(adder) else adder
        if not config.output(last) and not any(map(config.input, graph.consumers(last.outputs[0]))):
            continue
        for index, name in enumerate(adder.inputs):
            layer = graph.producer(name)
            if layer and layer.kind in chip.operators.residual and config.input(layer) and graph.sole_consumer(name):
                yield Residual(layer, adder, 1 - index)
                break


def fuse_residuals(
    chip: Chip, graph: qcore.Graph, config: qcore.QuantConfig, requested: Mapping[qcore.Operation, RequestedFormat]
) -> None:
    for layer, adder, skip in list(find_residuals(chip, graph, config)):
        data = config.input(layer)
        assert data is not None
        if config.input(adder, skip):
            config.set_output(layer, 0, None)
            config.set_input(adder, 1 - skip, None)
        elif requested[adder].activations.quantize and adder.name not in config.reasons:
            # Placement has passed it over only because the skip comes from a float operator.
            config.set_input(adder, skip, qcore.Quantizer(data.spec, observer=data.observer))
        else:
            continue
        config.reasons[adder.name] = f'fused into "{layer.name}", with its residual input quantized'
