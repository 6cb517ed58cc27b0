"""How a module's inputs and outputs are nested, as JSON data.

A tree is `["tensor", name]`, `["value", literal]`, or a kind of container and a list of `[key, tree]`.
"""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from qcore import InputError
from qcore_fxfront.runtime import Record

Tree = list[Any]
Path = tuple[Any, ...]


def opened(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of a container, and its items."""
    if isinstance(value, Record) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        fields = value if isinstance(value, Mapping) else (field.name for field in dataclasses.fields(value))
        return "record", {key: getattr(value, key) for key in fields}
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", dict(enumerate(value))
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (container := opened(value)) is None:
        yield path, value
        return
    for key, item in container[1].items():
        yield from leaves(item, (*path, key))


def tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same containers, of the user's own types, around `function` of each leaf."""
    if (container := opened(value)) is None:
        return function(value)
    kind, items = container[0], {key: mapped(item, function) for key, item in container[1].items()}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(items.values())
    if kind == "dict":
        return items if type(value) is dict or not isinstance(value, dict) else _refilled(value, items)
    return type(value)(**items)


def _refilled(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    twin = type(mapping).__new__(type(mapping))
    twin.update(items)
    return twin


def is_literal(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def describe(value: Any, name: Callable[[Path], str], path: Path = ()) -> Tree:
    """The tree of a value. `name` names each tensor by its path; an object of another kind becomes None."""
    if (container := opened(value)) is None:
        return ["tensor", name(path)] if isinstance(value, Tensor) else ["value", value if is_literal(value) else None]
    if odd := [key for key in container[1] if not is_literal(key)]:
        raise InputError(f"the key {odd[0]!r} among the module's inputs or outputs must be text or a number")
    return [container[0], [[key, describe(item, name, (*path, key))] for key, item in container[1].items()]]


def build(tree: Tree, values: Mapping[str, Any]) -> Any:
    """Nest tensors as a tree says."""
    kind, content = tree
    if kind in ("tensor", "value"):
        return values[content] if kind == "tensor" else content
    items = {key: build(inner, values) for key, inner in content}
    if kind == "namedtuple":
        return namedtuple("Output", list(items), rename=True)(*items.values())
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(items.values())
    return Record(items) if kind == "record" else items


def gather(tree: Tree, value: Any, where: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a value that is nested as the tree says."""
    kind, content = tree
    if kind == "tensor":
        if not isinstance(value, Tensor):
            raise InputError(f'"{where}" was a tensor when the module was captured, but is a {type(value).__name__}')
        yield content, value
    elif kind == "value":
        if isinstance(value, Tensor) or (is_literal(value) and value != content):
            raise InputError(f'"{where}" was {content!r} when the module was captured; capture it again to change that')
    else:
        items = (opened(value) or ("", {}))[1]
        if kind in ("list", "tuple") and len(items) != len(content):
            raise InputError(f'"{where}" had {len(content)} items when the module was captured, but has {len(items)}')
        for key, inner in content:
            if key not in items:
                raise InputError(f'"{where}" lacks {key!r}, which it had when the module was captured')
            yield from gather(inner, items[key], f"{where}.{key}")
