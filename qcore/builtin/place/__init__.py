"""Deciding which values are quantized, by a target's rules and a recipe's."""

from qcore.builtin import implied
from qcore.plugin.entries import FormatEntry, PassEntry
from qcore.plugin.hookspecs import hookimpl

_FORMATS = {"int": "INTEGER", "e4m3": "E4M3", "e5m2": "E5M2"}


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [PassEntry("place", f"{__name__}.place:Place", "place", implied=implied.by_quantizing)]


@hookimpl
def qcore_formats() -> list[FormatEntry]:
    return [FormatEntry(name, f"qcore.quant.formats:{constant}") for name, constant in _FORMATS.items()]
