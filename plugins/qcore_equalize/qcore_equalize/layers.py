"""Which layers may be changed."""

from __future__ import annotations

from collections import Counter

import torch

from qcore import Job, Layer, Operation

#: In half precision, rounding the scaled constants would itself change the function.
WIDE_FLOATS = (torch.float32, torch.float64)


def editable_layers(job: Job) -> dict[Operation, Layer]:
    """The layers that no rule keeps in float, and whose weight would not have to be stored a second time."""
    excluded, plan = job.excluded(), job.plan()

    def storage(layer: Layer) -> tuple[int, str]:
        quantizer = plan.input(layer.operation, layer.layout.index)
        return layer.weight.data_ptr(), str(quantizer and quantizer.spec)

    candidates = [layer for layer in job.executor().layers() if layer.operation not in excluded]
    uses = Counter(map(storage, candidates))
    return {layer.operation: layer for layer in candidates if _is_plain(layer) and uses[storage(layer)] == 1}


def _is_plain(layer: Layer) -> bool:
    """Whether it is a convolution or a product with one matrix on the right, of a computed value."""
    if not (layer.kernel or layer.is_linear) or layer.stack or layer.layout.index != 1:
        return False
    if layer.weight.dtype not in WIDE_FLOATS or layer.input in layer.graph.constants:
        return False
    return all(bound.isfinite() for bound in layer.weight.aminmax())
