"""Rotations folded into the weights (QuaRot, Ashkboos et al. 2024).

A norm without a gain commutes with any rotation. So a whole residual stream can be rotated by the layers that write it,
and rotated back by those that read it. A Hadamard rotation spreads each outlying channel over all the others.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore import Graph, Job
from qcore_equalize.selection import require_at_least
from qcore_equalize.spaces import Axis, Space, find_spaces


def rotation(size: int, generator: torch.Generator) -> Tensor:
    """A Hadamard matrix with random signs, times a random rotation for any odd factor of the size."""
    odd = size // (size & -size)
    matrix: Tensor = torch.linalg.qr(torch.randn(odd, odd, generator=generator)).Q.contiguous()
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, matrix)
    return matrix * (torch.randint(2, (size, 1), generator=generator) * 2 - 1)


@dataclass(frozen=True)
class Rotate:
    """Rotate the stream around RMSNorm and the values of attention, to spread outliers. The float function stays.

    It follows Ashkboos et al. 2024. Only weights change. A stream with a LayerNorm stays as it is, as do values that go
    into a cache. It can do harm, so measure before you keep it.
    """

    #: Whether a weight with several uses, as a table that is also the head, may become several. That costs bytes.
    untie: bool = False
    #: Which rotations are drawn.
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least(self, seed=0)

    def run(self, job: Job) -> None:
        graph, spaces = job.graph, find_spaces(job)
        weights = (layer.weight for layer in job.executor().layers())
        uses = Counter(weight.data_ptr() for weight in weights)
        generator, sizes = torch.Generator().manual_seed(self.seed), []
        untied: dict[int, int] = {}
        shared = [[w for w in _weights(graph, space) if uses[w.data_ptr()] > 1] for space in spaces]
        for space, tied in zip(job.progress(spaces, "rotating"), shared, strict=True):
            if self.untie or not tied:
                _fold_gains(graph, space)
                _rotate(graph, space, rotation(space.size, generator))
                sizes.append(space.size)
                untied |= {weight.data_ptr(): weight.numel() * (uses[weight.data_ptr()] - 1) for weight in tied}
        graph.prune()
        job.details["rotate"] = {"sizes": sizes, "added_weights": sum(untied.values())}
        if not sizes:
            job.notes.append("rotate found nothing that it may rotate.")
        if untied:
            job.notes.append(f"rotate untied shared weights, which adds {sum(untied.values()):,} to the file.")


def _constant(graph: Graph, at: Axis) -> Tensor:
    return graph.constants[at.operation.inputs[at.position]]


def _weights(graph: Graph, space: Space) -> list[Tensor]:
    return [_constant(graph, at) for at in (*space.writers, *space.readers)]


def _fold_gains(graph: Graph, space: Space) -> None:
    gains = {at.operation.outputs[0]: _constant(graph, at) for at in space.gains}
    for at in space.readers:
        if (gain := gains.get(at.operation.inputs[0])) is not None:
            graph.set_constant(at.operation, at.position, _constant(graph, at) * gain.unsqueeze(1 - at.axis))
    for at in space.gains:
        graph.set_constant(at.operation, at.position, torch.ones_like(_constant(graph, at)))


def _rotate(graph: Graph, space: Space, matrix: Tensor) -> None:
    """The inverse is the transpose, so writers and readers take the same matrix along their own axis."""
    for at in (*space.writers, *space.readers):
        moved = _constant(graph, at).movedim(at.axis, -1)
        rotated = (moved.reshape(-1, space.size) @ matrix.to(moved)).reshape(moved.shape)
        graph.set_constant(at.operation, at.position, rotated.movedim(-1, at.axis).contiguous())
