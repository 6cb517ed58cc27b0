"""The formats that a layer can be moved to, each as a rule over the recipe."""

from __future__ import annotations

from collections.abc import Iterable

from qcore.errors import InputError, suggest
from qcore.quant.rules import FLOAT, Format, Rule
from qcore.quant.target import Target

#: The name of the option that leaves an operation as the recipe has it.
KEEP = "as in the recipe"

_FOUR, _EIGHT, _SIXTEEN = Format(bits=4), Format(bits=8), Format(bits=16)

#: For a target that has no fallback formats of its own. A rule's reason says the step in words.
_DEFAULT_STEPS = {
    "4-bit": Rule(weights=_FOUR, reason="4-bit weights"),
    "4-bit-weight-only": Rule(weights=_FOUR, activations=FLOAT, reason="4-bit weights and float arithmetic"),
    "4-bit-blocks": Rule(type=("MatMul",), weights=Format(bits=4, block=64), activations=FLOAT, reason="4-bit blocks"),
    "8-bit": Rule(weights=_EIGHT, reason="8-bit weights"),
    "dynamic": Rule(weights=_EIGHT, activations=Format(dynamic=True), reason="dynamic ranges"),
    "dynamic-per-row": Rule(
        weights=_EIGHT, activations=Format(dynamic=True, granularity="row"), reason="dynamic ranges per row"
    ),
    "16-bit": Rule(weights=_EIGHT, activations=Format(bits=16, dynamic=False), reason="16-bit activations"),
    "weight-only": Rule(weights=_EIGHT, activations=FLOAT, reason="float arithmetic"),
    "16-bit-weight-only": Rule(weights=_SIXTEEN, activations=FLOAT, reason="16-bit weights"),
    "float": Rule(weights=FLOAT, activations=FLOAT, reason="float"),
}


def fallback_formats(target: Target, names: Iterable[str] | None = None, *, narrower: bool = False) -> dict[str, Rule]:
    """The target's steps of these names. By default all, but those to `narrower` weights than the target's own."""
    steps = dict(target.fallbacks or _DEFAULT_STEPS)
    if names is None:
        own = target.weights.bits
        return {name: rule for name, rule in steps.items() if narrower or rule.weights.spec(target.weights).bits >= own}
    known = {name.casefold(): name for name in steps}
    words = [word.strip().casefold() for word in (names.split(",") if isinstance(names, str) else names)]
    for word in words:
        if word not in known:
            raise InputError(f'there is no format "{word}"{suggest(word, steps)}')
    return {name: rule for name, rule in steps.items() if name.casefold() in words}
