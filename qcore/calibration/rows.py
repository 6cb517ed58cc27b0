"""The inputs of one layer after another, as rows, for passes that round weights with the help of samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from qcore.execute.frontier import Frontier
from qcore.execute.layer import Layer
from qcore.execute.padding import real_rows
from qcore.execute.samples import Samples
from qcore.pipeline.job import Job


def input_rows(job: Job, layers: Iterable[Layer], samples: Samples) -> Iterator[tuple[Layer, Iterator[Tensor]]]:
    """Each layer in running order, with an iterator over its input: [groups, rows, features] for each batch.

    The rows are those of the quantized model as it stands, so a layer sees the codes that were set for earlier ones.
    They are on the job's device, and padded tokens are left out. Read them before going on to the next layer. The model
    runs once in all. Layers without `has_rows`, and those inside an If, Loop or Scan, are skipped.

    Tables, transposed convolutions, Einsum and recurrent layers have no rows. A plugin's operator has them if it
    declares a matrix with `output_axis=-1`.
    """
    order = {operation: index for index, operation in enumerate(job.graph.operations)}
    chosen = [layer for layer in layers if layer.has_rows and layer.operation in order]
    chosen.sort(key=lambda layer: order[layer.operation])

    @torch.no_grad()
    def batches(frontier: Frontier, layer: Layer) -> Iterator[Tensor]:
        for index in range(len(samples)):
            x = frontier.run("quantized", index, [layer.input])[layer.input]
            if x.numel():
                positions = layer.positions(x, real_rows(frontier.masks(index), x))
                yield layer.rows(layer.quantize_input(x), positions)

    with Frontier({"quantized": job.executor()}, samples) as frontier:
        for layer in job.progress(chosen, "reading inputs"):
            frontier.advance(layer.operation)
            yield layer, batches(frontier, layer)
