"""A Q/DQ model as the source: its float form, and the passes that keep its scales and codes."""

from qcore.builtin import implied
from qcore.plugin.entries import PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry("lift", f"{__name__}.lift:Lift", "load", before=["end-at", "convert-opset"], implied=implied.always),
        PassEntry("keep-scales", f"{__name__}.keeping:KeepScales", "place", after=["place"]),
        PassEntry("compare-scales", f"{__name__}.comparing:CompareScales", "calibrate", after=["calibrate"]),
    ]
