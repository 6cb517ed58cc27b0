"""An analysis in a few lines for the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qcore.accuracy import describe_outputs

_MOST_LAYERS = 10
_COLUMNS = {"effect_db": "Effect", "sqnr_db": "So far", "local_weights_db": "Weights", "local_activations_db": "Activ."}


def summarize(report: Mapping[str, Any]) -> list[str]:
    verdict = report["verdict"]
    lines = [verdict["headline"], *describe_outputs(report["outputs"]), *verdict["findings"]]
    if verdict["flags"]:
        lines += [f"{'For more, try' if verdict['passed'] else 'Try next'}: {verdict['flags']}", verdict["advice"]]
    if worst := [layer for layer in report["layers"][:_MOST_LAYERS] if layer["effect_db"] is not None]:
        lines += ["", f"The worst of {len(report['layers'])} layers, with SQNR in dB:"]
        lines.append("".join(f"{title:>8}" for title in ("Share", *_COLUMNS.values())) + "  Layer")
    for layer in worst:
        figures = "".join("       -" if layer[key] is None else f"{layer[key]:8.1f}" for key in _COLUMNS)
        state = "before it was stepped back" if layer["stepped_back"] else layer["mode"]
        lines.append(f"{layer['share']:8.1%}{figures}  {layer['name']} ({layer['type']}, {state})")
    return [_printable(line) for line in (*lines, f"Measured on {report['samples']} samples", *report["notes"])]


def _printable(line: str) -> str:
    """A layer's name must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
