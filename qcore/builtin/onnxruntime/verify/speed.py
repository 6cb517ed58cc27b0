"""Explaining why a file is slower than float."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from qcore.builtin.onnxruntime.verify.kernels import LayerKernel

#: A ratio this close to 1 is within the noise of the measurement.
SLOWER = 0.95
#: Below this, calling the kernels takes longer than their arithmetic.
_TINY_MS = 0.5


def why_slower(layers: Sequence[LayerKernel], float_ms: float) -> str:
    """The likeliest reason that a file is slower than its original."""
    counts = Counter(layer.mode for layer in layers)
    if counts["fallback"]:
        return f"{counts['fallback']} of its layers fell back to float kernels, and pay for the conversions on top"
    if counts["weight-only"] and not counts["integer"]:
        return "it stores only its weights as integers, which saves space but no arithmetic"
    if float_ms < _TINY_MS:
        return "the model is too small to gain, as calls and conversions outweigh its arithmetic"
    if not counts["integer"]:
        return "none of its layers runs on an integer kernel"
    return "converting between float and integer costs more than the integer kernels save on this CPU"
