"""Rewrites of the float graph."""

from qcore.builtin import implied
from qcore.plugin.entries import PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry(
            "widen-float16",
            f"{__name__}.float16:WidenFloat16",
            "prepare",
            before=["fold-constants"],
            implied=implied.by_quantizing,
        ),
        PassEntry(
            "fix-shapes",
            f"{__name__}.fixed_shapes:FixShapes",
            "prepare",
            before=["fold-constants"],
            implied=implied.by_input_shape,
        ),
        PassEntry("fold-constants", f"{__name__}.constants:FoldConstants", "prepare"),
        PassEntry("clean-up", f"{__name__}.cleanup:CleanUp", "prepare", after=["fold-constants"]),
        PassEntry("fold-batchnorm", f"{__name__}.batchnorm:FoldBatchNorm", "prepare", after=["clean-up"]),
    ]
