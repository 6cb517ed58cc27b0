"""`qcore plugins`."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from qcore.errors import listing
from qcore.plugin.hookspecs import HOOKS
from qcore.plugin.registry import Plugin, Registry

_MOST_NAMES = 24


class Plugins:
    """List each plugin with its package, version, entries and problems. It exits with 0 either way.

    - If a plugin's import fails, a hook is misspelt or unmarked, or a hook raises or returns the wrong thing, the whole
      plugin is left out and all others work. An error about a missing name then mentions the failure.
    - A `"module:attribute"` that cannot be imported is an error when that entry is used. This command does not import
      it.
    - An `accepts` that raises gives a warning, and counts as a no.
    - If a plugin reuses a built-in name, the built-in is used.
    - If two plugins offer one name, using it is an error that names both packages.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="print the list as JSON")

    def run(self, arguments: argparse.Namespace, registry: Registry) -> int:
        plugins = [_describe(plugin, registry) for plugin in registry.plugins]
        if arguments.json:
            print(json.dumps({"plugins": plugins}, indent=2))
        else:
            print("\n\n".join("\n".join(_lines(plugin)) for plugin in plugins))
        return 0


def _describe(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    offers = {
        hook.removeprefix("qcore_"): names
        for hook, kind in HOOKS.items()
        if (names := sorted({entry.key for entry in plugin.entries if isinstance(entry, kind)}))
    }
    about = {"name": plugin.name, "package": plugin.package, "version": plugin.version}
    return about | {"offers": offers, "problems": registry.problems(plugin)}


def _lines(plugin: Mapping[str, Any]) -> Iterator[str]:
    yield f"{plugin['name']} ({plugin['package']} {plugin['version']}".rstrip() + ")"
    for kind, names in plugin["offers"].items():
        yield textwrap.fill(
            listing(names, _MOST_NAMES),
            width=100,
            initial_indent=f"  {kind}:".ljust(13),
            subsequent_indent=" " * 13,
            break_on_hyphens=False,
        )
    yield from (f"  problem:   {problem}" for problem in plugin["problems"])
