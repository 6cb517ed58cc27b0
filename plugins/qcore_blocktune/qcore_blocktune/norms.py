"""The gains of normalizations that can be trained without changing the float model's function.

A channel's gain is multiplied by a factor, and the float weights that read the channel are divided by it. Their codes
stay as they are, so only the quantized model feels the factor.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

import qcore
from qcore import Layer, Operation, Quantizer

#: The inputs that hold the gain and any bias. A Mul by a vector is the end of a normalization that is spelt out.
_GAINS = {"LayerNormalization": (1, 2), "RMSNormalization": (1,), "SimplifiedLayerNormalization": (1,), "Mul": (0, 1)}


@dataclass(frozen=True)
class Norm:
    #: The names of its gain and any bias.
    gains: list[str]
    #: The names of the weights that read it, each with its axis of input channels.
    readers: dict[str, int]
    #: The logarithm of each channel's factor.
    log_gain: Tensor

    def rescaled(self, graph: qcore.Graph) -> dict[str, Tensor]:
        """The constants with the factors folded in."""
        factors, constants = self.log_gain.detach().exp().cpu(), graph.constants
        gains = {name: constants[name] * factors for name in self.gains}
        return gains | {name: constants[name] / factors.unsqueeze(1 - axis) for name, axis in self.readers.items()}


def find_norm(job: qcore.Job, operation: Operation, fixed: Container[Quantizer | None]) -> Norm | None:
    """The operation as a norm, if only matrices read it whose quantizers are among those with `fixed` codes."""
    graph, output = job.graph, operation.outputs[0]
    gains = [name for name in map(operation.input, _GAINS.get(operation.kind, ())) if name]
    if operation.kind == "Mul":
        gains = [name for name in gains if name in graph.constants]
    if not gains or graph.is_output(output) or job.config.mode(graph, operation) != "float":
        return None
    readers = {}
    for reader in graph.consumers(output):
        if reader.kind == "Shape":
            continue
        layer = Layer.of(graph, reader)
        if not (layer and layer.is_dense) or output in reader.inputs[1:] or job.config.input(reader, 1) not in fixed:
            return None
        readers[reader.inputs[1]] = layer.feature_axis
    if not readers or not all(_is_private(graph, name) for name in (*gains, *readers)):
        return None
    shapes = {graph.constants[name].shape for name in gains}
    shapes |= {graph.constants[name].shape[axis : axis + 1] for name, axis in readers.items()}
    if len(shapes) > 1:
        return None
    return Norm(gains, readers, torch.zeros(shapes.pop(), device=job.device, requires_grad=True))


def _is_private(graph: qcore.Graph, name: str) -> bool:
    return name in graph.constants and graph.constants[name].dtype == torch.float32 and graph.fan_out(name) == 1
