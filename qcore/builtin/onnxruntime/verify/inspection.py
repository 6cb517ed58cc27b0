"""What ONNX Runtime makes of a quantized file."""

from __future__ import annotations

from collections import Counter
from typing import Any, get_args

from qcore.builtin.onnxruntime.verify import hazards
from qcore.builtin.onnxruntime.verify.kernels import Mode, find_layers
from qcore.builtin.onnxruntime.verify.model import QuantizedFile
from qcore.builtin.onnxruntime.verify.steps import compare_layers
from qcore.errors import InputError, listing
from qcore.execute.samples import Samples
from qcore.onnx.runner import OnnxRunner
from qcore.pipeline.runner import Findings
from qcore.pipeline.timing import measure

#: A ratio this close to 1 is within the noise of the measurement.
_SLOWER = 0.95
#: Below this, calling the kernels takes longer than their arithmetic.
_TINY_MS = 0.5


def inspect_file(file: QuantizedFile, reference: OnnxRunner, runner: OnnxRunner, singles: Samples) -> Findings:
    """Everything but fidelity: size, speed, kernels, and the ways in which a kernel can be wrong."""
    timing = measure([(reference.timer(feed), runner.timer(feed)) for feed in singles])
    layers = find_layers(file)
    counts = Counter(layer.mode for layer in layers)
    saturating, mistakes = hazards.saturating(file, layers), hazards.mistakes(file, layers)
    warnings = list(mistakes)
    if saturating:
        warnings.append(
            f"the int8 weights of {listing(saturating, 3)} can saturate on x86 CPUs without VNNI, and give wrong "
            "numbers there: two neighbours sum past ±128"
        )
    if timing["speedup"] < _SLOWER:
        warnings.append(f"the file is slower than float: {_why_slower(counts, timing['float_ms'])}")
    exactness: dict[str, Any] = {"checked": 0, "first_mismatch": None}
    try:
        gaps = compare_layers(file, singles[0])
    except InputError as error:
        exactness["skipped"] = str(error)
    else:
        exactness["checked"] = len(gaps)
        if gap := next((gap for gap in gaps if gap.steps > 1), None):
            exactness["first_mismatch"] = {"layers": list(gap.layers), "value": gap.value, "steps": round(gap.steps, 1)}
            warnings.append(
                f"{' or '.join(gap.layers[:4])} is the first layer that the runtime computes wrongly here: "
                f"{gap.steps:.3g} steps from exact arithmetic on the same inputs"
            )
    details = {
        **timing,
        "timed_batch": max(singles.sizes),
        "kernels": {mode: counts[mode] for mode in get_args(Mode)},
        "layers": [
            {"name": layer.operation.name, "type": layer.operation.type, "mode": layer.mode, "reason": layer.reason}
            for layer in layers
        ],
        "saturating": saturating,
        "mistakes": mistakes,
        "exactness": exactness,
    }
    return Findings(warnings=warnings, details=details, files=file.graph.sources)


def _why_slower(counts: Counter[Mode], float_ms: float) -> str:
    """The likeliest reason that a file is slower than its original."""
    if counts["fallback"]:
        return f"{counts['fallback']} of its layers fell back to float kernels, and pay for the conversions on top"
    if counts["weight-only"] and not counts["integer"]:
        return "it stores only its weights as integers, which saves space but no arithmetic"
    if float_ms < _TINY_MS:
        return "the model is too small to gain, as calls and conversions outweigh its arithmetic"
    if not counts["integer"]:
        return "none of its layers runs on an integer kernel"
    return "converting between float and integer costs more than the integer kernels save on this CPU"
