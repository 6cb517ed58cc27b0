"""`--labels`: top-1 or mAP of the float model and of the written file, on labelled photos."""

from qcore.builtin import implied
from qcore.plugin.entries import PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    after = ("end-at", "convert-opset")
    return [PassEntry("labels", f"{__name__}.reading:ReadLabels", "load", after=after, implied=implied.by_labels)]
