"""Write the reference from the code of the core and of the installed plugins:  python docs/reference.py"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import qcore
from qcore import limits
from qcore.arguments import add_job_arguments
from qcore.builtin.operators import KERNELS
from qcore.execute.control import CONTROL
from qcore.onnx.opset import convert_opset
from qcore.pipeline import load_recipe
from qcore.plugin import catalog, hookspecs

DOCS = Path(__file__).parent
PLUGINS = DOCS.parent / "plugins"
HEAD = """# Reference

Generated from the code by `python docs/reference.py`.

Options are written `NAME:key=value,…`, or as a recipe's table. `-` and `_` are the same in a key. A list is written
`layers=a,b,c`, and no value `none`. A switch takes `true`, `yes`, `on`, `1` or their opposites, and a first key alone
means true.
"""
LIBRARIES = (
    "accuracy",
    "arguments",
    "calibration",
    "data",
    "errors",
    "execute",
    "files",
    "graph",
    "onnx",
    "pipeline",
    "quant",
    "scratch",
    "testing",
)
#: The classes whose members are listed, besides every protocol.
INTERFACES = (
    "Evaluation",
    "Evaluator",
    "Executor",
    "Findings",
    "Graph",
    "Job",
    "Layer",
    "Metric",
    "NumberFormat",
    "Operation",
    "QuantConfig",
    "QuantSpec",
    "Quantizer",
    "ReadRequest",
    "Request",
    "Result",
    "Samples",
    "Target",
    "Trial",
    "ValueType",
    "WeightInput",
    "WrittenFile",
)
#: The package whose docstring opens a section.
INTRODUCTIONS = {"Readers": "qcore.builtin.readers", "Metrics": "qcore.accuracy.metrics"}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def summary(item):
    return " ".join(inspect.getdoc(item).split("\n\n")[0].split())


def details(item):
    """The paragraphs of a docstring after its first, each with the blank line before it."""
    rest = inspect.cleandoc(item.__doc__ or "").partition("\n\n")[2]
    return f"\n{rest}\n" if rest else ""


def introduction(package):
    return details(importlib.import_module(package))


def meanings(cls):
    """The `#:` comment above each field."""
    found = {}
    for owner in (owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("qcore")):
        for comment, field in re.findall(r"((?:^ +#:.*\n)+) +(?:self\.)?([a-z]\w*)", inspect.getsource(owner), re.M):
            if field != "self":  # a private one
                found[field] = " ".join(comment.replace("#:", "").split())
    return found


def options(cls):
    about, rows = meanings(cls), []
    for field in (field for field in dataclasses.fields(cls) if field.init):
        default = "required" if field.default is dataclasses.MISSING else field.default
        default = "none" if default in (None, ()) else str(default).lower() if isinstance(default, bool) else default
        rows.append([f"`{field.name}`", str(default), about[field.name]])
    return "\n" + table(["Option", "Default", "Meaning"], rows) if rows else ""


def call(name, item):
    """How a class or method is called, with its defaults and without its types."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(cls):
    """The commented fields, and the properties and methods, of a class that plugins use or extend."""
    rows = [[f"`{field}`", about] for field, about in meanings(cls).items()]
    own = {name: member for owner in reversed(cls.__mro__[:-1]) for name, member in vars(owner).items()}
    for name, member in own.items():
        if name.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            rows.append([f"`{name}`", summary(member) if member.__doc__ else ""])
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            method = getattr(cls, name)
            rows.append([f"`{call(name, method)}`", summary(method) if method.__doc__ else ""])
    return "\n" + table(["Member", "Means"], rows)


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
    if not callable(item):
        return [f"`{name}`", f"`{getattr(item, 'pattern', item)}`"]
    if not inspect.isfunction(inspect.unwrap(item)):
        return [f"`{name}`", summary(item)]
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = (marks.get(p.kind, "") + p.name for p in inspect.signature(item).parameters.values())
    return [f"`{name}({', '.join(parameters)})`", summary(item)]


def python_names(module):
    """A table of a module's public names, and then a section for each of which there is more to say."""
    names = [name for name in getattr(module, "__all__", ()) if name not in hookspecs.HOOKS]
    if names:
        yield f"## `{module.__name__}`\n\n{table(['Name', 'Means'], [public_name(module, name) for name in names])}"
    entries = set(hookspecs.HOOKS.values())  # they are described with their hooks
    for name in names:
        item = getattr(module, name)
        if getattr(item, "__name__", None) != name or item in entries:
            continue
        if more := details(item) + (
            members(item) if name in INTERFACES or Protocol in getattr(item, "__bases__", ()) else ""
        ):
            yield f"### `{name}`\n\n{summary(item)}\n{more}"


def operators():
    families = {"control flow": sorted(CONTROL)}
    for name, (kernel, _) in KERNELS.items():
        families.setdefault(kernel.partition(":")[0], []).append(name)
    rows = [[family.capitalize(), ", ".join(sorted(names))] for family, names in sorted(families.items())]
    yield f"# Operators\n{introduction('qcore.builtin.operators')}"
    count = sum(map(len, families.values()))
    yield f"## Torch kernels\n\n{count} operator types run in torch, from opset 7 on.\n"
    yield table(["Family", "Operators"], rows)
    yield f"## Opsets\n\n`{convert_opset.__module__}.{call('convert_opset', convert_opset)}`\n"
    yield f"{inspect.getdoc(convert_opset)}\n"


def size_limits():
    rows = [[limit.unit, f"{limit.most:,}"] for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    about = "They are set in `qcore/limits.py`. Nodes are counted as if functions were inlined."
    yield f"# Limits\n\n{summary(limits)} {about}\n\n{table(['What', 'At most'], rows)}"


def entries(registry, kind):
    """The entries of one kind that the core and its own plugins register, each with its package."""
    ours = [plugin for plugin in registry.plugins if plugin.package.startswith("qcore-")]
    return [(entry, plugin.package) for plugin in ours for entry in plugin.entries if isinstance(entry, kind)]


def hooks():
    yield "# Hooks\n"
    for hook, kind in hookspecs.HOOKS.items():
        about = f"{summary(getattr(hookspecs, hook))} It returns a list of `{call(kind.__name__, kind)}`."
        yield f"## `{hook}`\n\n{about}\n\n{inspect.getdoc(kind)}\n"
    yield f"## Verifying a backend's files\n{introduction('qcore.builtin.verify')}"


def recipes(registry):
    found = entries(registry, qcore.RecipeEntry)
    found.sort(key=lambda pair: (pair[1] != "qcore-ptq", pair[1], pair[0].name))
    loaded = [(load_recipe(entry.name, registry), package) for entry, package in found]
    rows = [[f"`{r.name}`", package, r.description, ", ".join(r.passes)] for r, package in loaded]
    yield "# Recipes\n"
    yield table(["Recipe", "Package", "Means", "Passes, besides those that every quantizing recipe has"], rows)
    yield f"## Recipe files\n{introduction('qcore.builtin.recipes')}"


def with_options(registry, title, kind):
    """A section for each entry of a kind that takes options."""
    yield f"# {title}\n" + (introduction(INTRODUCTIONS[title]) if title in INTRODUCTIONS else "")
    for entry, package in entries(registry, kind):
        stage = f", stage `{entry.stage}`" if kind is qcore.PassEntry else ""
        cls = entry.load()
        yield f"## `{entry.name}`\n\nFrom {package}{stage}. {summary(cls)}\n{details(cls)}{options(cls)}"


def number_formats(registry):
    found = entries(registry, qcore.FormatEntry)
    rows = [[f"`{entry.name}`", package, summary(entry.load())] for entry, package in found]
    yield f"# Number formats\n\n{table(['Kind', 'Package', 'Means'], rows)}"


def commands(registry):
    shared = flags(add_job_arguments)
    yield f"# Commands\n\n## Shared arguments\n\n{table(['Argument', 'Meaning'], shared)}"
    for entry, package in entries(registry, qcore.CommandEntry):
        yield f"## `qcore {entry.name}`\n\nFrom {package}: {entry.help}.\n\n{command(entry, shared)}"
        if about := inspect.getdoc(entry.load()):
            yield f"{about}\n"


def modules(title, names):
    yield f"# {title}\n"
    for name in names:
        yield from python_names(importlib.import_module(name))


def render_catalog():
    """The table from which qcore tells what to install."""
    registry = qcore.Registry()
    built_in = {ending for entry in registry.plugins[0].entries if entry.kind == "backend" for ending in entry.endings}
    packages = {}
    for plugin in registry.plugins:
        if (PLUGINS / plugin.package.replace("-", "_")).is_dir():
            kinds = defaultdict(set)
            for entry in plugin.entries:
                kinds[entry.kind].add(entry.key)
                if entry.kind == "backend" and (endings := set(entry.endings) - built_in):
                    kinds["ending"] |= endings
            packages[plugin.package] = {kind: sorted(names) for kind, names in kinds.items()}
    return json.dumps(packages, indent=1, sort_keys=True) + "\n"


def render():
    """The text of each page, by its path."""
    registry = qcore.Registry()
    topics = {
        "commands": commands(registry),
        "recipes": recipes(registry),
        "passes": with_options(registry, "Passes", qcore.PassEntry),
        "observers": with_options(registry, "Observers", qcore.ObserverEntry),
        "backends": with_options(registry, "Backends", qcore.BackendEntry),
        "frontends": with_options(registry, "Frontends", qcore.FrontendEntry),
        "readers": with_options(registry, "Readers", qcore.ReaderEntry),
        "metrics": with_options(registry, "Metrics", qcore.MetricEntry),
        "formats": number_formats(registry),
        "operators": operators(),
        "limits": size_limits(),
        "python": modules("Python names", ["qcore", *sorted(folder.name for folder in PLUGINS.iterdir())]),
        "libraries": modules("Libraries for plugins", [f"qcore.{name}" for name in LIBRARIES]),
        "hooks": hooks(),
    }
    pages, index = {}, f"{HEAD}\n"
    for name, sections in topics.items():
        text = pages[DOCS / "reference" / f"{name}.md"] = "\n".join(sections)
        title = text.partition("\n")[0].removeprefix("# ")
        index += f"- [{title}](reference/{name}.md)\n"
    return pages | {DOCS / "reference.md": index}


if __name__ == "__main__":
    for path, text in (render() | {catalog.TABLE: render_catalog()}).items():
        path.write_text(text, encoding="utf-8", newline="\n")
