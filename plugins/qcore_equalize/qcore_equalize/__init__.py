"""Rewrites that move range to where it does no harm. Nothing heavy is imported here."""

from pathlib import Path

import qcore


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    # Equalization would undo a smoothing, and the others work on what it leaves.
    later = ["split-channels", "smooth"]
    return [
        qcore.PassEntry("equalize", "qcore_equalize.equalize:Equalize", before=later),
        qcore.PassEntry(
            "equalize-activations",
            "qcore_equalize.activations:EqualizeActivations",
            after=["equalize", *later, "scale-channels", "hard-activations"],
        ),
        qcore.PassEntry("split-channels", "qcore_equalize.split:SplitChannels"),
        qcore.PassEntry("smooth", "qcore_equalize.smooth:Smooth", before=["scale-channels"]),
    ]


@qcore.hookimpl
def qcore_recipes() -> list[qcore.RecipeEntry]:
    return [qcore.RecipeEntry("int8-per-tensor", Path(__file__).with_name("int8-per-tensor.toml"))]
