"""The standard recipes."""

from pathlib import Path

from qcore.plugin.entries import RecipeEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_recipes() -> list[RecipeEntry]:
    return [RecipeEntry(path.stem, path) for path in Path(__file__).parent.glob("*.toml")]
