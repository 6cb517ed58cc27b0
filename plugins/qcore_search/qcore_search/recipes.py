"""Writing a recipe to a file."""

from __future__ import annotations

import os

import tomli_w

import qcore

_HEADER = "# Written by qcore search. Use it with --recipe, and with the same model, samples and backend.\n"


def write_recipe(recipe: qcore.Recipe, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a recipe, such as the `recipe` of a search's result, as a TOML file."""
    content = recipe.to_dict()
    # TOML has no null, and an option reads "none" as one.
    for options in content["passes"].values():
        options.update({key: "none" for key, value in options.items() if value is None})
    with qcore.FilePlan(force=force).write(path) as scratch:
        scratch.write_text(_HEADER + tomli_w.dumps(content), encoding="utf-8")
