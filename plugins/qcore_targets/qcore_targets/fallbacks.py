"""Where `step-back` may move a layer on a chip, and what each step costs there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from qcore.quant import Costs, Format, Rule, Work
from qcore_targets.chip import Chip

_EIGHT, _FLOAT = Format(bits=8), Format(quantize=False)
#: A round figure for how much slower than the NPU the CPU beside it is. It makes leaving the chip the last resort.
_HOST_SLOWDOWN = 100.0


def fallback_formats(chip: Chip) -> dict[str, Rule]:
    """Empty for a runtime that has float kernels of its own, where any step that it can express will do."""
    if not chip.operators.whole_graph:
        return {}
    steps = {}
    if 4 in chip.weights.allowed("bits"):
        steps["4-bit"] = Rule(weights=Format(bits=4), reason="4-bit weights")
    steps["8-bit"] = Rule(weights=_EIGHT, reason="8-bit weights")
    if 16 in chip.activations.allowed("bits"):
        wide = Format(bits=16, dynamic=False)
        steps["16-bit"] = Rule(weights=_EIGHT, activations=wide, reason="16-bit activations")
    return steps | {"float": Rule(weights=_FLOAT, activations=_FLOAT, reason="float")}


@dataclass(frozen=True)
class ChipCosts(Costs):
    #: The factor on the time of all that is not integer.
    float_slowdown: float = 1.0
    #: What a conversion takes whatever its size.
    call: float = 0.0

    @classmethod
    def of(cls, chip: Chip) -> ChipCosts:
        return cls(float_slowdown=_HOST_SLOWDOWN if chip.operators.whole_graph else 1.0, call=chip.conversion_cost)

    def time(self, work: Work, mode: Literal["integer", "dynamic", "weight-only", "float"]) -> float:
        return super().time(work, mode) * (1.0 if mode == "integer" else self.float_slowdown)

    def wide_time(self, work: Work) -> float:
        """An NPU takes two passes over 16-bit codes."""
        return 2 * self.time(work, "integer") if self.float_slowdown > 1 else super().wide_time(work)

    def conversion(self, elements: float) -> float:
        return super().conversion(elements) + self.call
