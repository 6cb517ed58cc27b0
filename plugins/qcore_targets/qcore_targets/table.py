"""Reading a chip's rules from TOML, and refusing what would otherwise be ignored or misread."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import onnx

import qcore
from qcore.errors import suggest
from qcore.files import read_toml
from qcore_targets.chip import BIAS_BITS, Blocks, Chip, FixedGrid, Limit, Operators
from qcore_targets.formats import FIELDS, Formats
from qcore_targets.limits import quantities
from qcore_targets.shifts import SHIFTS

_BUILT_IN = {path.stem: path for path in Path(__file__).with_name("chips").glob("*.toml")}
_WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}


@cache
def built_in(name: str) -> Chip:
    return read_chip(_BUILT_IN[name])


def read_chip(path: Path) -> Chip:
    table = read_toml(path, "chip's table")
    try:
        return _chip(_extended({"name": path.stem} | table))
    except qcore.InputError as error:
        raise qcore.InputError(f'in the chip\'s table "{path}", {error}') from None


def _extended(table: dict[str, Any]) -> dict[str, Any]:
    """A table over the built-in one that it extends. Each key of a section replaces that key alone."""
    if "extends" not in table:
        return table
    parent = _choice(table.pop("extends"), _BUILT_IN, "extends")
    base = read_toml(_BUILT_IN[parent], "chip's table")
    sections = {key for key, value in table.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return base | table | {key: base[key] | table[key] for key in sections}


def _chip(table: dict[str, Any]) -> Chip:
    _section(table, "the top level", ["extends", *(field.name for field in fields(Chip))])
    sections = {key: _section(table.get(key, {}), f"[{key}]") for key in ("fusions", "limits", "grids")}
    for key, section in sections.items():
        _kinds(list(section), f"[{key}]")
    shifts = _section(table.get("shifts", {}), "[shifts]", SHIFTS)
    chip = Chip(
        name=_typed(table["name"], str, "name"),
        weights=_formats(table, "weights"),
        activations=_formats(table, "activations"),
        weight_only=_formats(table, "weight_only") if "weight_only" in table else None,
        bias=_choice(table.get("bias", "int32"), BIAS_BITS, "bias"),
        operators=_operators(table.get("operators", {})),
        fusions={kind: _kinds(kinds, f"fusions.{kind}") for kind, kinds in sections["fusions"].items()},
        limits={kind: _limits(kind, limits) for kind, limits in sections["limits"].items()},
        grids={kind: _grid(grid, f"grids.{kind}") for kind, grid in sections["grids"].items()},
        shifts={key: _range(bounds, int, f"shifts.{key}") for key, bounds in shifts.items()},
        max_opset=_typed(table["max_opset"], int, "max_opset") if "max_opset" in table else None,
        blocks=_blocks(table["blocks"]) if "blocks" in table else None,
        conversion_cost=_typed(table.get("conversion_cost", 0.0), float, "conversion_cost"),
    )
    _check_consistency(chip)
    return chip


def _check_consistency(chip: Chip) -> None:
    operators = chip.operators
    if not chip.name.strip():
        raise qcore.InputError("name is empty; leave it out to use the file's")
    if not operators.layers:
        raise qcore.InputError('operators.layers is empty; list those with integer kernels, such as ["Conv", "Gemm"]')
    for key in ("float_output", "per_tensor", "residual"):
        if strays := getattr(operators, key) - operators.layers:
            raise qcore.InputError(f"operators.{key} has {min(strays)}, which is not in operators.layers")
    if both := operators.requantizing & operators.same_grid:
        raise qcore.InputError(f"{min(both)} is in both operators.requantizing and operators.same_grid")
    if strays := operators.same_inputs - operators.requantizing:
        raise qcore.InputError(f"operators.same_inputs has {min(strays)}, which is not in operators.requantizing")
    if operators.inputs_only and operators.layers != operators.float_output:
        raise qcore.InputError("with operators.inputs_only, every layer must be in operators.float_output")
    if strays := chip.grids.keys() - operators.requantizing:
        raise qcore.InputError(f"[grids] has {min(strays)}, which is not in operators.requantizing")
    if chip.activations.allowed("granularity") != ("tensor",):
        raise qcore.InputError('activations.granularity must be "tensor"')
    if chip.max_opset is not None and chip.max_opset < 11:
        raise qcore.InputError("max_opset must be at least 11")
    if not 0 <= chip.conversion_cost < math.inf:
        raise qcore.InputError("conversion_cost must be finite, and at least 0")
    shifting = all(all(formats.allowed("power_of_two")) for formats in (chip.weights, chip.activations))
    if chip.shifts and not (shifting and chip.weights.allowed("granularity") == ("tensor",)):
        raise qcore.InputError('[shifts] needs weights and activations with power_of_two, and granularity "tensor"')


def _typed(value: Any, kind: type, where: str) -> Any:
    number = kind is float and type(value) in (int, float) and not math.isnan(value)
    if not number and (type(value) is not kind or kind is float):
        raise qcore.InputError(f"{where} must be {_WORDS[kind]}, not {json.dumps(value, default=str)}")
    return value


def _choice(value: Any, choices: Collection[str], where: str) -> str:
    word: str = _typed(value, str, where).strip().lower()
    if word not in choices:
        raise qcore.InputError(f'{where} cannot be "{value}"{suggest(value, choices)}')
    return word


def _section(value: Any, where: str, keys: Collection[str] | None = None) -> Mapping[str, Any]:
    section: Mapping[str, Any] = _typed(value, dict, where)
    for key in section:
        if keys is not None and key not in keys:
            raise qcore.InputError(f'{where} has no key "{key}"{suggest(key, keys)}')
    return section


def _items(value: Any, kind: type, where: str) -> tuple[Any, ...]:
    """A list, or one item that stands for a list of one."""
    return tuple(_typed(item, kind, where) for item in (value if isinstance(value, list) else [value]))


def _settings(value: Any, kind: type, where: str) -> tuple[Any, ...]:
    """Items whose words may be typed in any letter case."""
    return tuple(item.strip().lower() if kind is str else item for item in _items(value, kind, where))


def _range(value: Any, kind: type, where: str) -> tuple[Any, Any]:
    bounds = _items(value, kind, where)
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise qcore.InputError(f"{where} must be [least, greatest], not {json.dumps(value)}")
    return bounds


@cache
def _onnx_operators() -> frozenset[str]:
    return frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


def _kinds(value: Any, where: str) -> frozenset[str]:
    kinds = _items(value, str, where)
    for kind in kinds:
        if "." not in kind and kind not in _onnx_operators():  # a dot follows a custom domain
            raise qcore.InputError(f'{where} has "{kind}", no ONNX operator{suggest(kind, _onnx_operators())}')
    return frozenset(kinds)


def _formats(table: Mapping[str, Any], role: str) -> Formats:
    section = _section(table.get(role, {}), f"[{role}]", FIELDS)
    choices = {key: _settings(value, FIELDS[key], f"{role}.{key}") for key, value in section.items()}
    try:
        for key, values in choices.items():
            if not values:
                raise qcore.InputError(f"{key} is an empty list")
            for value in values:
                qcore.QuantSpec(**{key: value})
        formats = Formats(choices, stored=role != "activations")
        formats.default  # noqa: B018  (it raises if the defaults do not go together)
    except qcore.InputError as error:
        raise qcore.InputError(f"under [{role}], {error}") from None
    return formats


def _operators(value: Any) -> Operators:
    defaults = vars(Operators())
    settings: dict[str, Any] = {}
    for key, given in _section(value, "[operators]", defaults).items():
        where = f"operators.{key}"
        settings[key] = _typed(given, bool, where) if isinstance(defaults[key], bool) else _kinds(given, where)
    return Operators(**settings)


def _blocks(value: Any) -> Blocks:
    section = _section(value, "[blocks]", vars(Blocks()))
    sizes = _items(section.get("sizes", []), int, "blocks.sizes")
    if any(size < 1 for size in sizes):
        raise qcore.InputError("blocks.sizes must be at least 1")
    last_axes, even = (_typed(section.get(key, False), bool, f"blocks.{key}") for key in ("last_axes", "even"))
    return Blocks(sizes, last_axes, even)


def _limits(kind: str, value: Any) -> dict[str, Limit]:
    known = quantities(kind)
    limits: dict[str, Limit] = {}
    for key, limit in _section(value, f"[limits.{kind}]", known).items():
        where = f"limits.{kind}.{key}"
        limits[key] = _settings(limit, str, where) if known[key] is str else _range(limit, float, where)
        if key == "grouping":
            for word in limits[key]:
                _choice(word, ("none", "depthwise", "grouped"), where)
    return limits


def _grid(value: Any, where: str) -> FixedGrid:
    section = _section(value, where, FixedGrid._fields)
    if missing := [key for key in FixedGrid._fields if key not in section]:
        raise qcore.InputError(f"{where} needs {missing[0]}")
    kinds = zip(FixedGrid._fields, (int, float, int), strict=True)
    grid = FixedGrid(*(_typed(section[key], kind, f"{where}.{key}") for key, kind in kinds))
    if not 0 < grid.scale < math.inf:
        raise qcore.InputError(f"{where}.scale must be above 0 and finite")
    return grid
