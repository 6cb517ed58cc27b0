"""A recipe: formats, per-layer rules and passes, as data."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from qcore.errors import InputError, suggest
from qcore.files import read_toml
from qcore.pipeline.migrations import is_retired
from qcore.plugin import options
from qcore.plugin.entries import ObserverEntry, PassEntry, RecipeEntry
from qcore.plugin.registry import Registry
from qcore.quant.rules import FLOAT, Format, Rule

_KEYS = ("extends", "description", "min_sqnr", "by_task", "lossy", "judge", "weights", "activations", "rules", "passes")
_ROLES = ("weights", "activations")


@dataclass(frozen=True)
class Recipe:
    """A recipe with all that it extends folded in."""

    name: str = "recipe"
    description: str = ""
    weights: Format = FLOAT
    activations: Format = FLOAT
    rules: tuple[Rule, ...] = ()
    #: Each pass with its options, in the order asked for.
    passes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The SQNR in dB below which an output is reported, and layers are stepped back if the recipe has that pass.
    min_sqnr: float | None = None
    #: Whether an output with a metric of its task is held to that, in place of `min_sqnr`. A new `min_sqnr` ends this.
    by_task: bool = False
    #: By glob pattern, the metric of some outputs as `NAME[:key=value,…]`. Later patterns override earlier ones.
    judge: Mapping[str, str] = field(default_factory=dict)
    #: Whether a model that misses the usual limits is only lossy, and has not failed.
    lossy: bool = False
    #: The files that it was read from, which no output may replace.
    sources: tuple[Path, ...] = field(default=(), compare=False, repr=False)

    @property
    def all_rules(self) -> list[Rule]:
        return [Rule(weights=self.weights, activations=self.activations), *self.rules]

    @property
    def quantizes(self) -> bool:
        return any(rule.weights.quantize or rule.weights.pinned for rule in self.all_rules)

    def with_rules(self, *rules: Rule) -> Recipe:
        return replace(self, rules=(*self.rules, *rules))

    def with_judge(self, metrics: Mapping[str, str] | Iterable[str]) -> Recipe:
        """Give outputs their metrics: from a table, or from texts of the form `GLOB=METRIC[:key=value,…]`."""
        if not isinstance(metrics, Mapping):
            texts = metrics if isinstance(metrics, list | tuple) else [metrics]
            metrics = {pattern.strip(): metric for pattern, _, metric in (str(text).partition("=") for text in texts)}
        for pattern, metric in metrics.items():
            if not (isinstance(metric, str) and metric.strip()):
                raise InputError(f'"{pattern}" is given no metric; write GLOB=METRIC, as in "*=logits"')
        earlier = {pattern: metric for pattern, metric in self.judge.items() if pattern not in metrics}
        return replace(self, judge=earlier | dict(metrics))

    def with_pass(self, name: str, settings: Mapping[str, Any] | None) -> Recipe:
        """Add a pass or change its options; None takes it out."""
        passes = dict(self.passes)
        if settings is None:
            passes.pop(name, None)
        else:
            passes[name] = {**passes.get(name, {}), **{key.replace("-", "_"): value for key, value in settings.items()}}
        return replace(self, passes=passes)

    def to_dict(self) -> dict[str, Any]:
        """The content of a recipe file that extends nothing and means the same."""
        rules = [
            {key: value.given() if key in _ROLES else value for key, value in vars(rule).items() if value}
            for rule in self.rules
        ]
        content: dict[str, Any] = {"extends": "none", "description": self.description, "min_sqnr": self.min_sqnr}
        content |= {key: value for key in ("by_task", "lossy", "judge") if (value := getattr(self, key))}
        data = (
            content | {role: getattr(self, role).given() for role in _ROLES} | {"rules": rules, "passes": self.passes}
        )
        plain: dict[str, Any] = json.loads(json.dumps({k: v for k, v in data.items() if v is not None}, default=str))
        return plain


Holder = TypeVar("Holder", Recipe, Rule)


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any] | Recipe, registry: Registry | None = None
) -> Recipe:
    """A recipe from its name, its TOML file, or a dict of the same content. Every pass and option is checked."""
    registry = registry or Registry()
    return with_formats(source, registry) if isinstance(source, Recipe) else _load(source, registry, Path(), ())


def find_recipe(name: str, registry: Registry) -> RecipeEntry | None:
    """The installed recipe of that name, in any letter case."""
    return registry.find(RecipeEntry, name) or registry.find(RecipeEntry, name.strip().casefold())


def load_default_recipe(name: str, registry: Registry) -> tuple[Recipe, list[str]]:
    """A recipe that the user did not name, without its passes that are not installed; and those."""
    recipe = _load(name, registry, Path(), (), lenient=True)
    installed = {name: given for name, given in recipe.passes.items() if registry.find(PassEntry, name)}
    if missing := [name for name in recipe.passes if name not in installed]:
        recipe = replace(recipe, name=f"{recipe.name} without {' and '.join(missing)}", passes=installed)
    return recipe, missing


def parse_recipe(data: Mapping[str, Any], name: str, registry: Registry) -> Recipe:
    """Read back `Recipe.to_dict`, whether or not the passes and observers that it names are installed."""
    return with_formats(_Parser(name, None).extend(Recipe(name), data), registry)


def with_formats(recipe: Recipe, registry: Registry) -> Recipe:
    """The recipe with every number format that it names looked up."""

    def found(holder: Holder) -> Holder:
        formats = {role: getattr(holder, role) for role in _ROLES}
        named = {role: format for role, format in formats.items() if isinstance(format.kind, str)}
        return replace(holder, **{role: replace(f, kind=registry.format(f.kind)) for role, f in named.items()})

    return replace(found(recipe), rules=tuple(map(found, recipe.rules)))


def _load(source: Any, registry: Registry, folder: Path, within: tuple[Path, ...], *, lenient: bool = False) -> Recipe:
    """If `lenient`, a pass that is not installed is no error."""
    name = "custom"
    if isinstance(source, str) and not re.search(r"(?i)\.toml$|[/\\]", source):
        if not (entry := find_recipe(source, registry)) and registry.find_backend(source):
            raise InputError(f'there is no recipe "{source}"; did you mean "--backend {source}"?')
        entry = entry or registry.get(RecipeEntry, source.strip().casefold())
        name, source = entry.name, entry.load()
    data = source
    if not isinstance(source, Mapping):
        path = folder / Path(source).expanduser()
        if path.resolve() in within:
            raise InputError(f'the recipe "{path}" extends itself')
        name = path.stem if name == "custom" else name
        data = read_toml(path, "recipe")
        folder, within = path.parent, (*within, path.resolve())
        if not data:
            raise InputError(f'the recipe "{path}" is empty; start it with extends = "int8"')
    parser = _Parser(f'the recipe "{name}"', registry, lenient=lenient)
    with parser.at("extends"):
        parent = options.convert(data.get("extends", "float"), str | None)
    base = Recipe() if parent is None else _load(parent, registry, folder, within, lenient=lenient)
    return parser.extend(replace(base, name=name, sources=base.sources or within), data)


class _Parser:
    def __init__(self, owner: str, registry: Registry | None, *, lenient: bool = False) -> None:
        self.owner, self.registry, self.lenient = owner, registry, lenient

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """Say in which part of the recipe an error is."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.owner}, in {place}: {error}") from error

    def extend(self, recipe: Recipe, data: Mapping[str, Any]) -> Recipe:
        for key in data.keys() - set(_KEYS):
            raise InputError(f'{self.owner} has the unknown key "{key}"{suggest(key, _KEYS)}')
        plain = {"by_task": False} if "min_sqnr" in data else {}
        plain |= {key: data[key] for key in ("description", "min_sqnr", "by_task") if key in data}
        recipe = replace(recipe, **options.checked(Recipe, plain, self.owner))
        with self.at("[judge]"):
            recipe = recipe.with_judge(data.get("judge", {}))
        for role in _ROLES:
            if role in data:
                with self.at(f"[{role}]"):
                    chosen = Format(quantize=True).then(self.format(role, data[role]))
                recipe = replace(recipe, **{role: getattr(recipe, role).then(chosen)})
        rules = data.get("rules", [])
        for number, rule in enumerate(rules if isinstance(rules, list) else [rules], 1):
            with self.at(f"rule {number}"):
                recipe = recipe.with_rules(self.rule(rule))
        with self.at("[passes]"):
            recipe = self.passes(recipe, data.get("passes", {}))
        return replace(recipe, **options.checked(Recipe, {"lossy": data.get("lossy", recipe.lossy)}, self.owner))

    def passes(self, recipe: Recipe, passes: Any) -> Recipe:
        if isinstance(passes, list):
            passes = dict(options.parse(str(text)) for text in passes)
        for name, value in _table("passes", passes).items():
            settings = {} if isinstance(value, bool) else _table(name, value)
            if self.registry and not self._may_lack(name, self.registry):
                entry = self.registry.get(PassEntry, name)
                options.checked(entry.load(), settings, f'the pass "{name}"')
                if entry.holds_limits:
                    recipe = replace(recipe, lossy=value is False)
            recipe = recipe.with_pass(name, None if value is False else settings)
        return recipe

    def _may_lack(self, name: str, registry: Registry) -> bool:
        return is_retired(name, registry) or (self.lenient and not registry.find(PassEntry, name))

    def format(self, role: str, value: Any) -> Format:
        if isinstance(value, str) and value.casefold() == "float":
            return FLOAT
        values = options.checked(Format, _table(role, value), role)
        if self.registry and isinstance(values.get("kind"), str):
            values["kind"] = self.registry.format(values["kind"])
        if self.registry and values.get("observer"):
            name = options.parse(values["observer"])[0]
            entry = self.registry.find(ObserverEntry, name) or self.registry.get(ObserverEntry, name.casefold())
            values["observer"] = values["observer"].replace(name, entry.name, 1)
            self.registry.build(ObserverEntry, values["observer"])
        ranges = sorted(values.keys() & {"input_range", "output_range"})
        if role == "weights" and (misplaced := [*ranges, *values.keys() & {"dynamic"}]):
            raise InputError(f'"{misplaced[0]}" belongs under activations')
        if values.get("dynamic") and ranges:
            raise InputError("a range cannot be both fixed and taken at run time")
        return Format(**values)

    def rule(self, value: Any) -> Rule:
        table = dict(_table("rules", value))
        formats: dict[str, Any] = {role: self.format(role, table.pop(role)) for role in _ROLES if role in table}
        for key in ("name", "type"):
            if key in table and not table[key]:
                raise InputError(f'"{key}" is empty; leave it out to match every operation')
        if isinstance(table.get("name"), str):  # a name may hold commas, so text is one pattern here
            table["name"] = [table["name"]]
        return Rule(**options.checked(Rule, table, "a rule"), **formats)


def _table(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f'"{key}" must be a table, not {value!r}')
    return value
