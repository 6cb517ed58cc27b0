"""Write reference.md from the code of the core and of the installed plugins:  python docs/reference.py"""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import qcore
from qcore.arguments import add_job_arguments
from qcore.plugin import hookspecs

PAGE = Path(__file__).with_suffix(".md")
HEAD = """# Reference

Generated from the code by `python docs/reference.py`. Options are written `NAME:key=value,…`, or as a recipe's table.
"""


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def summary(item):
    return " ".join(inspect.getdoc(item).split("\n\n")[0].split())


def meanings(cls):
    """The `#:` comment above each field."""
    found = {}
    for owner in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for comment, field in re.findall(r"((?:^    #:.*\n)+)    (\w+):", inspect.getsource(owner), re.M):
            found[field] = " ".join(comment.replace("#:", "").split())
    return found


def options(cls):
    about, rows = meanings(cls), []
    for field in (field for field in dataclasses.fields(cls) if field.init):
        default = "required" if field.default is dataclasses.MISSING else field.default
        default = "none" if default in (None, ()) else str(default).lower() if isinstance(default, bool) else default
        rows.append([f"`{field.name}`", str(default), about[field.name]])
    return "\n" + table(["Option", "Default", "Meaning"], rows) if rows else ""


def flags(configure):
    parser = argparse.ArgumentParser(add_help=False)
    configure(parser)
    rows = []
    for action in parser._actions:
        value = action.metavar or "|".join(action.choices or ()) or ("" if action.nargs == 0 else action.dest.upper())
        rows.append([f"`{' '.join([', '.join(action.option_strings), value]).strip()}`", action.help])
    return rows


def command(entry, shared):
    rows = flags(entry.load()().configure)
    if not all(row in rows for row in shared):
        return table(["Argument", "Meaning"], rows)
    return table(["Argument", "Meaning"], [row for row in rows if row not in shared]) + "\nAnd the shared arguments.\n"


def public_name(module, name):
    item = getattr(module, name)
    if item is qcore.hookimpl:
        return [f"`{name}`", "The decorator that marks a plugin's hook."]
    if inspect.isclass(item) and item.__name__ != name:
        return [f"`{name}`", f"Another name for `{item.__name__}`."]
    if not inspect.isfunction(inspect.unwrap(item)):
        return [f"`{name}`", summary(item)]
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = (marks.get(p.kind, "") + p.name for p in inspect.signature(item).parameters.values())
    return [f"`{name}({', '.join(parameters)})`", summary(item)]


def sections(registry):
    ours = [plugin for plugin in registry.plugins if plugin.package.startswith("qcore-")]

    def entries(kind):
        return [(entry, plugin.package) for plugin in ours for entry in plugin.entries if isinstance(entry, kind)]

    yield "## Hooks\n"
    for hook, kind in hookspecs.HOOKS.items():
        about = f"{summary(getattr(hookspecs, hook))} It returns a list of `{kind.__name__}`."
        yield f"### `{hook}`\n\n{about}\n\n{inspect.getdoc(kind)}\n"
    yield "## Recipes\n"
    recipes = sorted(entries(qcore.RecipeEntry), key=lambda pair: (pair[1] != "qcore-ptq", pair[1], pair[0].name))
    loaded = [(qcore.load_recipe(entry.name, registry), package) for entry, package in recipes]
    rows = [[f"`{r.name}`", package, r.description, ", ".join(r.passes)] for r, package in loaded]
    yield table(["Recipe", "Package", "Means", "Passes, besides those that every quantizing recipe has"], rows)
    kinds = {"Passes": qcore.PassEntry, "Observers": qcore.ObserverEntry, "Backends": qcore.BackendEntry}
    kinds |= {"Frontends": qcore.FrontendEntry, "Readers": qcore.ReaderEntry, "Metrics": qcore.MetricEntry}
    for title, kind in kinds.items():
        yield f"## {title}\n"
        for entry, package in entries(kind):
            stage = f", stage `{entry.stage}`" if kind is qcore.PassEntry else ""
            yield f"### `{entry.name}`\n\nFrom {package}{stage}. {summary(entry.load())}\n{options(entry.load())}"
    rows = [[f"`{entry.name}`", package, summary(entry.load())] for entry, package in entries(qcore.FormatEntry)]
    yield f"## Number formats\n\n{table(['Kind', 'Package', 'Means'], rows)}"
    shared = flags(add_job_arguments)
    yield f"## Commands\n\n### Shared arguments\n\n{table(['Argument', 'Meaning'], shared)}"
    for entry, package in entries(qcore.CommandEntry):
        yield f"### `qcore {entry.name}`\n\nFrom {package}: {entry.help}.\n\n{command(entry, shared)}"
    yield "## Python names\n"
    plugins = sorted(folder.name for folder in (PAGE.parent.parent / "plugins").iterdir())
    for module in map(importlib.import_module, ["qcore", "qcore.arguments", "qcore.testing", *plugins]):
        names = (name for name in getattr(module, "__all__", ()) if name not in hookspecs.HOOKS)
        if rows := [public_name(module, name) for name in names]:
            yield f"### `{module.__name__}`\n\n{table(['Name', 'Means'], rows)}"


def render():
    return "\n".join([HEAD, *sections(qcore.Registry())])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
