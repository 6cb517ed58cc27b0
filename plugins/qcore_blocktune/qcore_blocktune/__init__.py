"""Tune a quantized model block by block against its float self. Nothing heavy is imported until it is used."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import qcore

if TYPE_CHECKING:
    from qcore_blocktune.blocks import split_into_blocks

__all__ = ["split_into_blocks"]


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    return [
        qcore.PassEntry("gptq", "qcore_blocktune.gptq:Gptq", "tune", after=["bias-correction"]),
        qcore.PassEntry("blocktune", "qcore_blocktune.training:Blocktune", "tune", after=["bias-correction", "gptq"]),
        qcore.PassEntry(
            "distil", "qcore_blocktune.distil:Distil", "tune", after=["bias-correction", "gptq", "blocktune"]
        ),
    ]


@qcore.hookimpl
def qcore_recipes() -> list[qcore.RecipeEntry]:
    return [qcore.RecipeEntry(path.stem, path) for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'qcore_blocktune' has no attribute '{name}'")
        return getattr(import_module("qcore_blocktune.blocks"), name)
