"""Options: from `NAME:key=value,…` or a TOML table to the checked fields of a dataclass."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, Union

from qcore.errors import InputError, suggest

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def parse(text: str) -> tuple[str, dict[str, str]]:
    """Split `NAME:key=value,key=value`. A value may hold commas, and a first key alone means `key=true`."""
    name, rest = [*re.split(r":(?![\\/])", text, maxsplit=1), ""][:2]  # "C:\" is no separator
    options = {}
    for item in filter(str.strip, re.split(r",(?=\s*[\w-]+\s*=)", rest)):
        key, equals, value = item.partition("=")
        options[key.strip()] = value.strip() if equals else "true"
    return name.strip(), options


def checked(cls: type, options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options as the types that the dataclass declares. `owner` names it in errors."""
    fields = (
        {field.name: field for field in dataclasses.fields(cls) if field.init} if dataclasses.is_dataclass(cls) else {}
    )
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # a postponed annotation that names a local: go by the defaults
        hints = {name: type(field.default) for name, field in fields.items() if type(field.default) in _WORDS}
    values = {}
    for key, value in options.items():
        name = key.replace("-", "_")
        if name not in fields:
            raise InputError(f'{owner} has no option "{key}"{suggest(name, fields)}')
        try:
            values[name] = convert(value, hints.get(name, Any))
        except InputError as error:
            raise InputError(f'the option "{key}" of {owner} {error}') from None
    return values


def build(cls: type[T], options: Mapping[str, Any], owner: str, *arguments: Any) -> T:
    """An instance of the dataclass, with the options checked."""
    values = checked(cls, options, owner)
    for field in dataclasses.fields(cls)[len(arguments) :] if dataclasses.is_dataclass(cls) else ():
        optional = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if field.init and not optional and field.name not in values:
            raise InputError(f'{owner} needs the option "{field.name}"')
    try:
        return cls(*arguments, **values)
    except ValueError as error:
        raise InputError(f"{owner}: {error}") from error


def convert(value: Any, hint: Any) -> Any:
    """One value as a type. The error reads on from the name of whatever holds the value."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Union, types.UnionType):
        if type(None) in arguments and (value is None or (isinstance(value, str) and value.casefold() == "none")):
            return None
        errors = []
        for choice in (choice for choice in arguments if choice is not type(None)):
            try:
                return convert(value, choice)
            except InputError as error:
                errors.append(error)
        raise errors[0]
    if origin is Literal:
        choices = {_folded(choice): choice for choice in arguments}
        if _folded(value) not in choices:
            raise InputError(f'cannot be "{value}"{suggest(str(value), map(str, arguments))}')
        return choices[_folded(value)]
    if origin in (tuple, list, frozenset, Sequence):
        items = [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple | set | frozenset) else [items]
        if origin is tuple and Ellipsis not in arguments:
            if len(items) != len(arguments):
                raise InputError(f"takes {len(arguments)} values, not {len(items)}")
            return tuple(map(convert, items, arguments))
        return (tuple if origin is Sequence else origin)(convert(item, arguments[0]) for item in items)
    return _scalar(value, hint) if hint in _WORDS else value


def _folded(value: object) -> str:
    return str(value).strip().casefold().replace("-", "_")


def _scalar(value: Any, kind: type) -> Any:
    try:
        if kind is bool:
            return _TRUTH[_folded(value)]
        if kind in (str, Path) and isinstance(value, str | os.PathLike):
            return kind(value)
        if kind in (int, float) and not isinstance(value, bool) and not math.isnan(number := float(value)):
            if kind is float:
                return number
            if number.is_integer():
                return value if isinstance(value, int) else int(number)
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f'takes {_WORDS[kind]}, not "{value}"')
