"""What the project's own plugins offer, so that a name that is missing can say what to install.

`python docs/reference.py` writes the table from their entries, and a test holds it current.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

TABLE = Path(__file__).with_suffix(".json")
#: The other plugins that one needs. pip finds them only if it is given their folders too.
_NEEDS = {"qcore-transformers": ("qcore-blocktune", "qcore-fxfront")}


@cache
def _packages() -> dict[str, dict[str, list[str]]]:
    packages: dict[str, dict[str, list[str]]] = json.loads(TABLE.read_text(encoding="utf-8"))
    return packages


def offered(kind: str) -> dict[str, str]:
    """For each name of a kind of entry, its package."""
    return {name: package for package, kinds in _packages().items() for name in kinds.get(kind, ())}


def endings() -> dict[str, list[str]]:
    """For each package, the endings of the outputs that only its backends write."""
    return {package: kinds["ending"] for package, kinds in _packages().items() if "ending" in kinds}


def install_hint(*packages: str) -> str:
    """How to get these plugins, which are not on PyPI."""
    needed = dict.fromkeys(name for package in packages for name in (package, *_NEEDS.get(package, ())))
    folders = " ".join(f"./plugins/{name.replace('-', '_')}" for name in needed)
    return f'in a clone, "pip install {folders}"'
