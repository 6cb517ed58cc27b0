"""How long llama.cpp takes for a weight of each type as it generates."""

from __future__ import annotations

from dataclasses import dataclass

from qcore import QuantSpec
from qcore.quant import Costs

#: The time of ggml's dot product for each type as a share of Q4_0's, on one x86 core.
_ARITHMETIC = {
    **{"Q8_0": 1.0, "Q5_1": 1.18, "Q5_0": 1.26, "Q4_1": 0.88, "Q4_0": 1.0, "IQ4_NL": 0.94, "IQ4_XS": 0.8},
    **{"Q6_K": 0.94, "Q5_K": 0.96, "Q4_K": 0.7, "Q3_K": 0.85, "Q2_K": 0.58},
    **{"IQ3_S": 2.87, "IQ3_XXS": 2.37, "IQ2_S": 1.79, "IQ2_XS": 1.85, "IQ2_XXS": 1.86},
}
_BITS_OF_Q4_0 = 4.5


@dataclass(frozen=True)
class GgufCosts(Costs):
    def weight_time(self, spec: QuantSpec | None) -> float:
        """One core is bound by the arithmetic, and many by the bytes. This is halfway."""
        if spec is None:
            return 16 / _BITS_OF_Q4_0
        return (_ARITHMETIC[spec.format.name] + spec.format.bits_per_weight(spec) / _BITS_OF_Q4_0) / 2
