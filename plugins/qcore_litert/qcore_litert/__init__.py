"""LiteRT: .tflite files for phones and microcontrollers. Nothing heavy is imported here."""

from pathlib import Path

import qcore

__all__ = ["qcore_backends", "qcore_passes", "qcore_recipes"]


@qcore.hookimpl
def qcore_backends() -> list[qcore.BackendEntry]:
    return [qcore.BackendEntry("litert", "qcore_litert.backend:LiteRt", endings=[".tflite"])]


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    after = ["fix-shapes", "fold-constants", "clean-up", "fold-batchnorm"]
    return [qcore.PassEntry("prepare-litert", "qcore_litert.prepare:Prepare", "prepare", after=after)]


@qcore.hookimpl
def qcore_recipes() -> list[qcore.RecipeEntry]:
    return [qcore.RecipeEntry(path.stem, path) for path in Path(__file__).with_name("recipes").glob("*.toml")]
