"""What LiteRT's CPU kernels cost, in float multiply-adds.

The constants were fitted to single operators at batch 1 on one x86 core. Float and int8 operators run in XNNPACK. Those
that it lacks, and all in 16 bits, run in LiteRT's own plain loops.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from qcore.quant import Costs, Work

#: Fetching one weight, which bounds a layer with few rows.
_FLOAT_WEIGHT, _INTEGER_WEIGHT = 6.0, 1.5
#: One product of a depthwise Conv, where integers gain nothing.
_FLOAT_DEPTHWISE, _INTEGER_DEPTHWISE = 3.2, 3.4
#: Scaling one sum to its output's grid.
_REQUANTIZING = 11.0
#: Taking ranges at run time: for each input, and for each row of a matrix or pixel of a 1×1 Conv.
_RANGE_INPUT, _RANGE_ROW = 10.0, 2200.0
#: The output channels that a kernel computes at once, and the input channels that an integer one reads at once.
_LANES, _INTEGER_DEPTH = 16, 8
_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
#: For each output of an operator in int8. A function of one value is a table look-up.
_INT8 = {
    **dict.fromkeys(("Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu"), 3.0),
    **dict.fromkeys(("Add", "Sub"), 11.0),
    "Mul": 22.0,
    "Softmax": 235.0,
    "AveragePool": 430.0,
    **dict.fromkeys(("Relu", "Clip"), 850.0),  # where no layer takes them in
}
#: In 16 bits: one product, one of a depthwise Conv, and one element of any other operator that computes.
_WIDE_PRODUCT, _WIDE_DEPTHWISE, _WIDE_ELEMENT = 40.0, 150.0, 400.0
#: A layer in 16 bits takes this for each output as well.
_WIDE_OUTPUT = 850.0
_COPIES = frozenset({"Concat", "Slice", "Split", "Pad", "Transpose"})


@dataclass(frozen=True)
class LiteRtCosts(Costs):
    #: With VNNI it is 0.25. A mix that is judged to pay at twice that also does on a CPU without such instructions.
    integer_product: float = 0.5
    #: Converting one element: between float and int8, or where there is no float, between int8 and int16.
    converted_element: float = 5.5

    @classmethod
    def of(cls, *, integer_io: bool) -> LiteRtCosts:
        return cls(converted_element=320.0) if integer_io else cls()

    def time(self, work: Work, mode: Literal["integer", "dynamic", "weight-only", "float"]) -> float:
        integer = mode in ("integer", "dynamic")
        if work.kind in _VIEWS:
            return 0.0
        if not work.channels:
            return work.outputs * _INT8[work.kind] if integer and work.kind in _INT8 else super().time(work, mode)
        if work.is_depthwise:
            return work.products * work.padding(_LANES) * (_INTEGER_DEPTHWISE if integer else _FLOAT_DEPTHWISE)
        outputs = work.outputs * work.padding(_LANES)
        if not integer:
            return outputs * work.depth + work.outputs * self.element + work.weights * _FLOAT_WEIGHT
        depth = max(work.depth, work.taps * _INTEGER_DEPTH)
        time = outputs * (depth * self.integer_product + _REQUANTIZING) + work.weights * _INTEGER_WEIGHT
        if mode == "dynamic":
            rows = work.outputs / work.channels if work.taps == 1 else 0
            time += work.inputs * _RANGE_INPUT + rows * _RANGE_ROW
        return time

    def row_time(self, work: Work) -> float:
        return self.time(work, "dynamic")

    def wide_time(self, work: Work) -> float:
        if work.kind in _VIEWS | _COPIES:
            return self.time(work, "float")
        if not work.channels:
            return max(work.inputs, work.outputs) * _WIDE_ELEMENT
        if work.is_depthwise:
            return work.products * _WIDE_DEPTHWISE
        return work.products * _WIDE_PRODUCT + work.outputs * _WIDE_OUTPUT

    def conversion(self, elements: float) -> float:
        return elements * self.converted_element
