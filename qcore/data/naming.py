"""Finding each of the model's inputs among the values that the user gave."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from qcore.data.arrays import Array, in_memory
from qcore.data.conversion import is_container
from qcore.errors import InputError, listing
from qcore.graph.operation import ValueType
from qcore.graph.tensors import to_torch

#: The way to a value through nested containers: names in mappings, positions in sequences.
Key = tuple[str | int, ...]
Inputs = Mapping[str, ValueType]


def flatten(item: Any, inputs: Inputs) -> dict[Key, Array]:
    """The arrays in nested dicts, lists, tuples and dataclasses."""
    return dict(_leaves(item, (), inputs))


def _leaves(item: Any, key: Key, inputs: Inputs) -> Iterator[tuple[Key, Array]]:
    if dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if _dotted(key) in inputs and is_container(inputs[_dotted(key)]):
        yield key, Array((), lambda start, stop: to_torch(item))
    elif isinstance(item, Tensor | np.ndarray):
        yield key, in_memory(item)
    elif isinstance(item, Mapping):
        for name, value in item.items():
            yield from _leaves(value, (*key, str(name)), inputs)
    elif isinstance(item, list | tuple) and not (_is_literal(item) and (key or len(inputs) == 1)):
        for index, value in enumerate(item):
            yield from _leaves(value, (*key, index), inputs)
    elif item is not None:
        yield key, _literal(item, key)


def _is_literal(item: Any) -> bool:
    """Whether nested lists hold only numbers, or only text, as a tokenizer's do."""
    level = [item]
    while level and all(isinstance(value, list | tuple) for value in level):
        level = [value for values in level for value in values]
    kinds = set(map(type, level))
    return bool(kinds) and any(all(issubclass(kind, base) for kind in kinds) for base in (Number, str))


def _literal(item: Any, key: Key) -> Array:
    name = f'"{_dotted(key)}"' if key else "a sample"
    refusal = f"{name} is of type {type(item).__name__}, which is no tensor or array; convert it with collate_fn"
    try:
        if not (array := np.asarray(item)).dtype.hasobject:
            return in_memory(array)
    except ValueError:
        refusal = f"{name} has rows of different lengths; pad them, or pass each row as a sample of its own"
    return Array.refused(refusal)


def file_keys(arrays: Mapping[str, Array]) -> dict[Key, Array]:
    """Keys for the arrays of a file, where "arr_0" is NumPy's way to give a position."""
    positions = {name: int(name[4:]) for name in arrays if re.fullmatch(r"arr_\d+", name, re.ASCII)}
    return {(positions.get(name, name),): arrays[name] for name in sorted(arrays, key=lambda n: positions.get(n, -1))}


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))


def match(leaves: Mapping[Key, Array], inputs: Inputs, where: str, notes: list[str]) -> dict[str, Array]:
    """The array for each input: by its whole key path, by the end of that, by position, or as the only candidate."""
    found: dict[str, Key] = {}
    paths = {_dotted(key): key for key in leaves}
    for name in inputs:
        if name in paths:
            found[name] = paths.pop(name)
    for depth in range(max((name.count(".") + 1 for name in inputs), default=0), 0, -1):
        waiting = [name for name in inputs if name not in found]
        hits = {name: [path for path in paths if _same_ending(path, name, depth)] for name in waiting}
        claims = [path for candidates in hits.values() for path in candidates]
        for name, candidates in hits.items():
            if len(candidates) == 1 and claims.count(candidates[0]) == 1:
                found[name] = paths.pop(candidates[0])
    unnamed = [key for key in paths.values() if all(isinstance(part, int) for part in key)]
    missing = [name for name in inputs if name not in found]
    # In `({"ids": ...}, labels)` the labels must not stand in for an input that the dict lacks. But where the
    # inputs' own names are nested, the dict is one argument of a module, and more may follow it.
    if found and not any("." in name for name in found):
        order = list(leaves)
        unnamed = [key for key in unnamed if order.index(key) < min(map(order.index, found.values()))]
    if len(inputs) == 1 and missing and (key := _only_candidate(leaves, inputs[missing[0]], unnamed)) is not None:
        unnamed = [key]
        if any(isinstance(part, str) for part in key):
            notes.append(f'"{_dotted(key)}" feeds the input "{missing[0]}"')
    found.update(zip(missing, unnamed, strict=False))
    extra = [key for key in leaves if key not in found.values()]
    if len(found) < len(inputs):
        raise InputError(_lacking(missing[len(unnamed)], inputs, leaves, extra, where))
    for key in found.values():
        if leaves[key].refusal:
            raise InputError(leaves[key].refusal)
    if extra:
        notes.append(f"ignored {listing(map(_label, extra))}, which the model does not take")
    return {name: leaves[found[name]] for name in inputs}


def _same_ending(path: str, name: str, depth: int) -> bool:
    """Whether the last keys are the same, and not mere positions."""
    ending = name.split(".")[-depth:]
    return len(ending) == depth and path.split(".")[-depth:] == ending and not all(map(str.isdigit, ending))


def _only_candidate(leaves: Mapping[Key, Array], kind: ValueType, unnamed: list[Key]) -> Key | None:
    """The value for a model's one input, where no name tells: the first, or the one with enough axes."""
    first = next(iter(leaves), None)
    if len(leaves) == 1 or first in unnamed:
        return first
    if kind.shape is None:
        return None
    for fewest in (len(kind.shape), len(kind.shape) - 1):
        if keys := [key for key, array in leaves.items() if len(array.shape) >= fewest]:
            return keys[0] if len(keys) == 1 else None
    return None


def _label(key: Key) -> str:
    return f'"{_dotted(key)}"' if any(isinstance(part, str) for part in key) else f"item {_dotted(key)}"


def _lacking(name: str, inputs: Inputs, leaves: Mapping[Key, Array], extra: list[Key], where: str) -> str:
    start = f'{where} lacks the input "{name}"'
    spare = {_dotted(key).casefold(): key for key in extra}
    if close := difflib.get_close_matches(name.casefold(), spare, n=1, cutoff=0.6):
        return f'{start}; it has {_label(spare[close[0]])}, so did you mean "{name}"?'
    named = any(isinstance(part, str) for key in leaves for part in key)
    has = listing(map(_label, leaves)) if named else f"{len(leaves)} unnamed value{'s' * (len(leaves) != 1)}"
    return f"{start}: it has {has}, and the model takes {listing(_label((other,)) for other in inputs)}"
