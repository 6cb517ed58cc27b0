"""Timing two models against each other, and explaining a loss."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence

from qcore.builtin.onnxruntime.verify.kernels import Layer

_SECONDS = 1.5
_FEWEST_PAIRS, _MOST_PAIRS = 5, 200
#: A ratio this close to 1 is within the noise of the measurement.
SLOWER = 0.95
#: Below this, calling the kernels takes longer than their arithmetic.
_TINY_MS = 0.5

Call = Callable[[], object]


def measure(pairs: Sequence[tuple[Call, Call]]) -> dict[str, float]:
    """Time float and quantized calls back to back, so that other work on the machine slows both alike."""
    for call in itertools.chain(*pairs):
        call()  # the first run on a shape allocates
    times: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _SECONDS
    for before, after in itertools.islice(itertools.cycle(pairs), _MOST_PAIRS):
        times.append((_milliseconds(before), _milliseconds(after)))
        if len(times) >= _FEWEST_PAIRS and time.perf_counter() > deadline:
            break
    return {
        "float_ms": round(statistics.median(before for before, _ in times), 4),
        "quantized_ms": round(statistics.median(after for _, after in times), 4),
        "speedup": round(statistics.median(before / after for before, after in times), 3),
    }


def _milliseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def why_slower(layers: Sequence[Layer], float_ms: float) -> str:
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
