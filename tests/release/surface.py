"""All that a program can rely on, as JSON data: names, signatures, flags, options and recipe keys."""

import argparse
import dataclasses
import inspect
from importlib import import_module

import qcore

MODULES = [
    *("qcore", "qcore.arguments", "qcore.testing", "qcore_analyze", "qcore_blocktune", "qcore_equalize"),
    *("qcore_fxfront", "qcore_search", "qcore_targets"),
]
KINDS = ["Backend", "Command", "Frontend", "Observer", "Operator", "Pass", "Recipe"]
PROTOCOL = {"__call__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__setitem__", "__str__"}


def plain(value):
    """A default that can be compared across releases. An object only counts as there."""
    if value is inspect.Parameter.empty or value is dataclasses.MISSING:
        return "required"
    return repr(value) if isinstance(value, bool | int | float | str | tuple | None) else "object"


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class has none
        return []
    return [[item.name, item.kind.name, plain(item.default)] for item in found]


def members(cls):
    """The public attributes that our own classes define, with the parameters of those that are methods."""
    found = {field.name: None for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for owner in (owner for owner in cls.__mro__ if owner.__module__.startswith("qcore")):
        for name in vars(owner):
            member = getattr(cls, name, None)
            found[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    return {name: item for name, item in found.items() if not name.startswith("_") or name in PROTOCOL}


def names():
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(item) if callable(item) else None
            for member, about in members(item).items() if inspect.isclass(item) else ():
                found[f"{module.__name__}.{name}.{member}"] = about
    return found


def flags(command):
    parser = argparse.ArgumentParser()
    command().configure(parser)
    return {
        flag: {"required": action.required, "takes": action.nargs, "choices": list(action.choices or ())}
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def entries(registry):
    """Each entry with its options, or its flags."""
    found = {}
    for kind in (getattr(qcore, f"{kind}Entry") for kind in KINDS):
        for entry in registry.entries(kind):
            about = {}
            if kind is qcore.CommandEntry:
                about = flags(entry.load())
            elif kind not in (qcore.OperatorEntry, qcore.RecipeEntry):
                fields = (field for field in dataclasses.fields(entry.load()) if field.init)
                about = {field.name: plain(field.default) for field in fields}
            found[f"{kind.kind} {entry.key}"] = about
    return found


def describe():
    return {"names": names(), "entries": entries(qcore.Registry())}
