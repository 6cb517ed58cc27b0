"""What ONNX Runtime's CPU kernels cost, in float multiply-adds.

The constants were fitted to single layers at batch 1 on one AVX2 core without VNNI, where integers gain least. So a
layer that is judged to pay does so on any x86 CPU.
"""

from __future__ import annotations

from dataclasses import dataclass

from qcore.quant.config import Mode
from qcore.quant.costs import Costs, Work

#: Calling any kernel.
_CALL = 60_000
#: A kernel with dynamic ranges takes them in a call of its own. Often it also has a Mul before it, or a Relu behind it
#: that a float Gemm would have fused.
_DYNAMIC_CALLS = 1.5
#: Copying one pixel into a patch, where a Conv's channels do not suit the direct integer kernel.
_PATCH = 100
#: Fetching one weight, which bounds a layer with few rows.
_FLOAT_WEIGHT, _INTEGER_WEIGHT = 6.0, 2.5
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


@dataclass(frozen=True)
class RuntimeCosts(Costs):
    integer_product: float = 0.52

    def time(self, work: Work, mode: Mode) -> float:
        integer = mode in ("integer", "dynamic")
        if not work.channels:
            return 0.0 if work.kind in _VIEWS else super().time(work, mode)
        if work.is_depthwise:
            slow = (3 + 42 / work.channels) * work.padding(16)
            return work.products * (slow if integer else 2.2)
        width = work.channels // work.groups
        if not integer:
            return work.products * work.padding(8) + work.outputs * self.element + work.weights * _FLOAT_WEIGHT
        time = work.products * self.integer_product * work.padding(16) + work.weights * _INTEGER_WEIGHT
        time += work.outputs * 8
        if work.taps > 1 and (work.groups > 1 or work.depth // work.taps % 4 or width % 16):
            time += work.outputs / width * work.taps * _PATCH
        return time + (_DYNAMIC_CALLS * _CALL + 12 * work.inputs if mode == "dynamic" else 0)

    def conversion(self, elements: float) -> float:
        """A Q or DQ, and the change between channels first and last that comes with it."""
        return _CALL + 14 * elements
